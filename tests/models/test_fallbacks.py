"""What the kernels cannot honour is still right, and says why it is slow."""

import copy
import warnings

import pytest
import torch
import transformers

import fastinf
from fastinf.hf.forward import CACHE
from models.zoo import (
    assert_close,
    assert_same_forward,
    falls_back,
    padded,
    pair,
    tokens,
)


@pytest.fixture
def models(device):
    return pair("llama", device, strict=False)


@pytest.fixture
def ids(device):
    return tokens(2, 6, device)


def assert_falls_back(models, reason, call):
    stock, fused = models
    torch.manual_seed(0)
    with falls_back(fused, reason):
        found = call(fused)
    torch.manual_seed(0)
    assert_close(found, call(stock))


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("attention_mask", torch.tensor([[1, 1, 0, 1, 1, 1]] * 2), "holes"),
        ("attention_mask", torch.ones(2, 1, 6, 6, dtype=torch.bool), "attention mask that is not"),
        ("attention_mask", torch.zeros(2, 6), "nothing but padding"),
        ("position_ids", torch.tensor([[0, 1, 2, 0, 1, 2]]), "pack several sequences"),
        ("is_causal", False, "the argument is_causal"),
    ],
    ids=["holes", "4-d", "all-padding", "packed", "unknown"],
)
def test_arguments(models, ids, name, value, reason):
    value = value.to(ids.device) if isinstance(value, torch.Tensor) else value
    assert_falls_back(models, reason, lambda m: m(ids, use_cache=False, **{name: value}).logits)
    assert_same_forward(*models, {"input_ids": ids})


def test_output_attentions_and_the_hooks_they_leave(device, ids):
    models = pair("llama", device, strict=False, attn_implementation="eager")
    assert_falls_back(models, "output_att", lambda m: m(ids, output_attentions=True).attentions)
    assert_same_forward(*models, {"input_ids": ids})


def test_a_static_cache_of_the_caller_s(models, ids):
    def generate(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        return model.generate(ids, max_new_tokens=3, disable_compile=True, **{CACHE: cache})

    assert_falls_back(models, "StaticCache", generate)


def test_a_loss_that_reads_left_padding(models, device):
    inputs = padded([6, 3], "left", device)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    fresh = (models[0], copy.deepcopy(models[1]))  # whose self-check then runs within this call
    assert_falls_back(fresh, "a loss", lambda model: model(**inputs, labels=labels).loss)
    labels[1, 3] = -100
    assert_same_forward(*fresh, inputs, labels=labels)


@pytest.mark.parametrize("beams", [1, 2])
def test_generating_from_right_padding(models, device, beams):
    options = padded([6, 3], "right", device) | {"max_new_tokens": 3, "num_beams": beams}
    with pytest.warns(UserWarning, match="holes"):
        assert_falls_back(models, "right padding", lambda model: model.generate(**options))


def test_skipped_left_padding_in_an_encoder(device):
    models, inputs = pair("bert", device, strict=False), padded([6, 3], "left", device)
    fastinf.replace(models[1], skip_padding=True)
    assert_falls_back(models, "left padding", lambda model: model(**inputs).pooler_output)


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks(models, ids, register):
    def double(module, args, output=None):
        return 2 * (args[0] if output is None else output)

    handles = [getattr(model.model.layers[1].mlp, register)(double) for model in models]
    assert_falls_back(models, "hooks", lambda model: model(ids).logits)
    for handle in handles:
        handle.remove()
    assert_same_forward(*models, {"input_ids": ids})


def test_training(device, ids):
    models = pair("gpt2", device, strict=False)

    def train(model):
        with torch.enable_grad():
            model.train()(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return [parameter.grad for parameter in model.parameters()]

    assert_falls_back(models, "training mode", train)
    assert_same_forward(*(model.eval() for model in models), {"input_ids": ids})


def test_gradients_of_the_input(models, ids):
    def saliency(model):
        with torch.enable_grad():
            embeds = model.requires_grad_(False).get_input_embeddings()(ids).requires_grad_()
            return torch.autograd.grad(model(inputs_embeds=embeds).logits.mean(), embeds)

    assert_falls_back(models, "gradients", saliency)
    with torch.enable_grad():
        assert_same_forward(*models, {"input_ids": ids})


def test_autocast(models, ids):
    def call(model):
        with torch.autocast(ids.device.type, torch.bfloat16):
            return model(ids).logits

    assert_falls_back(models, "autocast", call)


def test_one_warning_for_each_reason(models, ids):
    _, fused = models
    with warnings.catch_warnings(record=True) as caught, torch.enable_grad():
        warnings.simplefilter("always")
        for _ in range(3):
            fused(ids)
    assert len(caught) == 1
    report = fastinf.explain(fused)
    assert (report.fused_calls, report.fallback_calls, report.replaced_layers) == (0, 3, 2)
    assert "gradients (call the model under torch.no_grad()): 3" in str(report)


def test_strict_raises_instead(device, ids):
    stock, fused = pair("llama", device)
    with pytest.raises(RuntimeError, match="gradients"), torch.enable_grad():
        fused(ids)
    assert_same_forward(stock, fused, {"input_ids": ids})
