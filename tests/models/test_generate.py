"""The native loop stops, pads, streams and returns as stock's does."""

import copy

import pytest
import torch
from transformers import LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer

import fastinf
from fastinf.hf.forward import CACHE
from fastinf.model.decoding import Decoder
from models.zoo import POSITIONS, assert_close, assert_same_generation, padded, pair, tokens


@pytest.fixture(params=[False, True], ids=["waiting", "polling-late"])
def late(request):
    return request.param


@pytest.fixture
def models(device, late, runner_of):
    stock, fused = pair("llama", device)
    runner_of(fused).asynchronous = late
    return stock, fused


@pytest.fixture
def inputs(device):
    return padded([6, 3, 5], "left", device)


@pytest.fixture
def stops(models, inputs):
    """Ids that end the three rows at different steps, the last by the seventh."""
    new = models[0].generate(**inputs, max_new_tokens=8)[:, 6:]
    return [new[0, 2].item(), new[1, 6].item(), new[2, 4].item()]


class Transcript(BaseStreamer):
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value.tolist())

    def end(self):
        self.events.append("end")


@pytest.mark.parametrize("limit", [1, 2, 7, 8, 30, 10**9])
def test_stop_ids_and_padding(models, inputs, stops, limit):
    found = assert_same_generation(*models, inputs, eos_token_id=stops, max_new_tokens=limit)
    assert found.shape[1] <= 6 + 7


@pytest.mark.parametrize(
    "options",
    [
        {"min_new_tokens": 5},
        {"min_new_tokens": 8},
        {"min_length": 10},
        {"min_new_tokens": 5, "do_sample": True},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"do_sample": True, "top_k": 5, "num_return_sequences": 2},
        {"max_new_tokens": None, "max_length": 9},
        {"prefill_chunk_size": 4},
        {"suppress_tokens": [*range(50), 999], "begin_suppress_tokens": [*range(50, 90)]},
        {"suppress_tokens": [*range(50)], "begin_suppress_tokens": [*range(90)], "do_sample": True},
    ],
    ids=str,
)
def test_options(models, inputs, stops, options):
    assert_same_generation(*models, inputs, eos_token_id=stops, **options)


def test_the_returned_scores_and_cache(models, inputs, stops):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    options |= {"eos_token_id": stops, "max_new_tokens": 20, "repetition_penalty": 1.2}
    expected, found = (model.generate(**inputs, **options) for model in models)
    assert type(found) is type(expected)
    assert list(found.keys()) == list(expected.keys())
    assert_close(found.to_tuple()[:3], expected.to_tuple()[:3])
    for ours, theirs in zip(found[CACHE].layers, expected[CACHE].layers, strict=True):
        assert_close(ours.values[:, :, 3:], theirs.values[:, :, 3:])
        assert ours.keys.isfinite().all()


@pytest.mark.parametrize(
    "options",
    [{}, {"prompt_lookup_num_tokens": 2}, {"use_cache": False}],
    ids=["native", "lookup", "stock"],
)
def test_a_streamer_hears_the_same(models, inputs, stops, options):
    transcripts = [Transcript(), Transcript()]
    for model, streamer in zip(models, transcripts, strict=True):
        ids = inputs["input_ids"][:1]
        model.generate(ids, streamer=streamer, eos_token_id=stops, max_new_tokens=9, **options)
    assert transcripts[1].events == transcripts[0].events
    assert len(transcripts[0].events) > 2


@pytest.mark.parametrize("with_stop_id", [False, True])
def test_user_code_sees_the_same_steps(models, inputs, stops, with_stop_id):
    results = []
    for model in models:
        seen = []

        def processor(ids, scores, seen=seen):
            seen.append(ids.view(-1).tolist())
            return scores

        def criterion(ids, scores):
            return torch.isin(ids[:, -1], torch.tensor(stops, device=ids.device))

        sequences = model.generate(
            **inputs,
            logits_processor=LogitsProcessorList([processor]),
            stopping_criteria=StoppingCriteriaList([criterion]),
            eos_token_id=0 if with_stop_id else None,
            max_new_tokens=20,
        )
        results.append((sequences.tolist(), seen))
    assert results[1] == results[0]
    assert fastinf.explain(models[1]).native_generations == 1


def test_the_host_runs_one_step_ahead(models, inputs, stops, late, monkeypatch):
    steps, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda self: steps.append(1) or step(self))
    found = models[1].generate(**inputs, eos_token_id=stops, max_new_tokens=30)
    assert len(steps) == found.shape[1] - 6 - 1 + late


def test_a_conversation_continues_its_cache(models, device):
    results = []
    for model in models:
        first = model.generate(tokens(2, 5, device), max_new_tokens=4, return_dict_in_generate=True)
        ids = torch.cat([first.sequences, tokens(2, 6, device, seed=1)], 1)
        caches = (copy.deepcopy(first[CACHE]), first[CACHE])
        results.append(
            [model.generate(ids, max_new_tokens=5, **{CACHE: c}).tolist() for c in caches]
        )
    assert results[1] == results[0]
    assert fastinf.explain(models[1]).native_generations == 3


def test_generation_stops_at_the_last_position(device, late, runner_of):
    stock, fused = pair("gpt2", device)
    runner_of(fused).asynchronous = late
    inputs = {"input_ids": tokens(1, POSITIONS - 3, device)}
    found = assert_same_generation(stock, fused, inputs, max_new_tokens=4)
    assert_same_generation(stock, fused, inputs, eos_token_id=found[0, -1].item())
    with pytest.raises(IndexError, match=f"position {POSITIONS} is out of range"):
        fused.generate(**inputs, max_new_tokens=5)


def test_a_call_after_an_interrupt(models, inputs):
    class Interrupting(Transcript):
        def put(self, value):
            super().put(value)
            if len(self.events) == 3:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        models[1].generate(**inputs, streamer=Interrupting(), max_new_tokens=9)
    assert_same_generation(*models, inputs)


def test_inference_mode_then_no_grad(models, inputs):
    with torch.inference_mode():
        assert_same_generation(*models, inputs)
    assert_same_generation(*models, inputs)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_cache": False}, "generation without a causal cache"),
        ({"output_hidden_states": True}, "output_hidden_states"),
    ],
)
def test_other_settings_use_the_stock_loop(device, inputs, options, reason):
    stock, fused = pair("llama", device)
    assert_same_generation(stock, fused, inputs, native=False, **options)
    assert fastinf.explain(fused).stock_generations == {reason: 1}


def test_a_hook_on_the_head_is_not_skipped(device, inputs):
    models = pair("llama", device)
    for model in models:
        model.lm_head.register_forward_hook(lambda module, args, logits: -logits)
    assert_same_generation(*models, inputs, native=False)


@pytest.mark.filterwarnings("ignore:fastinf")  # some releases then pass a mask that fits nothing
def test_phi3_starts_a_new_cache_where_stock_does(device, inputs):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    options = {"original_max_position_embeddings": 10, "rope_parameters": rope}
    models = pair("phi3", device, strict=False, **options)
    assert_same_generation(*models, inputs, max_new_tokens=4)
    assert_close(*(model.generate(**inputs, max_new_tokens=12) for model in models))
    assert fastinf.explain(models[1]).native_generations == 1
