"""The sampler against transformers' logits processors, and the checks of its options."""

import math
import random
from collections import Counter
from contextlib import suppress

import pytest
import simulated
import torch
from transformers import GenerationConfig, generation

from fastinf.engine import edit_pool
from fastinf.engine.edit_pool import EditPool
from fastinf.engine.params import ModelDefaults, SamplingParams
from fastinf.engine.sampler import Sampler, compute_logprobs, sample

CUTS = [
    {},
    {"top_k": 7},
    {"top_p": 0.8},
    {"min_p": 0.05},
    {"top_k": 12, "top_p": 0.7, "min_p": 0.3},
]


def sampler_for(prompt=(0,), vocabulary=10**6, **options):
    return Sampler(SamplingParams().updated(options, vocabulary), list(prompt))


def seeded(count, **options):
    return [sampler_for(do_sample=True, seed=seed, **options) for seed in range(count)]


def stock_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = logits[None].float() / temperature
    if top_k:
        scores = generation.TopKLogitsWarper(top_k)(None, scores)
    scores = generation.TopPLogitsWarper(top_p)(None, scores)
    return generation.MinPLogitsWarper(min_p)(None, scores)[0].softmax(0)


def random_logits(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def answer(sampler, logits):
    """Draws a token from each row in turn."""
    tokens, pool = [], EditPool()
    for row in logits:
        tokens += sample(row[None], [sampler], pool=pool).tolist()
        sampler.accept(tokens[-1])
    return tokens


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_the_distribution_is_stocks(cut, device):
    logits, draws = 2 * random_logits(1, 300, device=device), 3000
    first = sampler_for(temperature=0.8, seed=0, **cut)
    found = sample(logits, [first.fork(index) for index in range(draws)], [0] * draws)
    counts = found.cpu().bincount(minlength=300)
    expected = draws * stock_distribution(logits[0].cpu(), 0.8, **cut)
    assert not counts[expected == 0].any()
    common = expected > 10
    counts, expected = (torch.cat([t[common], t[~common].sum()[None]]) for t in (counts, expected))
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


def test_each_step_draws_afresh():
    assert set(answer(*seeded(1), torch.zeros(60, 4))) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("cut", "tokens"),
    [
        ({}, [27089, 36945, 45448, 40138, 35711, 4767]),
        ({"top_k": 50}, [393, 43433, 40007, 36825, 39014, 21404]),
        ({"top_p": 0.9}, [48762, 43433, 40007, 36291, 43572, 21404]),
        ({"top_k": 50, "top_p": 0.9}, [393, 43433, 40007, 36825, 39014, 21404]),
    ],
    ids=str,
)
def test_a_seed_draws_what_it_did_in_the_release(cut, tokens):
    logits = 2 * random_logits(len(tokens), 50_257)
    assert answer(sampler_for([5, 6], temperature=0.9, seed=7, **cut), logits) == tokens


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_rounding_does_not_change_a_sample(cut):
    logits = random_logits(100, 5000) * 2
    nudged = logits + 1e-5 * logits.flip(1)
    assert torch.equal(*(sample(x, seeded(100, **cut)) for x in (logits, nudged)))


def test_penalties_and_biases_are_stocks_and_openais(device):
    prompt, ends, bias = [1, 2, 2], [3, 4], {3: 2.5, 5: 1.5, 6: -math.inf}
    processors = generation.LogitsProcessorList(
        [
            generation.SequenceBiasLogitsProcessor([[[id], value] for id, value in bias.items()]),
            generation.RepetitionPenaltyLogitsProcessor(1.4),
            generation.MinNewTokensLengthLogitsProcessor(len(prompt), 6, ends),
        ]
    )
    logits, expected = random_logits(60, 12), []
    for row in logits:
        scores = processors(torch.tensor([prompt + expected]), row[None])[0]
        for token, count in Counter(expected).items():  # the prompt does not count
            scores[token] -= 0.2 * count - 0.5
        expected.append(int(scores.argmax()))
    assert expected[6] == 3  # as soon as it may
    first = sampler_for(
        prompt,
        logit_bias=bias,
        repetition_penalty=1.4,
        frequency_penalty=0.2,
        presence_penalty=-0.5,
        min_new_tokens=6,
        eos_token_id=ends,
    )
    # Forks share no state.
    assert [answer(first.fork(index), logits.to(device)) for index in range(2)] == [expected] * 2


@pytest.fixture
def uploaded(monkeypatch):
    """The number of entries in each upload to an `EditPool`."""
    counts, upload = [], edit_pool.upload_words
    monkeypatch.setattr(
        edit_pool, "upload_words", lambda *args: counts.append(len(args[0]) // 16) or upload(*args)
    )
    return counts


def test_a_step_uploads_only_the_penalties_that_changed(device, uploaded):
    samplers = [sampler_for(range(n, 900), repetition_penalty=2) for n in range(3)]
    logits, pool = random_logits(3, 1000, device=device), EditPool()
    for _ in range(4):
        for sampler, token in zip(samplers, sample(logits, samplers, pool=pool), strict=True):
            sampler.accept(int(token))
    assert uploaded[1:] == [3, 3, 3]


def test_the_pool_follows_sequences_that_grow_come_and_go(monkeypatch):
    monkeypatch.setattr(edit_pool, "_SPARE_ENTRIES", 1)
    monkeypatch.setattr(edit_pool, "_MIN_ENTRIES", 1)
    draw, pool, cpu = random.Random(0), EditPool(), torch.device("cpu")
    samplers = [sampler_for(frequency_penalty=1) for _ in range(6)]
    for _ in range(300):
        samplers[draw.randrange(6)] = draw.choice(samplers).fork(0)
        edits = [sampler.edits for sampler in draw.choices(samplers, k=3)]
        if draw.random() < 0.1:  # a step that fails half way
            with monkeypatch.context() as patch, suppress(TypeError):
                patch.setattr(edit_pool, "upload_words", None)
                pool.sync(edits, cpu)
        entries, firsts = pool.sync(edits, cpu)
        for one, first in zip(edits, firsts, strict=True):
            assert entries[first : first + one.count].numpy().tobytes() == one.packed
        assert len(entries) <= 2 * 3 * 60  # twice what three full sequences need
        for sampler in draw.choices(samplers, k=4):
            sampler.accept(draw.randrange(40))


def test_a_draw_that_fails_says_why_and_harms_no_other(device):
    logits = random_logits(2, 3, device=device)
    logits[1, 1] = torch.nan
    samplers = [
        sampler_for(),
        sampler_for(temperature=1),
        sampler_for(logit_bias={"0": -math.inf}, eos_token_id=[1, 2], min_new_tokens=1),
    ]
    tokens = sample(logits, samplers, [0, 1, 0]).tolist()
    assert tokens[0] == logits[0].argmax()
    with pytest.raises(RuntimeError, match="not finite"):
        samplers[1].accept(tokens[1])
    with pytest.raises(ValueError, match="no token is allowed after 0 new ones"):
        samplers[2].accept(tokens[2])


def test_logprobs_of_listed_rows_and_tokens(device):
    logits = random_logits(3, 50, device=device)
    values, ids = compute_logprobs(logits, [7, 8], 2, [2, 0])
    expected = logits[[2, 0]].log_softmax(1)
    torch.testing.assert_close(values[:, 0], expected[[0, 1], [7, 8]])
    torch.testing.assert_close((values[:, 1:], ids), tuple(expected.topk(2)))
    with pytest.raises(ValueError, match="rows are from 0 to 3, of 3"):
        compute_logprobs(logits, [7, 8], 2, [3, 0])


@pytest.mark.simulated
def test_nothing_waits_for_the_device():
    logits = random_logits(2, 50, device="cuda")
    with simulated.counting() as counts:
        compute_logprobs(logits, sample(logits, seeded(2, repetition_penalty=2)), 1, [1, 0])
    assert (counts["kernels"], counts["syncs"]) == (2, 0)
    with simulated.counting() as greedy:
        sample(logits, [sampler_for(), sampler_for()])
    assert (greedy["kernel greedy"], greedy["syncs"]) == (1, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_p": 1.1}, "min_p is 1.1, expected 0 or more and at most 1"),
        ({"presence_penalty": -3}, "presence_penalty is -3, expected -2 to 2"),
        ({"frequency_penalty": math.nan}, "frequency_penalty is nan"),
        ({"frequency_penalty": "1"}, "expected a number"),
        ({"logit_bias": [1]}, "expected a dict of ids to numbers"),
        ({"logit_bias": {200: 1}}, "logit_bias has the id 200, expected 0 to 199"),
        ({"logit_bias": {"the": 1}}, "an id in logit_bias is 'the'"),
        ({"logit_bias": {5: math.inf}}, r"logit_bias\[5\] is inf"),
        ({"logprobs": True}, "logprobs is True, expected an integer"),
        ({"prompt_logprobs": 129}, "expected at most 128 alternatives"),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sampler_for(vocabulary=200, **options)


def test_a_config_gives_only_the_options_that_stock_has():
    config = GenerationConfig(do_sample=True, min_p=0.1)
    config.presence_penalty, config.regex = 1.5, "a"
    assert ModelDefaults(config, 9).params == SamplingParams(do_sample=True, top_k=50, min_p=0.1)
