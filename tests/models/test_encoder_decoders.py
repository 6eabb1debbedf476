"""T5, BART and Whisper against stock: their caches, their `generate` and what they decline."""

import copy

import pytest
import torch
import transformers as hf
from transformers import DynamicCache, EncoderDecoderCache

import fastinf
from fastinf.hf.forward import CACHE
from fastinf.model.layers.cross_attention import CrossAttention
from models import zoo
from models.zoo import assert_close, assert_same_forward, assert_same_generation, padded, pair

every_family = pytest.mark.parametrize("family", zoo.ENCODER_DECODERS)
text_families = pytest.mark.parametrize("family", ["bart", "t5"])

NEW_TOKENS = {"max_new_tokens": 6}


def source_for(family, device="cpu"):
    inputs = zoo.inputs_for(family, device)
    del inputs["decoder_input_ids"]
    return inputs


@every_family
def test_generation(family, device):
    stock, fused = pair(family, device)
    inputs = source_for(family, device)
    assert_same_generation(stock, fused, inputs)
    assert_same_generation(stock, fused, inputs, do_sample=True, temperature=2.0)
    assert_same_generation(stock, fused, inputs, num_beams=3)
    prompt = padded([4, 2, 3], "left", device, seed=1)
    prompt["input_ids"][0, 0] = stock.config.decoder_start_token_id
    if family != "whisper":  # whose own `generate` makes the mask
        inputs |= {f"decoder_{name}": tensor for name, tensor in prompt.items()}
        assert_same_generation(stock, fused, inputs, suppress_tokens=[*range(3, 40)])


@text_families
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
def test_the_returned_logits_and_cache(family, options, device):
    outputs, inputs = [], source_for(family, device)
    for model in pair(family, device):
        if family == "bart":
            model.final_logits_bias.copy_(torch.linspace(-1, 1, zoo.VOCABULARY))
        torch.manual_seed(0)
        asked = {"return_dict_in_generate": True, "output_logits": True}
        outputs.append(model.generate(**inputs, **NEW_TOKENS, **asked, **options))
    expected, found = outputs
    assert fastinf.explain(model).native_generations == 1
    assert (type(found), found.keys()) == (type(expected), expected.keys())
    assert_close(found.logits, expected.logits)
    assert found[CACHE].is_updated == expected[CACHE].is_updated
    for ours, theirs in zip(found[CACHE], expected[CACHE], strict=True):
        assert_close(ours[:2], theirs[:2])
        assert_close(ours[4][:, :, :4], theirs[4][:, :, :4])  # the encoder's values, unpadded


def test_each_source_is_projected_once(device, monkeypatch):
    stock, fused = pair("bart", device)
    sources, project = [], CrossAttention.keys_and_values

    def counting(self, kernels, states, adapters):
        sources.append(len(states))
        return project(self, kernels, states, adapters)

    monkeypatch.setattr(CrossAttention, "keys_and_values", counting)
    options = {"do_sample": True, "num_return_sequences": 4}
    assert_same_generation(stock, fused, source_for("bart", device), **options)
    assert sources == [3, 3]  # one for each layer


@every_family
def test_a_cache_passes_between_stock_and_fused(family, device):
    stock, fused = pair(family, device)
    inputs, ids = source_for(family, device), zoo.tokens(3, 80, device, seed=1)
    expected = stock(**inputs, decoder_input_ids=ids).logits

    def feed(model, cache, start, stop, rows=slice(None)):
        given = {name: tensor[rows] for name, tensor in inputs.items()}
        found = model(**given, decoder_input_ids=ids[rows, start:stop], **{CACHE: cache})
        assert_close(found.logits, expected[rows, start:stop])
        return found[CACHE]

    with zoo.runs_fused(fused):
        for first in (stock, fused):
            cache = feed(first, None, 0, 2)
            feed(fused, cache, 2, 3)
            feed(stock, cache, 3, 5)
            feed(fused, copy.deepcopy(cache), 5, 80)
            cache.crop(-1)
            cache.reorder_cache(order := torch.tensor([2, 0, 0], device=device))
            feed(fused, cache, 4, 6, order)
        feed(fused, EncoderDecoderCache(DynamicCache(), DynamicCache()), 0, 3)


@text_families
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_long_sources(family, side, device):
    stock, fused = pair(family, device)
    assert_same_generation(stock, fused, padded([100, 3, 70], side, device))


@text_families
def test_a_loss_over_padded_labels(family, device):
    stock, fused = pair(family, device)
    labels, mask = padded([5, 2, 3], "right", device, seed=1).values()
    inputs = source_for(family, device) | {"decoder_attention_mask": mask, "use_cache": False}
    for counted in (labels, labels.masked_fill(mask == 0, -100)):
        with zoo.runs_fused(fused):
            found = fused(**inputs, labels=counted)
        expected = stock(**inputs, labels=counted)
        assert_close(found.loss, expected.loss)
        assert_close(found.encoder_last_hidden_state, expected.encoder_last_hidden_state)


def test_the_encoder_alone_and_a_classifier(device):
    inputs = padded([9, 4, 7], "right", device)
    encoder = zoo.randomised(hf.T5EncoderModel(zoo.config_of("t5"))).to(device)
    assert_same_forward(encoder, fastinf.replace(copy.deepcopy(encoder), strict=True), inputs)
    inputs["input_ids"][:, 3] = 2
    models = pair("bart", device, task="ForSequenceClassification", eos_token_id=2)
    assert_same_forward(*models, inputs)


def test_t5_in_float16_sums_what_float16_cannot_hold(model_backend):
    exact = zoo.build("t5").to(model_backend.device)
    for name, weight in exact.named_parameters():
        weight *= 1e5 if name.endswith("wo.weight") else 1
    stock = zoo.converted(copy.deepcopy(exact), torch.float16)
    fused = fastinf.replace(copy.deepcopy(exact), dtype=torch.float16, strict=True)
    inputs = zoo.inputs_for("t5", model_backend.device)
    outputs = [model(**inputs, output_hidden_states=True) for model in (fused, stock, exact)]
    assert outputs[0].decoder_hidden_states[1].abs().max() > torch.finfo(torch.float16).max
    assert len({tuple(s.dtype for s in each.decoder_hidden_states) for each in outputs[:2]}) == 1
    zoo.assert_as_accurate(*(output.logits for output in outputs))

    found = fused.generate(**inputs, **NEW_TOKENS, return_dict_in_generate=True, output_logits=True)
    forced = inputs | {"decoder_input_ids": found.sequences[:, :-1]}
    expected = (model(**forced).logits[:, -6:] for model in (stock, exact))
    zoo.assert_as_accurate(torch.stack(found.logits, 1), *expected)


def test_t5_wholly_in_float16_is_declined():
    with pytest.raises(RuntimeError, match="`wo` in float16"):
        fastinf.replace(zoo.build("t5").half(), strict=True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"attention_mask": torch.tensor([[1, 0, 1] * 3] * 3)}, "holes"),
        ({"attention_mask": torch.zeros(3, 9)}, "nothing but padding"),
        ({"use_cache": False, CACHE: EncoderDecoderCache([])}, "use_cache=False"),
        ({CACHE: DynamicCache()}, "other than an EncoderDecoderCache"),
    ],
)
def test_a_call_that_is_declined(change, reason):
    _, fused = pair("bart")
    with pytest.raises(RuntimeError, match=reason):
        fused(**zoo.inputs_for("bart") | change)


def test_a_declined_generation_runs_the_encoder_once():
    stock, fused = pair("t5")
    calls = []
    fused.encoder.register_forward_hook(lambda *_: calls.append(1))
    assert_same_generation(stock, fused, source_for("t5"), use_cache=False, native=False)
    assert len(calls) == 1


LONG = {"return_timestamps": True, "language": "en"}
FALLBACK = {"temperature": (0.0, 0.5), "logprob_threshold": -0.1, "no_speech_threshold": 0.9}


@pytest.mark.parametrize(
    ("frames", "options"),
    [
        (24, {"language": ["en", "fr"], "task": "translate"}),
        (24, {"prompt_ids": torch.tensor([80, 5, 6]), "return_timestamps": True}),
        (60, LONG | {"condition_on_prev_tokens": True}),
        (40, LONG | FALLBACK),
    ],
    ids=["languages", "prompt", "long", "fallback"],
)
def test_whisper_s_own_generate(frames, options, device):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(2, 8, frames, generator=generator).to(device)
    mask = padded([frames, frames - 10], "right", device)["attention_mask"]
    options = {k: v.to(device) if k == "prompt_ids" else v for k, v in options.items()}
    results = []
    for model in pair("whisper", device):
        torch.manual_seed(0)
        results.append(model.generate(features, attention_mask=mask, **NEW_TOKENS, **options))
    assert results[1].tolist() == results[0].tolist()
    found = fastinf.explain(model)
    assert found.native_generations >= 1 + (frames > 24)
    assert not found.stock_generations
