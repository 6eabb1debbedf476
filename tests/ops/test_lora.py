"""The lora op, the bias for each token through which it reaches a product, and gather."""

import random
import re

import pytest
import torch

from fastinf.kernels import reference
from fastinf.kernels.launch import DTYPES, Kernels
from fastinf.kernels.lora import LoraTerm, build_lora_table
from ops.accuracy import assert_accurate, assert_same_bits
from ops.rig import LAYOUTS, NORM_KINDS, Rig

# Tokens, rows and depth: either side of each back end's tiles, runs and chunks.
SHAPES = [(1, 300, 520), (2, 9, 7), (7, 130, 33), (64, 20, 40), (65, 140, 264), (131, 17, 19)]


def draw_term(rig, draw, name, rank, first, end, depth, dtype):
    a = rig.input(f"{name}.a", rank, depth, std=depth**-0.5).contiguous().to(dtype)
    b = rig.input(f"{name}.b", end - first, rank, std=rank**-0.5).contiguous().to(dtype)
    return LoraTerm(a, b, draw.uniform(-2, 2), first)


def draw_adapters(rig, draw, rows, depth):
    """No term; one on all rows; and several of all ranks and types, on spans that overlap."""

    def term(name, rank, first, end, dtype=rig.dtype):
        return draw_term(rig, draw, name, rank, first, end, depth, dtype)

    spans = [sorted(draw.sample(range(rows + 1), 2)) for _ in range(3)]
    kinds = zip((1, 6, 19), spans, (torch.float32, rig.dtype, torch.float32), strict=True)
    several = [term(f"part {rank}", rank, *span, dtype) for rank, span, dtype in kinds]
    return [[], [term("whole", 16, 0, rows)], several]


def check_lora(rig, tokens, rows, depth, *, norm=None, seed=0):
    draw = random.Random(f"{tokens} {seed}")
    terms = draw_adapters(rig, draw, rows, depth)
    runs = [index for _ in range(tokens) for index in [draw.randrange(3)] * draw.choice([1, 3, 30])]
    adapters = torch.tensor([2, *runs][:tokens], device=rig.device)
    check_adapters(rig, terms, adapters, (tokens, rows, depth), norm)


def check_adapters(rig, terms, adapters, shape, norm):
    """Token t takes the terms of `adapters[t]`, or the first if `adapters` is None."""
    tokens, rows, depth = shape
    x, out = rig.input("x", tokens, depth), rig.output("out", tokens, rows)
    options = {"norm": rig.norm(norm, depth), "bias": rig.input("bias", rows) if norm else None}
    table = build_lora_table(terms, (rows, depth), rig.dtype, x.device)
    rig.run(lambda ops: ops.lora(out, x, table, adapters, **options), out)

    adapters = x.new_zeros(tokens) if adapters is None else adapters
    stock = reference.lora(x, terms, rows, adapters, **options)
    if norm:
        parts = (part if part is None else part.double() for part in options["norm"][1:3])
        options = {"norm": options["norm"]._make((norm, *parts, 0.05)), "bias": options["bias"]}
    assert_accurate(out, stock, reference.lora(x.double(), terms, rows, adapters, **options))


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_each_token_gets_its_own_adapter(backend, shape):
    index = SHAPES.index(shape)
    for turn, dtype in enumerate(DTYPES, index):
        rig = Rig(backend, dtype, [*LAYOUTS][turn % len(LAYOUTS)])
        check_lora(rig, *shape, norm=[None, *NORM_KINDS][turn % 5], seed=turn)


def test_with_no_indices_all_tokens_take_the_first(backend):
    rig = Rig(backend, torch.float32)
    x, out = rig.input("x", 3, 24), rig.output("out", 3, 10)
    terms = draw_adapters(rig, random.Random(0), 10, 24)[::-1]
    table = build_lora_table(terms, (10, 24), rig.dtype, x.device)
    rig.run(lambda ops: ops.lora(out, x, table), out)
    torch.testing.assert_close(out, reference.lora(x, terms, 10, x.new_zeros(3)))


@pytest.mark.parametrize("encoding", [None, "int4"])
@pytest.mark.parametrize(
    "shape", [(1, 24, 64), (5, 24, 64), (131, 24, 64), (9, 21, 37), (600, 8, 8)]
)
def test_a_product_takes_a_bias_for_each_token(backend, shape, encoding):
    tokens, features, depth = shape
    for layout, recorded in (("dense", True), ("odd-stride", True), ("strided", False)):
        rig = Rig(backend, torch.float16, layout, only="bias", recorded=recorded)
        x, out = rig.place("x", torch.zeros(tokens, depth)), rig.output("out", tokens, features)
        weight = rig.weight("weight", 2 * features, depth, encoding)
        bias = rig.input("bias", tokens, 2 * features)
        rig.run(lambda ops, own=(out, x, weight, bias): ops.linear(*own, gated=True), out)
        assert torch.equal(out, bias[:, :features] * bias[:, features:])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.width_independent
def test_gather(backend, dtype, layout):
    rig = Rig(backend, dtype, layout)
    x, out = rig.input("x", 3, 301), rig.output("out", 3, 301)
    order = torch.randperm(301, dtype=torch.int32, device=rig.device)
    rig.run(lambda ops: ops.gather(out, x, order), out)
    assert_same_bits(out, x[:, order])


def test_operands_that_do_not_fit_are_named(device):
    a, b = torch.ones(2, 8, device=device), torch.ones(4, 2, device=device)
    for term, message in [
        (LoraTerm(a, b, 1, 3), "from row 3 does not fit a [6, 8] weight"),
        (LoraTerm(a[:, :7], b, 1), "[4, 2] by [2, 7] update"),
        (LoraTerm(a.half(), b.half(), 1), "is torch.float16"),
        (LoraTerm(a, b.T.contiguous().T, 1), "expected a contiguous pair"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            build_lora_table([[term]], (6, 8), torch.float32, a.device)
    table = build_lora_table([[LoraTerm(a, b, 1)]], (6, 8), torch.float32, a.device)
    with pytest.raises(ValueError, match="ranks is 3"):
        Kernels(device).lora(a.new_empty(2, 6), a, table._replace(ranks=3))
