"""Edges too narrow for a few drawn cases to meet, each needed by a mutation of ci/mutate."""

import pytest
import torch
from ops.accuracy import assert_accurate
from ops.cases import check_experts, check_linear, experts_operands
from ops.rig import Rig

from fastinf import ops
from fastinf.kernels.launch import Kernels
from fastinf.kernels.weight import QuantizedMatrix

FUSED = {"bias": True, "activation": "silu", "gated": True, "residual": True}
MANY_TOKENS = 1100  # more than the CPU takes at a time


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("tokens", "window"),
    [(140, 1), (140, 2), (140, 31), (140, 33), (140, 34), (140, 95), (200, 127), (200, 129)],
)
def test_a_window_that_ends_at_the_edge_of_a_tile(backend, tokens, window):
    # With equal scores and one-hot values, the result counts the keys that each query saw.
    index = torch.arange(tokens, device=backend.device)
    values = torch.nn.functional.one_hot(index % 32, 32).half()[:, None]
    for causal in (True, False):
        found = ops.attention(0 * values, values, values, causal=causal, window=window)
        distance = index[:, None] - index
        visible = ((distance >= 0) | (not causal)) & (distance.abs() < window)
        exact = visible.double() @ values[:, 0].double() / visible.sum(1, keepdim=True)
        assert_accurate(found[:, 0], exact.half(), exact)


def test_an_input_that_rounds_up_to_the_next_power_of_two(backend):
    x = torch.full((1, 32), 2 - 2**-20, device=backend.device)
    weight = QuantizedMatrix(torch.ones_like(x, dtype=torch.int8), x.new_ones(1), 32, "int8")
    Kernels(backend.device).linear(out := x.new_empty(1, 1), x, weight)
    assert out.item() == pytest.approx(64, rel=2**-14)


def test_a_norm_s_bias_stays_out_of_the_padding_of_codes(backend):
    check_linear(Rig(backend, torch.float16), 5, 24, 72, encoding="int8", norm="layer")


def test_a_wide_epilogue(backend, monkeypatch):
    monkeypatch.setattr(Kernels, "_prefers_blas", lambda *_: True)
    check_linear(Rig(backend, torch.float32, recorded=False), 2, 1100, 8, **FUSED)


def test_a_linear_of_many_tokens(backend):
    check_linear(Rig(backend, torch.float16), MANY_TOKENS, 8, 8, **FUSED)


def test_experts_of_many_tokens(backend):
    rig = Rig(backend, torch.float16)
    options = {"shared": True, "residual": True}
    check_experts(rig, experts_operands(rig, MANY_TOKENS, 8, 8, 2, 1, **options))
