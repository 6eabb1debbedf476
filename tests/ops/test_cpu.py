"""What is particular to the CPU back end: its blocking, its threads and its own conversions."""

import os
import subprocess
import sys

import pytest
import torch

from fastinf import _C, ops
from fastinf.kernels import launch
from fastinf.kernels.operands import AttentionOptions, KvTable
from fastinf.kernels.recording import record
from ops.accuracy import assert_same_bits
from ops.attention_case import check_attention
from ops.cases import check_experts, check_linear, experts_operands
from ops.rig import ACTIVATIONS, Rig

on_each_isa = pytest.mark.parametrize(
    "backend", [f"cpu-{isa}" for isa in [*_C.cpu_instruction_sets(), "portable16"]], indirect=True
)

FUSED = {"norm": "layer", "bias": True, "activation": "gelu", "gated": True, "residual": True}

COUNT_THREADS = """
import os, threading, torch
from fastinf.kernels.recording import record

def count(cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    before = len(os.listdir("/proc/self/task"))
    replay()
    print(len(os.listdir("/proc/self/task")) - before + 1)

out, x, weight = torch.empty(1, 512), torch.zeros(1, 512), torch.zeros(512, 512)
replay = record(x.device, lambda kernels: [kernels.linear(out, x, weight) for _ in range(2)])
torch.set_num_threads(3)
for cores in (1, 2):
    thread = threading.Thread(target=count, args=[cores])
    thread.start()
    thread.join()
"""


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@on_each_isa
@pytest.mark.parametrize(
    "shape",
    [(520, 13, 20), (270, 101, 40), (19, 200, 790), (70, 31, 385), (11, 131, 100), (3, 200, 70)],
    ids=["chunks", "mc-nc", "kc-in-place", "kc-packed", "passes", "streams"],
)
def test_each_level_of_linear_blocking(backend, dtype, shape):
    check_linear(Rig(backend, dtype), *shape)
    check_linear(Rig(backend, dtype), *shape, **FUSED)


@on_each_isa
@pytest.mark.parametrize("encoding", ["int8", "int4"])
@pytest.mark.parametrize(
    "shape",
    [(520, 13, 20), (19, 101, 1090), (7, 131, 100), (3, 9, 8300)],
    ids=["chunks", "kc", "passes", "gemv-kc"],
)
def test_each_level_of_quantised_blocking(backend, encoding, shape):
    check_linear(Rig(backend, torch.float32), *shape, encoding=encoding)
    check_linear(Rig(backend, torch.bfloat16), *shape, encoding=encoding, **FUSED)


@on_each_isa
@pytest.mark.parametrize("encoding", ["int8", "int4"])
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("value", [-1 + 2**-24, 1 - 2**-24, 1e-30, 1e30])
def test_integer_sums_hold_the_largest_terms_at_any_scale(backend, encoding, tokens, value):
    rig = Rig(backend, torch.float32)
    x, out = rig.place("x", torch.full((tokens, 8256), value)), rig.output("out", tokens, 2)
    weight = rig.weight("weight", 2, 8256, encoding)
    weight.codes[0], weight.codes[1] = (127, -127) if encoding == "int8" else (255, 0)
    rig.run(lambda kernels: kernels.linear(out, x, weight), out)
    exact = x.double() @ weight.values(torch.float64).T
    torch.testing.assert_close(out.double(), exact, rtol=2**-14, atol=0)


@on_each_isa
@pytest.mark.parametrize("encoding", ["int8", "int4"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_an_outlier_does_not_round_the_rest_of_its_token_away(backend, encoding, tokens):
    rig = Rig(backend, torch.float32)
    x, out = rig.input("x", tokens, 256), rig.output("out", tokens, 16)
    weight = rig.weight("weight", 16, 256, encoding)
    x[:, 5], weight.codes[:, :32] = 500, 0
    if encoding == "int4":
        weight.scales[:, :2] = 0
    rig.run(lambda kernels: kernels.linear(out, x, weight), out)
    exact = x.double() @ weight.values(torch.float64).T
    assert (out - exact).norm() < 0.01 * exact.norm()


@on_each_isa
@pytest.mark.parametrize(
    "shape",
    [(1100, 8, 8, 2, 1), (700, 8, 8, 7, 1), (60, 8, 8, 150, 4)],
    ids=["rounds", "chunks", "jobs"],
)
def test_each_level_of_experts_blocking(backend, shape):
    for encoding in (None, "int4"):
        rig = Rig(backend, torch.float32)
        operands = experts_operands(rig, *shape, encoding, residual=True)
        operands["logits"][:, 1] += 3
        check_experts(rig, operands, in_place=True)


@on_each_isa
def test_the_memory_of_attention_is_linear_in_its_length(backend, monkeypatch):
    def scratch_bytes(tokens):
        sizes, allocate = [], launch._allocate
        monkeypatch.setattr(
            launch, "_allocate", lambda *args: sizes.append(args[2]) or allocate(*args)
        )
        q, k = torch.empty(tokens, 3, 3, 64), torch.empty(tokens, 3, 64)
        table = KvTable(torch.tensor([[0, tokens, 0, 0]], dtype=torch.int32), tokens)
        options = AttentionOptions(causal=True), torch.empty(tokens, 2, 32)
        record(q.device, lambda ops: ops.attention(q.flatten(1), q, k, k, table, *options))
        return sum(sizes), k.nbytes

    # Only the rotated keys: never a score.
    for found, keys in map(scratch_bytes, (512, 5120)):
        assert 0 < found <= keys


@on_each_isa
@pytest.mark.parametrize("window", [None, 290])
@pytest.mark.parametrize("causal", [True, False])
def test_split_keys_meet_decode_and_prefill_blocks(backend, causal, window):
    options = {"group": 3, "head_dim": 20, "causal": causal, "window": window, "alibi": True}
    check_attention(Rig(backend, torch.float32), [1, 40, 2], [700, 400, 3], **options)


@on_each_isa
def test_no_bit_depends_on_the_number_of_threads(backend, set_threads):
    rigs = []
    for threads in (1, 3):
        set_threads(threads)
        torch.manual_seed(0)
        rigs.append([Rig(backend, torch.float32) for _ in range(9)])
        check_linear(rigs[-1][0], 2, 300, 70, **FUSED)
        check_linear(rigs[-1][1], 90, 110, 400, **FUSED)
        check_attention(rigs[-1][2], [1, 1], [900, 300], kv_heads=2, rotary=1)
        check_attention(rigs[-1][3], [130, 20], [0, 9], kv_heads=2, rotary=1)
        check_linear(rigs[-1][4], 3, 90, 400, encoding="int8", **FUSED)
        check_linear(rigs[-1][5], 40, 50, 400, encoding="int4", **FUSED)
        check_experts(rigs[-1][6], experts_operands(rigs[-1][6], 30, 64, 48, 5, 2, "int8"))
        # Too few keys to split, so that threads share out the queries.
        check_attention(rigs[-1][7], [1], [200], group=5, head_dim=64, rotary=1)
        check_attention(rigs[-1][8], [2], [100], group=2, head_dim=64, window=90)
    for alone, shared in zip(*rigs, strict=True):
        assert_same_bits(shared._buffers["out"], alone._buffers["out"])


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_new_python_thread_uses_torchs_threads_but_no_more_than_its_cores():
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_DYNAMIC": "FALSE"}
    command = [sys.executable, "-c", COUNT_THREADS]
    assert subprocess.check_output(command, env=environment, text=True) == "1\n2\n"


@on_each_isa
def test_every_16_bit_value_is_widened_and_rounded_as_torch_does(backend, half):
    values = torch.arange(-(2**15), 2**15).short().view(half).view(256, 256)
    rig = Rig(backend, half)
    out = rig.output("out", 256, 256)
    for scale in (1.0, 0.5, 1.5, 1.0009765625, 1e-3, 777.0):
        rig.run(lambda kernels, scale=scale: kernels.embed(out, values, None, scale=scale), out)
        expected = (values.float() * scale).to(half)
        assert torch.equal(out.isnan(), expected.isnan())
        assert_same_bits(out[~out.isnan()], expected[~out.isnan()])


@on_each_isa
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_nan_and_infinity(backend, activation):
    rig = Rig(backend, torch.float32)
    x, out = rig.place("x", torch.tensor([[torch.nan, torch.inf]])), rig.output("out", 1, 2)
    rig.run(lambda kernels: kernels._queue.epilogue(out, x, None, activation, False, None), out)
    assert out[0, 0].isnan()
    assert out[0, 1] == torch.inf


@on_each_isa
@pytest.mark.parametrize("rows", [1, 20])
def test_a_nan_key_spoils_the_queries_that_see_it(backend, rows):
    q, k, v = torch.randn(3, rows, 1, 8)
    k[rows // 2, 0, 3] = torch.nan
    spoiled = ops.attention(q, k, v, causal=True).isnan().flatten(1)
    assert spoiled[rows // 2 :].all()
    assert not spoiled[: rows // 2].any()


def test_an_unknown_instruction_set_is_named_with_the_choices():
    with pytest.raises(ValueError, match=r'"mmx" is not available.*baseline'):
        _C.cpu_backend("mmx")
