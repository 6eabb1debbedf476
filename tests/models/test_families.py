"""Every family against stock, in float32, on the fused path."""

import copy

import pytest
import torch
from transformers import DynamicCache

import fastinf
from fastinf.hf.forward import CACHE
from fastinf.policies import families
from fastinf.policies.base import policy_for
from models.zoo import (
    DECODERS,
    ENCODER_DECODERS,
    FAMILIES,
    RECURRENT,
    TEXT_ENCODERS,
    VISION_ENCODERS,
    assert_close,
    assert_same_forward,
    assert_same_generation,
    build,
    inputs_for,
    padded,
    pair,
    runs_fused,
    tokens,
)

every_family = pytest.mark.parametrize("family", FAMILIES)
every_decoder = pytest.mark.parametrize("family", DECODERS)


def test_the_zoo_has_every_family():
    policies = {policy_for(module) for family in FAMILIES for module in build(family).modules()}
    assert {policy.family for policy in policies if policy} == set(families()) - {"Qwen3-VL text"}


@every_family
def test_forward(family, device):
    stock, fused = pair(family, device)
    inputs = inputs_for(family, device)
    assert fastinf.explain(fused).replaced_layers == (
        4 if family in (*ENCODER_DECODERS, "gemma4") else 2
    )
    assert_same_forward(stock, fused, inputs)
    assert_same_forward(stock, fused, inputs, output_hidden_states=True)
    as_tuples = [model(**inputs, return_dict=False) for model in (fused, stock)]
    assert list(map(type, as_tuples[0])) == list(map(type, as_tuples[1]))


@pytest.mark.parametrize("family", DECODERS | TEXT_ENCODERS)
def test_any_shape_after_any_other(family, device):
    stock, fused = pair(family, device)
    for rows, columns in [(1, 1), (5, 120), (2, 3), (1, 70), (2, 3)]:
        assert_same_forward(stock, fused, {"input_ids": tokens(rows, columns, device, columns)})
    assert_same_forward(stock, fused, padded([3, 100, 1, 40] * 4, "right", device))


@pytest.mark.parametrize(
    "family", sorted((DECODERS | TEXT_ENCODERS).keys() - {"clip-text", "siglip-text"})
)
def test_inputs_embeds(family, device):
    stock, fused = pair(family, device)
    inputs = inputs_for(family, device)
    inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs.pop("input_ids"))
    assert_same_forward(stock, fused, inputs)
    if family in DECODERS:
        assert_same_generation(stock, fused, inputs)


@pytest.mark.parametrize("family", DECODERS | TEXT_ENCODERS)
def test_given_positions_and_types(family, device):
    stock, fused = pair(family, device)
    inputs = inputs_for(family, device)
    inputs["position_ids"] = torch.arange(9, device=device)[None] * 3 + 2
    inputs["token_type_ids"] = inputs["input_ids"] % 2
    assert_same_forward(stock, fused, inputs)


@every_decoder
def test_labels(family, device):
    stock, fused = pair(family, device)
    inputs = padded([9, 4], "right", device)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    assert_same_forward(stock, fused, inputs, labels=labels)


@every_decoder
def test_generation(family, device):
    stock, fused = pair(family, device)
    inputs = inputs_for(family, device)
    assert_same_generation(stock, fused, inputs)
    assert_same_generation(stock, fused, {"input_ids": tokens(1, 1, device)})
    assert_same_generation(stock, fused, inputs, do_sample=True, top_p=0.9, temperature=2.0)
    assert_same_generation(stock, fused, inputs, num_beams=3)


@pytest.mark.parametrize("family", [family for family in DECODERS if family not in RECURRENT])
def test_speculative_generation(family, device):
    stock, fused = pair(family, device)
    inputs = {"input_ids": tokens(1, 4, device).repeat(1, 3)}
    assert_same_generation(stock, fused, inputs, prompt_lookup_num_tokens=3)
    _, assistant = pair("llama", device)
    with runs_fused(assistant):
        assert_same_generation(stock, fused, inputs, assistant_model=assistant)


@every_decoder
def test_a_cache_passes_between_stock_and_fused(family, device):
    stock, fused = pair(family, device)
    inputs = padded([24, 21], "left", device)
    ids, mask = inputs.values()
    expected = stock(**inputs).logits

    def feed(model, cache, start, stop):
        logits = model(ids[:, start:stop], attention_mask=mask[:, :stop], **{CACHE: cache}).logits
        keep = mask[:, start:stop].bool()
        assert_close(logits[keep], expected[:, start:stop][keep])

    for cache in (DynamicCache(config=stock.config), DynamicCache())[: 2 - (family in RECURRENT)]:
        with runs_fused(fused):
            feed(fused, cache, 0, 2)
            feed(fused, cache, 2, 7)
            feed(stock, cache, 7, 9)
            feed(fused, cache, 9, 10)
            twin = copy.deepcopy(cache)
            feed(fused, cache, 10, 24)
            feed(fused, twin, 10, 11)
            feed(stock, twin, 11, 24)
    if family not in RECURRENT:
        cache.crop(-10)
        feed(fused, cache, 14, 20)


@pytest.mark.parametrize("family", VISION_ENCODERS)
def test_another_image_size(family, device):
    stock, fused = pair(family, device)
    inputs = {"pixel_values": torch.randn(3, 3, 20, 16, device=device)}
    options = {} if family == "dinov2" else {"interpolate_pos_encoding": True}
    assert_same_forward(stock, fused, inputs, **options)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("bert", "ForMaskedLM"),
        ("bert", "ForQuestionAnswering"),
        ("distilbert", "ForTokenClassification"),
        ("roberta", "ForSequenceClassification"),
        ("vit", "ForImageClassification"),
        ("llama", "ForSequenceClassification"),
    ],
)
def test_task_heads(family, task, device):
    stock, fused = pair(family, device, task=task)
    inputs = inputs_for(family, device)
    if task == "ForQuestionAnswering":
        inputs = {"input_ids": tokens(2, 7, device)}
    assert_same_forward(stock, fused, inputs)
