"""What makes the kernels fast, counted: bytes read, bank conflicts and dependent launches.

Dispatch is free to change, so these tests sweep sizes and look at whichever kernel ran.
"""

import re
from pathlib import Path

import pytest
import torch
from emulator import trace

from fastinf import ops
from fastinf.ops._kernels import Kernels, max_recorded_tokens, record

CPU = torch.device("cpu")
KERNELS = Path(__file__).parents[2] / "csrc/cuda"
TOKENS = [1, 2, 8, 16, 33, 64, 300, 1100]


def linear(tokens, features=32, depth=64, dtype=torch.float16, **options):
    """Recorded, so that it never goes to BLAS."""
    x = torch.ones(tokens, depth, dtype=dtype)
    weight = torch.ones(features * (2 if options.get("gated") else 1), depth, dtype=dtype)
    out = x.new_empty(tokens, features)
    record(CPU, lambda kernels: kernels.linear(out, x, weight, **options))()


def attention(lengths, head_dim=64, group=2, dtype=torch.float16, cache=None, **options):
    kv_heads = cache.keys.size(1) if cache else 1
    q = torch.ones(sum(lengths), kv_heads * group, head_dim, dtype=dtype)
    k = torch.ones(sum(lengths), kv_heads, head_dim, dtype=dtype)
    ops.attention(q, k, k, lengths, causal=True, cache=cache, **options)


def dense_cache(cached, kv_heads, head_dim, room=1):
    keys = torch.ones(len(cached), kv_heads, max(cached) + room, head_dim, dtype=torch.float16)
    return ops.KvCache(keys, keys.clone(), cached)


def assert_no_conflicts(launches, tiled_kernel):
    for launch in launches:
        assert not any(launch.bank_conflicts.values()), (launch.name, launch.bank_conflicts)
    tiled = [launch.shared_accesses for launch in launches if launch.name == tiled_kernel]
    assert tiled
    assert all(seen["ldmatrix"] and seen["cp_async"] + seen["store_shared"] for seen in tiled)


@pytest.mark.parametrize("arch", [75, 80, 90])
def test_small_cases_reach_every_kernel(emulate, arch):
    sources = "".join(path.read_text() for path in KERNELS.rglob("*.cu*"))
    names = set(re.findall(r'\blaunch\(\s*"(\w+)"', sources))
    assert len(names) >= sources.count("__global__"), "a kernel has no literal name of its own"

    def ids(*shape, dtype=torch.int64):
        return torch.zeros(shape, dtype=dtype)

    x = torch.ones(1, 8)
    with trace(emulate(arch=arch)) as launches:
        ops.rms_norm(x)
        for tokens in TOKENS:
            linear(tokens)
        linear(5, depth=7)
        ops.linear(torch.ones(TOKENS[-1], 7), torch.ones(2, 7), activation="relu")
        attention([1], cache=dense_cache([5], 1, 64))
        attention([70], rotary=ops.Rotary(torch.ones(32)))
        attention([3], head_dim=7, dtype=torch.float32)
        Kernels(CPU).embed(torch.empty(1, 8), x, ids(1))
        Kernels(CPU).advance(
            x,
            tokens=ids(1),
            positions=ids(1),
            sequences=ids(1, 4, dtype=torch.int32),
            lengths=ids(1, dtype=torch.int32),
            history=ids(1, 1),
            step=0,
            stop_ids=ids(1),
            pad_id=0,
        )
    assert {launch.name for launch in launches} == names


@pytest.mark.parametrize("arch", [75, 80])
def test_gemms_have_no_bank_conflicts(emulate, arch):
    launches = []
    for sm_count in (1, 1000):  # for the largest tiles and for the smallest
        with trace(emulate(arch=arch, sm_count=sm_count)) as more:
            for tokens in TOKENS:
                linear(tokens, depth=200)
        launches += more
    assert_no_conflicts(launches, "tiled_gemm")


@pytest.mark.parametrize("arch", [75, 80])
@pytest.mark.parametrize("head_dim", [64, 80, 128, 256])
def test_attention_has_no_bank_conflicts(emulate, arch, head_dim):
    with trace(emulate(arch=arch)) as launches:
        attention([150], head_dim, group=1)
        attention([1], head_dim, group=8, cache=dense_cache([100], 1, head_dim))
    assert_no_conflicts(launches, "flash_attention")


@pytest.mark.parametrize("sm_count", [1, 132])
@pytest.mark.parametrize(("group", "head_dim"), [(1, 64), (4, 64), (7, 128), (8, 256)])
def test_decode_attention_reads_each_kv_head_once(emulate, sm_count, group, head_dim):
    cached = [1500, 37]
    cache = dense_cache(cached, 2, head_dim)
    with trace(emulate(sm_count=sm_count), watch=[cache.keys, cache.values]) as launches:
        attention([1, 1], head_dim, group, cache=cache)
    (launch,) = launches
    assert launch.watched_bytes == [sum(cached) * cache.keys[0, :, 0].nbytes] * 2


def test_decode_attention_reads_only_its_window(emulate):
    cache = dense_cache([1500], 1, 64)
    with trace(emulate(), watch=[cache.keys]) as launches:
        attention([1], cache=cache, window=400)
    assert 399 <= launches[0].watched_bytes[0] / cache.keys[0, 0, 0].nbytes <= 1.1 * 400


def test_decode_attention_fills_the_sms_with_one_long_sequence(emulate):
    with trace(emulate(sm_count=8)) as launches:
        attention([1], cache=dense_cache([8192], 1, 64))
    assert torch.tensor(launches[0].grid).prod() >= 8


@pytest.mark.parametrize(
    ("setting", "expected"), [(None, [False, True, True]), ("0", [False, False, False])]
)
def test_only_the_later_ops_of_a_recording_are_dependent(emulate, monkeypatch, setting, expected):
    monkeypatch.delenv("FASTINF_DEPENDENT_LAUNCH", raising=False)
    if setting:
        monkeypatch.setenv("FASTINF_DEPENDENT_LAUNCH", setting)
    gpu, x = emulate(arch=90), torch.ones(1, 8)

    def launch(kernels):
        for _ in range(3):
            kernels.norm(x, x, ops.Norm("rms"))

    replay = record(CPU, launch)
    with trace(gpu) as launches:
        replay()
        replay()
        launch(Kernels(CPU))
    assert [launch.dependent for launch in launches] == 2 * expected + 3 * [False]


def test_a_narrow_skinny_gemm_splits_its_depth_to_fill_the_sms(emulate):
    with trace(emulate(sm_count=8)) as launches:
        linear(4, features=32, depth=8192)
    assert torch.tensor(launches[-1].grid).prod() >= 8


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (8192, {}, "rope_append"),
        (8192, {"window": 8}, "flash_attention"),
        (128, {}, "flash_attention"),
    ],
)
def test_sdpa_takes_only_long_plain_sequences(emulate, rows, options, expected):
    with trace(emulate(arch=90)) as launches:
        attention([rows], head_dim=8, group=1, **options)
    assert [launch.name for launch in launches] == [expected]


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((3072, 768), torch.bfloat16, 256),  # BERT-base: bound by launches
        ((28672, 4096), torch.bfloat16, 64),  # Llama 8B: beyond this, bound by arithmetic
        ((3072, 768), torch.float32, 4),
        ((3072, 770), torch.float16, 4),
    ],
)
def test_a_pass_is_recorded_only_while_no_product_prefers_blas(emulate, shape, dtype, expected):
    emulate(arch=90, sm_count=132)
    assert max_recorded_tokens(torch.zeros((), dtype=dtype).expand(shape), dtype) == expected
