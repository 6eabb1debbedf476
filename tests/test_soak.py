"""Thousands of mixed calls on shared models from several threads, some made to fail."""

import copy
import gc
import random
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import simulated
import torch
from models import zoo
from torch.utils._python_dispatch import TorchDispatchMode

import fastinf
from fastinf.hf.forward import CACHE
from fastinf.kernels.launch import Kernels
from fastinf.model.runner import Runner

THREADS = 4
CALLS = 600 if simulated.ACTIVE else 5000  # a call on the simulated GPU is far slower
SIZES = [(1, 1), (1, 5), (3, 4), (2, 40)]  # the last is too long for a CPU's recording

_local = threading.local()


class Injected(Exception):
    pass


class Failing(TorchDispatchMode):
    """Raises at this thread's n-th torch op or kernel; at an allocation, as a full device would."""

    def __init__(self, countdown):
        super().__init__()
        self.countdown = countdown

    def tick(self, error):
        self.countdown -= 1
        if self.countdown == 0:
            raise error("injected")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        allocates = any(word in op.__name__ for word in ("empty", "zeros", "clone", "cat"))
        self.tick(torch.OutOfMemoryError if allocates else Injected)
        return op(*args, **kwargs or {})


@pytest.fixture
def failing_kernels(monkeypatch):
    def failing_at_times(launch):
        def wrapped(*args, **kwargs):
            if failing := getattr(_local, "failing", None):
                failing.tick(Injected)
            return launch(*args, **kwargs)

        return wrapped

    for name in ("linear", "attention", "experts", "advance", "sample"):
        monkeypatch.setattr(Kernels, name, failing_at_times(getattr(Kernels, name)))


def make_calls(device):
    """By name: a function that makes a call's state, the call, and its right answer."""
    calls = {}

    def add(name, call, fused, stock, state=lambda model: None):
        calls[name] = (
            lambda: state(fused),
            lambda own: call(fused, own),
            call(stock, state(stock)),
        )

    llama, experts, bert = (zoo.pair(name, device)[::-1] for name in ("llama", "qwen2-moe", "bert"))
    lenient = zoo.pair("gpt2", device, strict=False)[::-1]
    # Its twin is quantised too: a copy that no other thread touches, and that never fails.
    quantised = fastinf.replace(zoo.build("gpt2").to(device), quantize="int4")
    models = {"llama": llama, "experts": experts, "bert": bert}
    models["quantised"] = (quantised, copy.deepcopy(quantised))
    for seed, size in enumerate(SIZES):
        ids = zoo.tokens(*size, device, seed)
        for name, pair in models.items():
            add(f"{name} {size}", lambda model, _, ids=ids: model(ids)[0], *pair)

    ids, batch = zoo.tokens(2, 6, device), zoo.padded([5, 2], "left", device)
    holes = torch.tensor([[1, 0, 1, 1, 1, 1]] * 2, device=device)
    add("generate", lambda model, _: model.generate(**batch, max_new_tokens=3), *llama)
    add("fallback", lambda model, _: model(ids, attention_mask=holes).logits[:, 2:], *lenient)
    add(
        "continue",
        lambda model, cache: model.model(ids[:, 4:], **{CACHE: cache})[0],
        *llama,
        state=lambda model: model(ids[:, :4])[CACHE],
    )

    engine = fastinf.Engine(llama[0], block_size=16, cache_bytes=8 * 16 * 512)  # eight pages
    prompts = [zoo.tokens(1, 40)[0, :length].tolist() for length in (3, 18, 40)]
    alone = [llama[1].generate(torch.tensor([p], device=device), max_new_tokens=2) for p in prompts]
    calls["engine"] = (
        lambda: None,
        lambda _: torch.tensor([a.tokens for a in engine.generate(prompts, max_new_tokens=2)]),
        torch.cat([tokens[:, -2:] for tokens in alone]).cpu(),
    )
    return calls, engine


@torch.no_grad()
def work(calls, seed, count):
    chooser, failures = random.Random(seed), Counter()
    for name in chooser.choices(list(calls), k=count):
        make_state, call, expected = calls[name]
        state, fails = make_state(), chooser.random() < 0.15
        _local.failing = Failing(int(chooser.expovariate(1 / 25)) + 1) if fails else None
        try:
            with _local.failing or nullcontext():
                found = call(state)
        except (Injected, torch.OutOfMemoryError) as error:
            failures[type(error)] += 1
            _local.failing = None
            found = call(state)  # on the same cache, which the failure must have left as it was
        _local.failing = None
        assert torch.allclose(found, expected, rtol=2e-4, atol=2e-4), name
    return failures


def memory(device):
    """Resident bytes, or the GPU's allocated ones, and the number of Python's objects.

    Threads go on adding to the caches of recordings for as long as they meet in new ways. Those
    have bounds of their own, so they are emptied first, and all that they held must go too.
    """
    for runner in [each for each in gc.get_objects() if type(each) is Runner]:
        runner.forget()
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
    used = torch.cuda.memory_allocated(device) if device.type == "cuda" else resident
    return used, len(gc.get_objects())


@pytest.mark.usefixtures("failing_kernels")
def test_answers_stay_right_and_memory_flat(device):
    with torch.no_grad(), warnings.catch_warnings(), ThreadPoolExecutor(THREADS) as pool:
        warnings.simplefilter("ignore")
        calls, engine = make_calls(device)
        pages = engine.free_blocks

        def run(first_seed, count):
            seeds = range(first_seed, first_seed + THREADS)
            return sum(pool.map(lambda seed: work(calls, seed, count // THREADS), seeds), Counter())

        failures = run(0, CALLS // 5)
        bytes_before, objects_before = memory(device)
        failures += run(THREADS, CALLS - CALLS // 5)
        bytes_after, objects_after = memory(device)

    assert min(failures[Injected], failures[torch.OutOfMemoryError]) > 0.006 * CALLS
    assert engine.free_blocks == pages
    # Either would be met by a leak of 4 KiB, or of one object, in each call.
    assert bytes_after - bytes_before < 3200 * CALLS
    assert objects_after - objects_before < 0.6 * CALLS
