"""What an engine does as it starts on a GPU, and what a step then asks of the host."""

import gc
import random
from types import SimpleNamespace

import numpy as np
import pytest
import simulated
import torch
import torch.distributed as dist
from models import zoo
from models.passes import note_unrecorded
from torch.testing._internal.distributed.fake_pg import FakeStore

from engine.rigs import alone, engine_on, prompt
from fastinf import Engine
from fastinf.engine import memory, readout
from fastinf.engine.capture import usual_passes
from fastinf.engine.pass_input import PassInput
from fastinf.hf.language import language_model
from fastinf.kernels.recording import Replay
from fastinf.model.shape import bucket, group_sequences, shape_of

pytestmark = pytest.mark.filterwarnings("error:fastinf")

GPU = torch.device("cuda", 0)
GIB = 1 << 30


def bucket_of(sizes):
    counts = np.ones(len(sizes), np.int64)
    inputs = PassInput(np.zeros(sum(sizes)), np.array(sizes), counts, counts, pages=counts)
    batch = inputs.batch(1)
    return bucket(shape_of(batch, None, group_sequences(batch, np.inf)))


@pytest.mark.parametrize(("max_tokens", "max_sequences"), [(8192, 256), (768, 100), (40, 256)])
def test_the_usual_passes_are_few_and_cover_a_server_s(max_tokens, max_sequences):
    passes = list(usual_passes(max_tokens, max_sequences))
    assert all(sum(sizes) <= max_tokens and len(sizes) <= max_sequences for sizes in passes)
    usual, rng = set(map(bucket_of, passes)), random.Random(0)
    assert len(usual) == len(passes) < 80
    for _ in range(1000):
        decodes = rng.randint(1, min(max_sequences, max_tokens))
        rows = rng.choice([[], [rng.randint(2, 64)], [rng.randint(65, 900), 2], [65, 200, 30]])
        sizes = [1] * decodes + rows
        if sum(sizes) <= min(max_tokens, 1024) and len(sizes) <= max_sequences:
            assert bucket_of(sizes) in usual, (decodes, rows)


def serve(engine, stock):
    """Runs passes of decoding requests, alone and beside long and short prompts."""
    prompts, updates = [prompt(n, n) for n in (4, 9, 70, 6, 12, 7)], []
    for ids in prompts:
        engine.add_request(ids, max_new_tokens=8)
        updates += engine.step()
    while more := engine.step():
        updates += more
    answers = {update.index: update.completion.tokens for update in updates if update.completion}
    assert answers == {index: alone(stock, ids, 8) for index, ids in enumerate(prompts)}


@pytest.fixture
def replays(monkeypatch):
    """For each replay that calls a library, whether it is one graph."""
    seen, call = [], Replay.__call__

    def noting(replay):
        seen.extend([replay._graph is not None] * replay.calls_libraries)
        call(replay)

    monkeypatch.setattr(Replay, "__call__", noting)
    return seen


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("family", ["mistral", "qwen3.5"])
def test_passes_that_call_cublas_are_one_graph(family, device, replays, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    stock, fused = zoo.pair(family, device)  # in float32, cuBLAS takes over four tokens
    runner = language_model(fused).runner
    monkeypatch.setattr(runner, "_sdpa_rows", np.inf)
    engine = engine_on(fused, max_batch_tokens=128, max_sequences=8)
    unrecorded = note_unrecorded(monkeypatch, runner)
    replays.clear()
    serve(engine, stock)
    assert unrecorded == [4]  # the first prompt, which ran alone
    assert len(replays) > 5 and all(replays)


@pytest.mark.simulated
@pytest.mark.parametrize("fault", ["error", "wrong", "off"])
def test_without_captures_passes_are_replayed_in_parts(fault, replays, monkeypatch):
    def fail(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    stock, fused = zoo.pair("llama", GPU)
    options = {"max_batch_tokens": 128, "max_sequences": 8}
    if fault == "off":
        monkeypatch.setenv("FASTINF_CAPTURE", "0")
        engine = engine_on(fused, **options)
    else:
        reason = "not permitted" if fault == "error" else "other logits"
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match=reason):
            if fault == "error":
                patch.setattr(Replay, "capture", fail)
            else:
                patch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
            engine = engine_on(fused, **options)
    replays.clear()
    serve(engine, stock)
    assert replays and not any(replays)


@pytest.mark.simulated
def test_the_cache_takes_what_the_largest_pass_leaves(monkeypatch):
    monkeypatch.setitem(memory.MAX_IDLE_BYTES, "cuda", 1 << 20)
    stock, fused = zoo.pair("llama", GPU, vocab_size=16000, max_position_embeddings=1 << 16)
    # SDPA's temporaries count by staying in torch's caching allocator, which is not simulated.
    monkeypatch.setattr(language_model(fused).runner, "_sdpa_rows", np.inf)
    gc.collect()  # or what earlier tests left would be freed in the middle
    with simulated.configured(memory=torch.cuda.memory_allocated() + (64 << 20)):
        engine = Engine(fused, max_batch_tokens=256, max_sequences=4)
        cache, passes = engine._model._cache.nbytes, engine._model.recordings.nbytes
        assert passes > 256 * 16000 * 4  # the logits of a prompt that is scored
        assert cache == pytest.approx(0.9 * ((64 << 20) - passes), rel=0.02)
        free = torch.cuda.mem_get_info()[0]
        [answer] = engine.generate([prompt(200)], max_new_tokens=2, prompt_logprobs=1)
        assert free - torch.cuda.mem_get_info()[0] < 1 << 20
        engine.close()
        assert torch.cuda.mem_get_info()[0] > 63 << 20
    assert answer.tokens == alone(stock, prompt(200), 2)


@pytest.mark.parametrize(
    ("major", "total", "free", "tokens", "budget"),
    [
        (9, 80 * GIB, 60 * GIB, 8192, 54 * GIB),  # an H100
        (8, 80 * GIB, 60 * GIB, 2048, 54 * GIB),  # an A100
        (12, 32 * GIB, 10 * GIB, 2048, 9 * GIB),
        (7, 15 * GIB, 3 * GIB // 2, 1024, GIB),  # a 16-bit 7B on a T4
        (7, 15 * GIB, GIB // 4, 256, GIB // 8),
    ],
)
def test_defaults_follow_the_gpu(major, total, free, tokens, budget, monkeypatch):
    gpu = SimpleNamespace(major=major, total_memory=total, is_integrated=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, total))
    assert memory.default_batch_tokens(GPU, 640 << 10) == tokens
    assert memory.cache_budget(GPU, free, None) == budget


def test_a_gpu_that_shares_the_host_s_memory_counts_the_page_cache_as_free(monkeypatch, tmp_path):
    (tmp_path / "meminfo").write_text("MemFree: 1024 kB\nMemAvailable: 8388608 kB\nHugePages: 0\n")
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    gpu = SimpleNamespace(is_integrated=True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert memory.cache_budget(GPU, memory.free_bytes(GPU), None) == 4 * GIB


@pytest.fixture
def four_ranks():
    """This process as the first of four ranks, whose collectives do nothing."""
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.simulated
@pytest.mark.parametrize("mode", ["alone", "lockstep", "leading"])
def test_a_step_waits_only_for_the_pass_before_its_own(mode, monkeypatch, request):
    group = None if mode == "alone" else request.getfixturevalue("four_ranks")
    if group:
        monkeypatch.setattr("fastinf.parallel.group.TPGroup.all_gather", lambda _, own: [own] * 4)
    model = zoo.build("llama").to(GPU, torch.float16)
    engine = Engine(model, tp_group=group, cache_bytes=1 << 20, max_sequences=4)
    if mode == "leading":
        engine.lead()
    options = {"temperature": 1.0, "repetition_penalty": 1.1, "ignore_eos": True}
    for seed in range(3):
        engine.add_request(prompt(5, seed), max_new_tokens=20, **options)
    engine.step()
    events, call, wait = [], Replay.__call__, readout.Readout.wait
    monkeypatch.setattr(Replay, "__call__", lambda own: events.append("launch") or call(own))
    monkeypatch.setattr(readout.Readout, "wait", lambda own: events.append("wait") or wait(own))
    with simulated.counting() as counts:
        for _ in range(5):
            engine.step()
    engine.close()
    assert events[:10] == ["launch", "wait"] * 5
    assert (counts["syncs"], counts["pageable uploads"]) == (5, 0)
