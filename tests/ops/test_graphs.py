"""Graphs change no bit: torch's around the public ops, and ours with dependent launch."""

import pytest
import simulated
import torch

from fastinf import ops
from fastinf.kernels.operands import AttentionOptions, KvTable
from fastinf.kernels.recording import record
from ops.accuracy import assert_same_bits
from ops.attention_case import Cache, sequence_table
from ops.cases import experts_operands
from ops.rig import Rig

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["cuda"], indirect=True),
]

# Only on hardware do kernels overlap, so only there can more and longer ones find a race.
WIDTH, REPLAYS = (128, 2) if simulated.ACTIVE else (2048, 200)


@pytest.mark.parametrize("tokens", [1, 5])
def test_torch_captures_the_public_ops(backend, half, tokens):
    rig = Rig(backend, half)
    x, norm = rig.input("x", tokens, 1024), rig.norm("rms", 1024)
    up, down = rig.weight("up", 2048, 1024), rig.weight("down", 32, 1024)

    def forward():
        hidden = ops.linear(x, up, norm=norm, activation="silu", gated=True)
        return ops.layer_norm(ops.linear(ops.rms_norm(hidden), down))

    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = forward()
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_same_bits(out, forward())


def codes(encoding):
    def build(rig, x, out):
        weight = rig.weight("weight", WIDTH, WIDTH, encoding)
        return lambda kernels: kernels.linear(out, x, weight), []

    return build


def experts(encoding):
    def build(rig, x, out):
        operands = experts_operands(rig, len(x), WIDTH, WIDTH // 2, 4, 2, encoding) | {"x": x}
        router = rig.weight("router", 4, WIDTH)

        def launch(kernels):
            kernels.linear(operands["logits"], x, router)
            kernels.experts(out, **operands)

        return launch, []

    return build


def pages(rig, x, out):
    rows, cached = [1] * len(x), [300 // (row + 1) for row in range(len(x))]
    cache = Cache(rig, "paged", rows, cached, 1, 64)
    sequences = sequence_table(rows, cached, cache.offsets, rig.device)
    table = KvTable(sequences, 1, *cache.table_fields())
    q = x.view(len(x), 1, -1, 64)

    def launch(kernels):
        kernels.attention(out, q, q[:, :, 0], q[:, :, 1], table, AttentionOptions(0.2, causal=True))

    return launch, [cache.keys, cache.values]


# Each gives a launch that reads x and writes out, and the other tensors that it writes.
STEPS = {
    "int8": codes("int8"),
    "int4": codes("int4"),
    "pages": pages,
    "experts": experts(None),
    "int4-experts": experts("int4"),
}


@pytest.mark.parametrize("tokens", [1, 4, 40])
@pytest.mark.parametrize("step", STEPS)
def test_dependent_launch_changes_no_bit(backend, monkeypatch, step, tokens):
    def run(setting):
        monkeypatch.setenv("FASTINF_DEPENDENT_LAUNCH", setting)
        torch.manual_seed(0)
        rig = Rig(backend, torch.bfloat16)
        x, hidden = rig.output("x", tokens, WIDTH), rig.input("hidden", tokens, WIDTH)
        out = rig.output("out", tokens, WIDTH)
        launch, written = STEPS[step](rig, x, out)

        def layer(kernels):
            kernels.norm(x, hidden, ops.Norm("rms"))
            launch(kernels)
            kernels.norm(hidden, out, ops.Norm("layer"), residual=x)

        replay, states = record(backend.device, layer), []
        for _ in range(REPLAYS):
            replay()
            states.append(hidden.clone())
        return torch.stack(states), *written

    on, off = run("1"), run("0")
    assert on[0].isfinite().all()
    for pair in zip(on, off, strict=True):
        assert_same_bits(*pair)
