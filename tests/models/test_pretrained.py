"""Real checkpoints against stock."""

import copy

import pytest
import torch
import transformers as hf

import fastinf
from models.zoo import assert_as_accurate, assert_same_generation, real, runs_fused

pytestmark = pytest.mark.hub

TEXTS = ["The capital of France is", "Once upon a time, in a village by the sea, there lived", "Hi"]


def load(auto_class, name, device):
    stock = auto_class.from_pretrained(name, dtype=torch.float32).to(device)
    return stock, fastinf.replace(copy.deepcopy(stock), strict=True)


def assert_matches_in_float32_and_bfloat16(stock, fused, inputs):
    with runs_fused(fused):
        found, exact = (real(model(**inputs)[0], inputs) for model in (fused, stock))
    assert (found - exact).norm() <= 1e-4 * exact.norm()
    with runs_fused(fused.bfloat16()):
        halves = [real(model(**inputs)[0], inputs) for model in (fused, stock.bfloat16())]
    assert_as_accurate(*halves, exact)


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"],
)
def test_decoder(name, device):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    stock, fused = load(hf.AutoModelForCausalLM, name, device)
    assert_same_generation(stock, fused, inputs, max_new_tokens=12, do_sample=False)
    assert_matches_in_float32_and_bfloat16(stock, fused, inputs)


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
    ],
)
def test_encoder(name, device):
    inputs = hf.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    stock, fused = load(hf.AutoModelForMaskedLM, name, device)
    assert_matches_in_float32_and_bfloat16(stock, fused, inputs.to(device))


def test_vit(device):
    pixels = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)).to(device)
    stock, fused = load(hf.AutoModelForImageClassification, "google/vit-base-patch16-224", device)
    assert_matches_in_float32_and_bfloat16(stock, fused, {"pixel_values": pixels})


def test_sentence_transformer(device):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=str(device))
    expected = model.encode(TEXTS, convert_to_tensor=True)
    with runs_fused(fastinf.replace(model, strict=True)):
        found = model.encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(found, expected)
