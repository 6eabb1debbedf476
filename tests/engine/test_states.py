"""The engine on models that keep more than keys and values: a recurrent state, or a source."""

import pytest
import torch
from models import zoo

from engine.rigs import alone, engine_on, prompt
from fastinf import Engine, SchedulingError, SchedulingResult
from fastinf.model.runner import Runner

PROMPTS = [prompt(37), prompt(1, 1), prompt(14, 2), prompt(37), prompt(16, 3)]


def fail_after_the_next_pass(monkeypatch):
    step = Runner.step

    def failing(*args, **options):
        monkeypatch.setattr(Runner, "step", step)
        with step(*args, **options) as lent:
            lent.run()
            raise MemoryError

    monkeypatch.setattr(Runner, "step", failing)


def test_states_survive_shared_prefixes_forks_and_preemption(device):
    stock, fused = zoo.pair("qwen3.5", device)
    engine = engine_on(fused, pages=6, max_batch_tokens=24)
    answers = engine.generate(PROMPTS, max_new_tokens=20, n=2)
    expected = [alone(stock, ids, 20) for ids in PROMPTS]
    assert [answer.tokens for answer in answers] == [one for one in expected for _ in range(2)]
    assert (engine.stats().prefix_hits, engine.stats().preemptions > 0) == (0, True)


def test_a_failed_pass_leaves_no_wrong_state(monkeypatch):
    stock, fused = zoo.pair("qwen3.5")
    engine, ids = engine_on(fused), prompt(20)
    engine.put([0], [ids[:12]])
    fail_after_the_next_pass(monkeypatch)
    with pytest.raises(MemoryError):
        engine.put([0], [ids[12:]])
    zoo.assert_close(engine.put([0], [ids[12:]])[0], stock(torch.tensor([ids])).logits[0, -1])

    stream = engine.stream([ids], max_new_tokens=6)
    tokens = [next(stream).token]
    fail_after_the_next_pass(monkeypatch)
    with pytest.raises(MemoryError):
        engine.generate([prompt(9)])
    assert tokens + [update.token for update in stream] == alone(stock, ids, 6)


def test_states_are_counted():
    engine = engine_on(zoo.pair("qwen3.5")[1], max_sequences=2)
    engine.put([0, 1], [[3], [4]])
    assert engine.can_schedule([2], [1]) == SchedulingResult.KVCacheLimitExceeded
    assert engine.query(2, 9, 9) == (0, 0)
    with pytest.raises(SchedulingError, match="hold all 2 recurrent states"):
        engine.generate([[3]])
    engine.flush(0)
    assert len(engine.generate([[3], [4]], max_new_tokens=2)) == 2


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_answers_as_stock_does(family, device):
    stock, fused = zoo.pair(family, device)
    for model in (stock, fused):
        forced = 5 if family == "bart" else None
        model.generation_config.update(forced_bos_token_id=forced, forced_eos_token_id=None)
    engine, skipped = engine_on(fused, pages=8, max_batch_tokens=24), 1 + (family == "bart")
    options = {"min_new_tokens": 40, "repetition_penalty": 1.5}
    with zoo.runs_fused(fused):
        answers = engine.generate(PROMPTS, max_new_tokens=40, **options)
    for ids, answer in zip(PROMPTS, answers, strict=True):
        options["min_new_tokens"] = options["max_new_tokens"] = 39 + skipped
        expected = stock.generate(torch.tensor([ids], device=device), **options)
        assert answer.tokens == expected[0, skipped:].tolist()
    assert (engine.free_blocks, engine.stats().preemptions > 0) == (8, True)


def test_an_encoder_s_keys_and_values_may_be_int8(device):
    fused = zoo.pair("bart", device)[1]
    fused.generation_config.update(forced_bos_token_id=None, forced_eos_token_id=None)
    options = {"max_new_tokens": 3, "logprobs": 0}
    [plain], [small] = (
        engine_on(fused, kv_cache_dtype=kind).generate([prompt(20)], **options)
        for kind in ("auto", "int8")
    )
    assert small.tokens == plain.tokens
    assert 0 < abs(small.logprobs[0].logprob - plain.logprobs[0].logprob) < 0.05


def test_what_an_encoder_decoder_cannot_do_is_named():
    engine = Engine(zoo.build("bart"))
    engine._module.generation_config.forced_eos_token_id = None
    assert len(engine.generate([prompt(128)], max_new_tokens=126, ignore_eos=True)[0].tokens) == 126
    with pytest.raises(ValueError, match="128 positions for a prompt, and 128 for an answer"):
        engine.generate([prompt(129)])
    with pytest.raises(ValueError, match="gives its prompt no log-probabilities"):
        engine.generate([[3]], prompt_logprobs=1)
    with pytest.raises(RuntimeError, match="put cannot run an encoder-decoder"):
        engine.put([0], [[3]])
    with pytest.raises(RuntimeError, match="an encoder that does not read text"):
        Engine(zoo.build("whisper"))
