"""`generate` samples in the kernel, and draws what stock does for a seed."""

from functools import partial

import pytest
import simulated
import torch
from transformers import LogitsProcessorList, generation

from fastinf.hf import sampling
from fastinf.kernels.launch import Kernels
from fastinf.kernels.sampling import TIED
from models.zoo import assert_close, assert_same_generation, padded, pair

CHAT = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


@pytest.fixture
def inputs(device):
    return padded([6, 3, 5], "left", device)


@pytest.fixture
def stock_calls(monkeypatch):
    """The classes of the stock processors that have been called."""
    called, call = set(), LogitsProcessorList.__call__

    def spy(processors, *args):
        called.update(type(processor).__name__ for processor in processors)
        return call(processors, *args)

    monkeypatch.setattr(LogitsProcessorList, "__call__", spy)
    return called


def in_float64(ids, scores):
    return scores.double().T.contiguous().T


@pytest.mark.parametrize(
    ("options", "left_to_stock"),
    [
        (CHAT, set()),
        ({"do_sample": True, "top_k": None}, set()),
        (CHAT | {"top_k": None, "top_p": 0.5, "renormalize_logits": True}, set()),
        (CHAT | {"temperature": 3.0, "min_p": 0.5, "output_logits": True}, set()),
        (CHAT | {"repetition_penalty": 9.0, "min_new_tokens": 4, "suppress_tokens": [5]}, set()),
        ({"repetition_penalty": 9.0}, set()),
        ({"repetition_penalty": 0.2}, set()),
        (CHAT | {"no_repeat_ngram_size": 1}, {"NoRepeatNGramLogitsProcessor"}),
        (CHAT | {"logits_processor": [in_float64]}, {"function"}),
        (
            {"do_sample": True, "top_k": 9, "typical_p": 0.5},
            {"TopKLogitsWarper", "TypicalLogitsWarper"},
        ),
        ({"do_sample": True, "top_k": 9, "output_scores": True}, {"TopKLogitsWarper"}),
        (
            CHAT
            | {"logits_processor": [generation.TopKLogitsWarper(1, filter_value=-1.0)]}
            | {"top_k": None, "top_p": None, "temperature": 1.0},
            {"TopKLogitsWarper"},
        ),
    ],
    ids=lambda value: " ".join(sorted(value)) or "none",
)
def test_a_seed_gives_stocks_tokens_and_state(device, inputs, stock_calls, options, left_to_stock):
    results = []
    for model in pair("llama", device):
        stock_calls.clear()
        torch.manual_seed(1)
        output = model.generate(
            **inputs, max_new_tokens=10, eos_token_id=0, return_dict_in_generate=True, **options
        )
        results.append((output, torch.rand(2, device=device).tolist()))
    (expected, next_expected), (found, next_found) = results
    assert (found.sequences.tolist(), next_found) == (expected.sequences.tolist(), next_expected)
    assert stock_calls == left_to_stock
    assert_close(found.logits or (), expected.logits or ())


@pytest.mark.parametrize("ignored", [None, 2, 9])
def test_a_penalty_outgrows_its_table_and_ignores_what_stock_does(
    device, inputs, ignored, monkeypatch
):
    monkeypatch.setattr(sampling, "STEPS_AHEAD", 3)
    inputs["input_ids"][:, -1] = inputs["input_ids"][:, -2]
    processor = generation.RepetitionPenaltyLogitsProcessor(0.3, ignored)
    options = {"do_sample": True, "logits_processor": [processor], "max_new_tokens": 10}
    assert_same_generation(*pair("llama", device), inputs, **options)


@pytest.mark.parametrize("top_k", [30, 1000])
def test_ties_on_the_border_of_top_p_fall_as_in_stocks_sort(device, top_k, monkeypatch):
    if is_gpu := torch.device(device).type == "cuda":  # the simulated one borrows the CPU's sort
        monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))
    torch.manual_seed(0)
    logits, ids = torch.randn(200, 1000).mul(2).round().bfloat16(), torch.randint(1000, (200, 50))
    logits, ids = logits.to(device), ids.to(device)
    repetition = generation.RepetitionPenaltyLogitsProcessor(2.0)
    warpers = [generation.TopKLogitsWarper(top_k), generation.TopPLogitsWarper(0.7)]
    scores = LogitsProcessorList([repetition, *warpers])(ids, logits.float())
    torch.manual_seed(1)
    expected = torch.multinomial(scores.softmax(-1), 1).squeeze(1)

    tied, sample = [], Kernels.sample
    monkeypatch.setattr(
        Kernels, "sample", lambda *args: sample(*args) or tied.append((args[1] == TIED).sum())
    )
    sampler = sampling.KernelSampler(warpers, logits.device, samples=True)
    torch.manual_seed(1)
    noise, penalty = sampling.exponential_noise(logits), sampling.RepetitionPenalty(repetition, ids)
    assert sampler.pick(logits, noise, penalty).tolist() == expected.tolist()
    assert tied[0] == 0 if is_gpu else 10 < tied[0] < 100


def test_the_quick_noise_is_torchs_and_has_a_way_back(monkeypatch):
    assert sampling._integers_give_torchs_noise()
    torch.manual_seed(0)
    expected, state = torch.empty(3, 5001).exponential_(), torch.get_rng_state()
    for is_quick in (True, False):
        monkeypatch.setattr(sampling, "_integers_give_torchs_noise", lambda answer=is_quick: answer)
        torch.manual_seed(0)
        found = sampling.exponential_noise(expected)
        # Rounding u to float32 moves -log(1 - u) by up to 2^-25 / (1 - u).
        assert ((found - expected).abs() <= 2**-21 * expected + 2**-24 * expected.exp()).all()
        assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("value", "message"), [(torch.nan, "not finite"), (-torch.inf, "no token is allowed")]
)
def test_a_draw_that_fails_is_an_error(device, inputs, runner_of, late, value, message):
    model = pair("llama", device)[1]
    runner_of(model).asynchronous = late
    options = {"suppress_tokens": [*range(model.config.vocab_size)]}
    if value != -torch.inf:
        options = {"logits_processor": [lambda ids, scores: scores + value]}
    with pytest.raises(RuntimeError, match=message):
        model.generate(**inputs, max_new_tokens=3, eos_token_id=None, **CHAT, **options)


@pytest.mark.simulated
def test_a_step_is_one_draw_that_nothing_waits_for():
    logits, ids = torch.randn(2, 50, device="cuda"), torch.ones(2, 3, device="cuda").long()
    with simulated.counting() as counts:
        penalty = sampling.RepetitionPenalty(generation.RepetitionPenaltyLogitsProcessor(2.0), ids)
        sampler = sampling.KernelSampler(
            [generation.TopPLogitsWarper(0.5)], ids.device, samples=True
        )
        for _ in range(2):
            penalty.add(sampler.pick(logits, sampling.exponential_noise(logits), penalty))
    assert (counts["kernel sample"], counts["syncs"]) == (2, 0)
