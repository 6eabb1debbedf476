"""Speculative decoding in the engine: the same answers as without it, in fewer passes."""

import random

import numpy as np
import pytest
from models import zoo
from models.drafts import assert_distributed_as_sampling, draft_of, make_drafts_cheap

from engine.rigs import PAGE, Fake, alone, engine_on, fake_logits, prompt
from fastinf import Engine
from fastinf.model.speculation import PassCost

NEW = 30
SAMPLED = {"temperature": 0.5, "seed": 1}
REQUESTS = [
    {"logprobs": 2},
    SAMPLED | {"top_p": 0.9, "n": 2},
    SAMPLED | {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "min_new_tokens": 9},
]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_draft_model_changes_no_answer(monkeypatch, device, family):
    stock, fused = zoo.pair(family, device)
    make_drafts_cheap(monkeypatch, fused)
    requests = [own | {"prompt": prompt(9 + PAGE * at, at)} for at, own in enumerate(REQUESTS)]
    plain, engine = engine_on(fused), engine_on(fused, assistant_model=draft_of(stock))
    expected, found = (own.generate(requests, max_new_tokens=NEW) for own in (plain, engine))
    assert [own.tokens for own in found] == [own.tokens for own in expected]
    assert found[0].tokens == alone(stock, requests[0]["prompt"], NEW)
    for ours, theirs in zip(found[0].logprobs, expected[0].logprobs, strict=True):
        assert (ours.token, list(ours.top)) == (theirs.token, list(theirs.top))
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)
    stats, draft_pool = engine.stats(), engine._core._drafter._pool
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.passes < plain.stats().passes
    assert (stats.cache_usage, draft_pool.free) == (0, draft_pool.count)


def test_a_perfect_draft_is_always_right_even_when_sampling(monkeypatch):
    stock, fused = zoo.pair("llama")
    make_drafts_cheap(monkeypatch, fused)
    monkeypatch.setattr("fastinf.engine.drafting._CATCH_UP_TOKENS", 20)
    engine = engine_on(fused, assistant_model=draft_of(stock, noise=0))
    engine.generate([prompt(50), prompt(7)], max_new_tokens=2 * NEW, ignore_eos=True, **SAMPLED)
    assert engine.stats().accepted_tokens == engine.stats().drafted_tokens > 2 * NEW


def test_sampling_keeps_its_distribution(monkeypatch):
    stock, fused = zoo.pair("llama")
    make_drafts_cheap(monkeypatch, fused)
    engine = engine_on(fused, assistant_model=draft_of(stock, noise=0.05), max_sequences=4)
    options = {"top_k": 2, "max_new_tokens": 3, "ignore_eos": True, "seed": 0, "n": 1000}
    answers = [own.tokens for own in engine.generate([prompt(5)], **options)]
    assert 50 < engine.stats().accepted_tokens < engine.stats().drafted_tokens - 50
    assert_distributed_as_sampling(stock, prompt(5), answers, 2)


def mostly_cyclic(tokens):
    """Logits that follow the last token three times in four, and otherwise all of them."""
    logits = fake_logits(tokens)
    if logits[0] < 0.7:
        logits[3 + tokens[-1] % 5] = 9
    return logits


@pytest.mark.parametrize("seed", range(4))
def test_lookups_under_pressure_lose_no_token_and_no_page(monkeypatch, seed):
    draw = random.Random(seed)
    options = {"prompt_lookup_num_tokens": 8, "max_batch_tokens": draw.choice([12, 64])}
    fake = Fake(monkeypatch, draw.choice([7, 12]), mostly_cyclic, overlaps=seed % 2, **options)
    fake.engine._model.cost = PassCost(1, ridge=4)
    prompts = [prompt(draw.randint(1, 40), draw.randrange(3)) for _ in range(8)]
    answers = [list(own) for own in prompts]
    for update in fake.engine.stream(prompts, max_new_tokens=50, ignore_eos=True):
        assert update.token == np.argmax(mostly_cyclic(answers[update.index]))
        answers[update.index].append(update.token)
        fake.check_pages()
    assert [len(a) - len(p) for a, p in zip(answers, prompts, strict=True)] == [50] * 8
    assert fake.engine.stats().accepted_tokens > 0
    assert fake.engine.free_blocks == fake.pages


def test_drafts_stop_under_load_and_a_failed_check_loses_nothing(monkeypatch):
    fake = Fake(monkeypatch, logits=mostly_cyclic, prompt_lookup_num_tokens=8)
    fake.engine._model.cost = PassCost(1, ridge=4)
    options = {"max_new_tokens": NEW, "ignore_eos": True}
    fake.engine.generate([prompt(3, seed) for seed in range(8)], **options)
    assert fake.engine.stats().drafted_tokens == 0

    def fail_once_drafting():
        if fake.engine.stats().drafted_tokens:
            raise MemoryError("planted")

    fake.before_pass = fail_once_drafting
    with pytest.raises(MemoryError, match="planted"):
        fake.engine.generate([prompt(3)], **options)
    fake.check_pages()
    assert fake.engine.free_blocks == fake.pages


def test_an_encoder_decoder_takes_lookups():
    fused = zoo.pair("t5")[1]
    engine, options = Engine(fused, prompt_lookup_num_tokens=4), {"max_new_tokens": NEW}
    assert engine.generate([prompt(9)], **options) == Engine(fused).generate([prompt(9)], **options)
    assert engine.stats().drafted_tokens > 0


def test_what_cannot_be_drafted_is_refused():
    llama, recurrent = zoo.pair("llama")[1], zoo.pair("qwen3.5")[1]
    for model, options, message in [
        (recurrent, {"prompt_lookup_num_tokens": 2}, "cannot be rewound"),
        (llama, {"assistant_model": recurrent}, "no recurrent state"),
        (llama, {"assistant_model": zoo.build("llama", vocab_size=999)}, "share a tokenizer"),
        (llama, {"assistant_model": llama, "prompt_lookup_num_tokens": 2}, "either"),
        (llama, {"prompt_lookup_num_tokens": 0}, "expected 1 to"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            Engine(model, **options)
