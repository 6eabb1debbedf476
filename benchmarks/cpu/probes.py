"""Measurements that have no peer."""

import copy
import gc
import os
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

import fastinf
from benchmarks.contenders.base import Setup
from benchmarks.contenders.huggingface import Fastinf
from fastinf.model import runner

PROMPT_TOKENS = 32
LOAD_TARGETS = {"int8": 4, "int4": 8}  # seconds, for the 1B shape


def measure_gemm_rate(toy: bool) -> float:
    """Returns torch's float32 FLOP a second, as the best of seven products."""
    side = 64 if toy else 2048
    a, b = torch.randn(2, side, side)
    return 2 * side**3 / min(timeit.repeat(lambda: a @ b.T, number=1, repeat=7))


def measure_loads(model: str, encoding: str, turns: int) -> list[float]:
    """Returns the seconds of each quantised load, from files in the page cache."""
    load = partial(fastinf.load, model, quantize=encoding, strict=True)
    return timeit.repeat(load, setup=gc.collect, number=1, repeat=turns)


def measure_decode_step(setup: Setup, steps: int) -> dict[str, float]:
    """Seconds of a step of `generate` at batch 1, and of its two parts that are not arithmetic.

    Python is all that lies outside the replay of the recorded pass. Dispatch is the replay of a
    model just as deep and almost without width, which is an upper bound on launching its kernels.
    """
    model = Fastinf(setup).model
    step, replay = time_steps(model, steps)
    config = copy.deepcopy(model.config)
    config.update({"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 32})
    config.update({"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None})
    narrow = fastinf.replace(AutoModelForCausalLM.from_config(config).float().eval(), strict=True)
    narrow.generation_config = model.generation_config
    return {"step": step, "python": step - replay, "dispatch": time_steps(narrow, steps)[1]}


def time_steps(model: Any, steps: int) -> tuple[float, float]:
    """Returns the mean seconds of a step of `generate` at batch 1, and of its replay alone."""
    spans, record = [], runner.record

    def timed_record(*arguments: Any, **options: Any) -> Callable[[], None]:
        replay = record(*arguments, **options)

        def timed_replay() -> None:
            start = time.perf_counter()
            replay()
            spans.append((start, time.perf_counter()))

        return timed_replay

    prompt = torch.arange(PROMPT_TOKENS)[None]
    with mock.patch.object(runner, "record", timed_record):
        for _ in range(2):
            model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=steps + 2)
    if len(spans) < 2 * (steps + 1):
        raise RuntimeError("the decode steps were not replays of a new recording")
    *measured, last = spans[-steps - 1 :]
    replay = statistics.mean(end - start for start, end in measured)
    return (last[0] - measured[0][0]) / steps, replay


def measure_attention_memory(tokens: int) -> int:
    """Peak bytes of causal attention with SmolLM2-135M's heads, output and scratch included.

    Torch owns all of the kernels' memory, so its profiler sees it all.
    """
    q, k, v = (torch.randn(tokens, heads, 64) for heads in (9, 3, 3))
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints each start and stop
    with torch.profiler.profile(profile_memory=True) as profile:
        fastinf.ops.attention(q, k, v, causal=True)
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(torch.tensor([change for _, change in changes]).cumsum(0).max())
