"""What makes the kernels fast, counted: bytes read, bank conflicts and dependent launches.

Dispatch is free to change, so these tests sweep sizes and look at whichever kernel ran.
"""

import re
from pathlib import Path

import pytest
import torch
from simulated import tracing

from fastinf import ops
from fastinf.kernels.backends import backend_for
from fastinf.kernels.launch import Kernels, prefers_blas
from fastinf.kernels.recording import record
from fastinf.kernels.sampling import Draw, build_draw_table
from fastinf.kernels.weight import ENCODINGS, QuantizedMatrix
from fastinf.probes.cases import DeltaRule, Experts, Scale
from fastinf.probes.tables import LORA_PROBES
from fastinf.probes.trial import Trial

pytestmark = pytest.mark.simulated

GPU = torch.device("cuda", 0)
KERNELS = Path(__file__).parents[2] / "csrc/cuda"
TOKENS = [1, 2, 8, 16, 33, 64, 300, 1100]


def weight_of(rows, depth, encoding=None, dtype=torch.float16):
    """Its values do not matter."""
    if encoding:
        return QuantizedMatrix.empty(rows, depth, encoding, GPU)
    return torch.ones(rows, depth, dtype=dtype)


def linear(tokens, features=32, depth=64, encoding=None, weight=None, **options):
    """Recorded, so that it never goes to BLAS."""
    x = torch.ones(tokens, depth, dtype=torch.float16)
    if weight is None:
        weight = weight_of(features * (2 if options.get("gated") else 1), depth, encoding)
    out = x.new_empty(tokens, features)
    record(GPU, lambda kernels: kernels.linear(out, x, weight, **options))()


def experts(logits, into, down):
    x = torch.ones(len(logits), into.shape[1], dtype=torch.float16)
    routing = {"top_k": 2, "renormalize": True, "activation": "silu"}
    Kernels(GPU).experts(torch.empty_like(x), x, logits.half(), into, down, **routing)


def attention(lengths, head_dim=64, group=2, dtype=torch.float16, cache=None, **options):
    kv_heads = cache.keys.size(1) if cache else 1
    q = torch.ones(sum(lengths), kv_heads * group, head_dim, dtype=dtype)
    k = torch.ones(sum(lengths), kv_heads, head_dim, dtype=dtype)
    ops.attention(q, k, k, lengths, causal=True, cache=cache, **options)


def dense_cache(cached, kv_heads, head_dim, room=1):
    keys = torch.ones(len(cached), kv_heads, max(cached) + room, head_dim, dtype=torch.float16)
    return ops.KvCache(keys, keys.clone(), cached)


def conflicts_of_chunks(launch):
    """Tiles move in 16-byte chunks. Narrower accesses are for a few sums and scales."""
    return {key: n for key, n in launch.bank_conflicts.items() if n and key.endswith(".16")}


def assert_no_conflicts(launches, tiled_kernel):
    for launch in launches:
        assert not conflicts_of_chunks(launch), launch.name
    tiled = [launch.shared_accesses for launch in launches if launch.name == tiled_kernel]
    assert tiled
    assert all("ldmatrix.16" in seen and seen.keys() & {"cp.16", "st.16"} for seen in tiled)


@pytest.mark.parametrize("arch", [75, 80, 90])
def test_small_cases_reach_every_kernel(gpu, arch):
    sources = "".join(path.read_text() for path in KERNELS.rglob("*.cu*"))
    names = set(re.findall(r'\blaunch\(\s*"(\w+)"', sources))
    assert len(names) >= sources.count("__global__"), "a kernel has no literal name of its own"

    def ids(*shape, dtype=torch.int64):
        return torch.zeros(shape, dtype=dtype)

    backend, x = gpu(arch=arch), torch.ones(1, 8)
    with tracing() as launches:
        ops.rms_norm(x)
        for tokens in TOKENS:
            linear(tokens)
        linear(5, depth=7)
        linear(1, encoding="int4")
        Kernels(GPU).dequantize(torch.empty(2, 8), weight_of(2, 8, "int8"))
        experts(torch.ones(3, 2), weight_of(32, 8), weight_of(16, 8))
        ops.linear(torch.ones(TOKENS[-1], 7), torch.ones(2, 7), activation="relu")
        attention([1], cache=dense_cache([5], 1, 64))
        attention([70], rotary=ops.Rotary(torch.ones(32)))
        attention([3], head_dim=7, dtype=torch.float32)
        Kernels(GPU).embed(torch.empty(1, 8), x, ids(1))
        Kernels(GPU).gather(torch.empty(1, 8), x, ids(8, dtype=torch.int32))
        for probe in (
            DeltaRule(head_dim=4, rows=1),
            Scale(8),
            Experts(1, clamped=True),
            *LORA_PROBES[:1],
        ):
            with torch.device("cpu"):
                Trial(probe, backend, GPU, torch.float32).launch()
        Kernels(GPU).advance(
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
        Kernels(GPU).sample(ids(1), x)
        Kernels(GPU).sample(ids(1), x, build_draw_table([Draw(0)], x))
        Kernels(GPU).logprobs(torch.empty(1, 1), ids(1, 0), x, ids(1))
    assert {launch.name for launch in launches} == names


@pytest.mark.parametrize("arch", [100, 120])
def test_a_skinny_block_that_has_an_sm_to_itself(gpu, arch):
    x, weight = (torch.randint(-2, 3, (rows, 512)).half() for rows in (40, 300))
    gpu(arch=arch, sm_count=1)
    with tracing() as launches:
        found = ops.linear(x, weight)
    assert [launch.name for launch in launches] == ["skinny_gemm"]
    assert torch.equal(found.float(), x.float() @ weight.float().T)


@pytest.mark.parametrize("arch", [75, 80])
@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
def test_gemms_have_no_bank_conflicts(gpu, arch, encoding):
    launches = []
    for sm_count in (1, 1000):  # for the largest tiles and for the smallest
        gpu(arch=arch, sm_count=sm_count)
        with tracing() as more:
            for tokens in [130] if encoding else TOKENS:
                linear(tokens, depth=200, encoding=encoding)
        launches += more
    assert_no_conflicts(launches, "tiled_gemm")


@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
def test_skinny_gemms_have_no_bank_conflicts(gpu, encoding):
    gpu(arch=90, sm_count=1)
    with tracing() as launches:
        for tokens, features in [(8, 32), (16, 64), (32, 32), (64, 128)]:
            linear(tokens, features, depth=288, encoding=encoding)
    assert {launch.name for launch in launches} == {"skinny_gemm"}
    for launch in launches:
        assert launch.shared_accesses["cp.16"]
        assert not conflicts_of_chunks(launch)


# The MLP of Llama-3.1-8B on 128 SMs, with the rows and the SMs scaled down alike.
@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
@pytest.mark.parametrize(("features", "depth", "gated"), [(448, 4096, True), (256, 14336, False)])
def test_64_tokens_are_reread_less_than_the_weights(gpu, encoding, features, depth, gated):
    weight = weight_of(features * (1 + gated), depth, encoding)
    x, out = (torch.ones(64, width, dtype=torch.float16) for width in (depth, features))
    gpu(arch=90, sm_count=4 if gated else 8)
    with tracing(watch=[x, weight.codes if encoding else weight]) as launches:
        record(GPU, lambda kernels: kernels.linear(out, x, weight, gated=gated))()
    ((inputs, weights),) = (launch.watched_bytes for launch in launches)
    assert weights == (weight.codes if encoding else weight).nbytes
    assert x.nbytes <= inputs < weight.nbytes


@pytest.mark.parametrize(
    ("encoding", "most"),
    [(None, 16), *((encoding, 8 * (encoding != "mxfp4")) for encoding in ENCODINGS)],
)
def test_many_tokens_get_a_norm_of_their_own(gpu, encoding, most):
    gpu(arch=90)
    with tracing() as launches:
        for tokens in (most, most + 1) if most else (2,):
            linear(tokens, encoding=encoding, norm=ops.Norm("rms"))
    fused = ["skinny_gemm"] if most else []
    assert [launch.name for launch in launches] == [*fused, "norm", "skinny_gemm"]


@pytest.mark.parametrize(
    ("encoding", "tokens", "blocks"),
    [(None, 16, 4), ("int8", 16, 8), ("int4", 8, 8), ("int8", 32, 4)],
)
def test_a_few_tokens_on_codes_get_two_blocks_an_sm(gpu, encoding, tokens, blocks):
    gpu(arch=90, sm_count=4)
    with tracing() as launches:
        linear(tokens, features=32, depth=8192, encoding=encoding)
    assert torch.tensor(launches[0].grid).prod() == blocks


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("sm_count", [1, 132])
@pytest.mark.parametrize(
    ("tokens", "features", "depth"), [(1, 203, 1056), (1, 12, 17408), (8, 32, 1056), (32, 32, 160)]
)
def test_decoding_reads_each_code_once(gpu, encoding, sm_count, tokens, features, depth):
    weight = weight_of(2 * features, depth, encoding)
    gpu(sm_count=sm_count)
    with tracing(watch=[weight.codes]) as launches:
        linear(tokens, features, depth, weight=weight, gated=True, norm=ops.Norm("rms"))
    assert launches[-1].watched_bytes == [weight.codes.nbytes]
    assert len(launches) == (1 if tokens <= (1 if encoding == "mxfp4" else 8) else 2)


@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
@pytest.mark.parametrize(
    ("tokens", "kernel"),
    [(1, "gemv"), (6, "skinny_gemm"), (60, "skinny_gemm"), (140, "tiled_gemm")],
)
def test_experts_read_the_chosen_weights_once_and_no_others(gpu, encoding, tokens, kernel):
    count, width, idle = 8, 64, [0, 5]
    busy = torch.tensor([expert for expert in range(count) if expert not in idle])
    logits = torch.zeros(tokens, count)
    logits.scatter_(1, busy[torch.arange(2 * tokens).view(-1, 2) % len(busy)], 1)
    weights = [weight_of(count * rows, width, encoding) for rows in (2 * width, width)]
    parts = [part for w in weights for part in (w.codes if encoding else w).chunk(count)]
    gpu()
    with tracing(watch=parts) as launches:
        experts(logits, *weights)
    names = [launch.name.removeprefix("quantized_") for launch in launches]
    assert names == ["route", kernel, kernel, "combine"]
    read = torch.tensor([launch.watched_bytes for launch in launches]).sum(0)
    chosen = logits.any(0).repeat(2)
    assert read.tolist() == [p.nbytes * bool(c) for p, c in zip(parts, chosen, strict=True)]


@pytest.mark.parametrize("arch", [75, 80])
@pytest.mark.parametrize("head_dim", [64, 80, 128, 256])
def test_attention_has_no_bank_conflicts(gpu, arch, head_dim):
    gpu(arch=arch)
    with tracing() as launches:
        attention([150], head_dim, group=1)
        attention([1], head_dim, group=8, cache=dense_cache([100], 1, head_dim))
    assert_no_conflicts(launches, "flash_attention")


@pytest.mark.parametrize("sm_count", [1, 132])
@pytest.mark.parametrize(("group", "head_dim"), [(1, 64), (4, 64), (7, 128), (8, 256)])
def test_decode_attention_reads_each_kv_head_once(gpu, sm_count, group, head_dim):
    cached = [1500, 37]
    cache = dense_cache(cached, 2, head_dim)
    gpu(sm_count=sm_count)
    with tracing(watch=[cache.keys, cache.values]) as launches:
        attention([1, 1], head_dim, group, cache=cache)
    (launch,) = launches
    assert launch.watched_bytes == [sum(cached) * cache.keys[0, :, 0].nbytes] * 2


def test_decode_attention_reads_only_its_window(gpu):
    cache = dense_cache([1500], 1, 64)
    gpu()
    with tracing(watch=[cache.keys]) as launches:
        attention([1], cache=cache, window=400)
    assert 399 <= launches[0].watched_bytes[0] / cache.keys[0, 0, 0].nbytes <= 1.1 * 400


def test_decode_attention_fills_the_sms_with_one_long_sequence(gpu):
    gpu(sm_count=8)
    with tracing() as launches:
        attention([1], cache=dense_cache([8192], 1, 64))
    assert torch.tensor(launches[0].grid).prod() >= 8


@pytest.mark.parametrize(("longest", "splits"), [(1000, 1), (8192, 4)])
def test_a_full_batch_is_split_only_where_its_page_table_is_wide(gpu, longest, splits):
    columns = -(-longest // 32)
    keys = torch.ones(columns + 3, 1, 32, 64, dtype=torch.float16)
    pages = [list(range(columns)), *([columns + i] for i in range(3))]
    cache = ops.KvCache(keys, keys.clone(), [longest - 1, 5, 5, 5], pages)
    gpu(sm_count=2)
    with tracing(watch=[keys]) as launches:
        attention([1] * 4, cache=cache)
    assert launches[0].grid == [4, splits, 1]
    assert launches[0].watched_bytes == [(longest - 1 + 15) * keys[0, 0, 0].nbytes]


def test_a_few_rows_on_a_long_cache_fill_the_sms_and_read_it_once(gpu):
    cache = dense_cache([4092], 1, 64, room=4)
    gpu(sm_count=4)
    with tracing(watch=[cache.keys]) as launches:
        attention([4], group=1, cache=cache)
    assert (launches[-1].name, launches[-1].grid) == ("flash_attention", [1, 1, 8])
    assert launches[-1].watched_bytes == [cache.keys.nbytes]


@pytest.mark.parametrize(("arch", "keys"), [(75, 32), (80, 64), (89, 32), (90, 64), (120, 32)])
def test_flash_tiles_are_as_wide_as_leaves_room_for_two_blocks(gpu, arch, keys):
    gpu(arch=arch)
    with tracing() as launches:
        attention([70], head_dim=128, group=1)
    assert launches[-1].shared_bytes == (128 + 2 * keys) * 128 * 2


@pytest.mark.parametrize(
    ("setting", "expected"), [(None, [False, True, True]), ("0", [False, False, False])]
)
def test_only_the_later_ops_of_a_recording_are_dependent(gpu, monkeypatch, setting, expected):
    monkeypatch.delenv("FASTINF_DEPENDENT_LAUNCH", raising=False)
    if setting:
        monkeypatch.setenv("FASTINF_DEPENDENT_LAUNCH", setting)
    gpu(arch=90)
    x = torch.ones(1, 8)

    def launch(kernels):
        for _ in range(3):
            kernels.norm(x, x, ops.Norm("rms"))

    replay = record(GPU, launch)
    with tracing() as launches:
        replay()
        replay()
        launch(Kernels(GPU))
    assert [launch.dependent for launch in launches] == 2 * expected + 3 * [False]


def test_a_narrow_skinny_gemm_splits_its_depth_to_fill_the_sms(gpu):
    gpu(sm_count=8)
    with tracing() as launches:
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
def test_sdpa_takes_only_long_plain_sequences(gpu, rows, options, expected):
    gpu(arch=90)
    with tracing() as launches:
        attention([rows], head_dim=8, group=1, **options)
    assert [launch.name for launch in launches] == [expected]


def most_tokens_before_blas(dtype, encoding, shape):
    counts = (1 << power for power in range(14))
    return max(n for n in counts if not prefers_blas(backend_for(GPU), dtype, encoding, n, *shape))


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((3072, 768), torch.bfloat16, 512),  # BERT-base: bound by launches
        ((28672, 4096), torch.bfloat16, 64),  # Llama 8B: beyond this, bound by arithmetic
        ((3072, 768), torch.float32, 4),
        ((3072, 770), torch.float16, 4),
    ],
)
def test_our_kernels_keep_a_product_until_blas_is_faster(gpu, shape, dtype, expected):
    gpu(arch=90, sm_count=132)
    assert most_tokens_before_blas(dtype, None, shape) == expected


@pytest.mark.parametrize(("dtype", "expected"), [(torch.bfloat16, 512), (torch.float32, 16)])
def test_codes_stay_with_our_kernels_for_longer(gpu, dtype, expected):
    gpu(arch=90, sm_count=132)
    assert most_tokens_before_blas(dtype, "int4", (28672, 4096)) == expected
