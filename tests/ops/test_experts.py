"""The mixture of experts, on plain and quantised weights."""

import re

import pytest
import torch

from fastinf.kernels import reference
from fastinf.kernels.launch import DTYPES, Kernels
from fastinf.kernels.operands import ClampedGate
from fastinf.kernels.recording import record
from fastinf.kernels.weight import ENCODINGS, QuantizedMatrix
from ops.accuracy import assert_accurate, assert_same_bits, stock_and_exact_with_weights
from ops.cases import check_experts, experts_operands
from ops.rig import ACTIVATIONS, VIEWS, Rig

# (tokens, hidden, inner, experts, top_k)
SHAPES = [
    *[(1, 64, 32, 4, 2), (1, 288, 72, 3, 3), (1, 32, 32, 70, 8), (2, 64, 96, 8, 2)],
    *[(9, 64, 32, 5, 1), (33, 32, 64, 6, 3), (70, 40, 24, 4, 2), (300, 32, 32, 3, 2)],
    *[(1, 37, 21, 5, 2), (19, 21, 35, 3, 2), (40, 1, 1, 1, 1), (2, 8, 8, 1024, 32)],
]

encodings = pytest.mark.parametrize("encoding", [None, *ENCODINGS])
token_counts = pytest.mark.parametrize("tokens", [1, 6, 70])


def poison(operands, experts):
    """Makes every weight of these experts NaN."""
    for name in ("into", "down"):
        weight = operands[name]
        values = weight.scales if isinstance(weight, QuantizedMatrix) else weight
        values.unflatten(0, (operands["logits"].size(1), -1))[experts] = torch.nan


@encodings
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_shapes(backend, encoding, shape):
    index = SHAPES.index(shape)
    rig = Rig(backend, DTYPES[index % 2 + 1])
    check_experts(rig, experts_operands(rig, *shape, encoding))
    rig = Rig(backend, DTYPES[index % 3])
    options = {"renormalize": True, "shared": True, "residual": True}
    check_experts(rig, experts_operands(rig, *shape, encoding, **options), in_place=index % 2 == 0)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.width_independent
def test_each_option_alone(backend, dtype, tokens):
    for option in [
        *({name: True} for name in ["renormalize", "shared", "residual"]),
        *({"activation": activation} for activation in [None, *ACTIVATIONS[:-1]]),
    ]:
        rig = Rig(backend, dtype, recorded=False)
        check_experts(rig, experts_operands(rig, tokens, 32, 16, 3, 2, **option))


@pytest.mark.parametrize("index", [0, 3, 5, 7, 8, 9], ids=lambda i: "x".join(map(str, SHAPES[i])))
def test_a_clamped_gate_with_biases_and_scales(backend, index):
    _, hidden, inner, experts, _ = SHAPES[index]
    for encoding in (None, ENCODINGS[index % 2]):
        rig = Rig(backend, DTYPES[index % 3])
        extras = {
            "clamped_gate": ClampedGate(rig.input("gate bias", experts, 2 * inner), 1.702, 1.5),
            "down_bias": rig.input("down_bias", experts, hidden),
            "scales": rig.input("scales", experts, mean=1),
        }
        check_experts(rig, experts_operands(rig, *SHAPES[index], encoding, residual=True, **extras))


@pytest.mark.parametrize(("into", "down"), [("int4", "int8"), (None, "int4"), ("int8", None)])
def test_the_two_weights_may_differ_in_encoding(backend, into, down):
    for tokens in (1, 20):
        rig = Rig(backend, torch.bfloat16)
        operands = experts_operands(rig, tokens, 32, 64, 3, 2, into)
        check_experts(rig, {**operands, "down": rig.weight("down", 3 * 32, 64, down)})


@encodings
@pytest.mark.parametrize("layout", VIEWS)
@pytest.mark.width_independent
def test_operands_may_be_views(backend, encoding, layout):
    for tokens in (1, 20):
        rig = Rig(backend, torch.float16, layout)
        options = {"shared": True, "residual": True}
        check_experts(rig, experts_operands(rig, tokens, 32, 32, 3, 2, encoding, **options))


@encodings
@token_counts
def test_one_expert_may_get_every_token_and_unchosen_ones_are_not_read(backend, encoding, tokens):
    rig = Rig(backend, torch.bfloat16)
    operands = experts_operands(rig, tokens, 40, 24, 6, 2, encoding)
    operands["logits"][:, 3] = 6
    operands["logits"][:, [0, 2]], operands["logits"][:, 5] = -20, -torch.inf
    poison(operands, [0, 2, 5])
    check_experts(rig, operands)


@token_counts
@pytest.mark.parametrize("renormalize", [False, True])
def test_the_first_of_equal_logits_wins(backend, tokens, renormalize):
    rig = Rig(backend, torch.float16)
    operands = experts_operands(rig, tokens, 16, 8, 70, 3, renormalize=renormalize)
    operands["logits"][:] = -3
    # Zeros of either sign are equal.
    operands["logits"][:, [5, 36, 37, 68, 69]] = rig.place("tied", torch.tensor([-0.0, 0, 0, 0, 2]))
    poison(operands, [expert for expert in range(70) if expert not in (5, 36, 69)])
    check_experts(rig, operands)


@token_counts
def test_large_logits_do_not_overflow(backend, tokens):
    rig = Rig(backend, torch.float32)
    operands = experts_operands(rig, tokens, 16, 8, 5, 2)
    operands["logits"] += 500
    check_experts(rig, operands)


@token_counts
@pytest.mark.parametrize("renormalize", [False, True])
def test_logits_that_are_not_finite_spoil_their_own_token_only(backend, tokens, renormalize):
    for columns, value in [(4, torch.nan), (slice(None), torch.nan), (slice(None), -torch.inf)]:
        rig = Rig(backend, torch.bfloat16)
        operands = experts_operands(rig, tokens, 16, 8, 5, 2, renormalize=renormalize)
        operands["logits"][0, columns] = value
        out = rig.output("out", tokens, 16)
        rig.run(lambda ops, out=out, operands=operands: ops.experts(out, **operands), out)
        assert out[0].isnan().all()
        stock, exact = stock_and_exact_with_weights(rig, reference.experts, **operands)
        assert_accurate(out[1:], stock[1:], exact[1:])


@token_counts
def test_a_recording_follows_the_logits(backend, tokens):
    rig = Rig(backend, torch.bfloat16)
    operands = experts_operands(rig, tokens, 32, 16, 5, 2)
    replayed, eager = rig.output("replayed", tokens, 32), rig.output("eager", tokens, 32)
    replay = record(rig.device, lambda ops: ops.experts(replayed, **operands))
    for favourite in (0, 4, 2):
        operands["logits"].normal_()[:, favourite] += 2
        replay()
        Kernels(rig.device).experts(eager, **operands)
        assert eager.isfinite().all()
        assert_same_bits(replayed, eager)


def test_no_tokens(backend):
    rig = Rig(backend, torch.float16)
    check_experts(rig, experts_operands(rig, 0, 16, 8, 3, 2))


def test_the_reference_is_the_sum_over_each_tokens_experts():
    x, logits = (
        torch.randn(2, 3).double(),
        torch.tensor([[0.1, 0.6, 0.3], [0.5, 0.2, 0.3]]).double(),
    )
    into, down = torch.randn(3, 2, 4, 3).double(), torch.randn(3, 3, 4).double()

    def expert(index, token):
        gate, up = into[index] @ x[token]
        return down[index] @ (gate.relu() * up)

    expected = torch.stack(
        [0.6 * expert(1, 0) + 0.3 * expert(2, 0), 0.5 * expert(0, 1) + 0.3 * expert(2, 1)]
    )
    operands = x, logits.log(), into.flatten(0, 2), down.flatten(0, 1)
    for renormalize, totals in [(False, [[1.0], [1.0]]), (True, [[0.9], [0.8]])]:
        found = reference.experts(*operands, top_k=2, renormalize=renormalize, activation="relu")
        torch.testing.assert_close(found, expected / torch.tensor(totals), rtol=1e-6, atol=1e-6)


def test_bad_operands_are_named(device):
    def ones(*shape):
        return torch.ones(shape, device=device)

    good = {"out": ones(2, 8), "x": ones(2, 8), "logits": ones(2, 3), "into": ones(24, 8)}
    good |= {"down": ones(24, 4), "top_k": 2, "renormalize": False, "activation": "silu"}
    for changes, message in [
        ({"top_k": 0}, "cannot choose 0 of 3 experts"),
        ({"top_k": 4}, "cannot choose 4 of 3 experts"),
        ({"top_k": 33, "logits": ones(2, 40)}, "the limits are 32 of 1024"),
        ({"logits": ones(2, 1025)}, "the limits are 32 of 1024"),
        ({"logits": ones(1, 3)}, "logits has shape [1, 3], expected [2, any]"),
        ({"into": ones(20, 8)}, "into has 20 rows, expected a positive multiple of 6"),
        ({"down": ones(24, 5)}, "down has shape [24, 5], expected [24, 4]"),
        ({"down": QuantizedMatrix.empty(24, 5, "int4", device)}, "down has 5 columns, expected 4"),
        ({"shared": ones(2, 8)}, "shared needs its shared_gate"),
        ({"shared": ones(2, 8), "shared_gate": ones(2, 8)}, "expected [2, 1]"),
        ({"activation": "swish"}, "activation is 'swish', expected one of"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            Kernels(device).experts(**{**good, **changes})
