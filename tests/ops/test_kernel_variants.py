"""Each instantiation of the CUDA kernels other than attention, with each group of options.

Sizes are chosen so that an unrolled loop runs its body and each step of its remainder.
"""

import itertools
import random

import pytest
import torch

from fastinf.kernels import reference
from fastinf.kernels.weight import ENCODINGS
from fastinf.ops import Rotary
from ops.accuracy import assert_accurate, stock_and_exact_with_weights
from ops.cases import check_experts, check_linear, experts_operands
from ops.rig import NORM_KINDS, Rig
from ops.test_lora import check_adapters, draw_term
from ops.variants import on_a_gpu, tune

pytestmark = on_a_gpu()

encodings = pytest.mark.parametrize("encoding", [None, *ENCODINGS])

FUSED = {"bias": True, "gated": True, "residual": True}
# Each formula of an activation, on outputs that are written in chunks and one at a time.
EPILOGUES = [
    (features, {"activation": activation, **(FUSED if activation != "relu" else {})})
    for features, activation in itertools.product([16, 13], ["gelu", "silu", "relu"])
]


@encodings
@pytest.mark.parametrize("tokens", [8, 16, 32, 64])
def test_skinny_gemm(backend, half, encoding, tokens):
    for features, options in EPILOGUES:
        check_linear(Rig(backend, half), tokens, features, 32, encoding=encoding, **options)


@encodings
@pytest.mark.parametrize("tokens", [8, 16, 32, 64])
def test_skinny_gemm_on_long_rows(backend, half, encoding, tokens, monkeypatch):
    """Blocks share out the depth, and those of few tokens take the norm."""
    for norm, sm_count in [("layer", 3), ("rms", 1)]:
        tune(backend, monkeypatch, {"sm_count": sm_count, "int8.fused_norm_tokens": 16})
        check_linear(Rig(backend, half), tokens - 3, 8, 3968, encoding=encoding, norm=norm)


@encodings
@pytest.mark.parametrize("tokens", [20, 70], ids=["side-64", "side-128"])
def test_tiled_gemm(backend, half, encoding, tokens, monkeypatch):
    tune(backend, monkeypatch, {"sm_count": 1, "skinny_gemm": 0})
    for depth, (features, options) in zip([776, *[32] * 5], EPILOGUES, strict=True):
        check_linear(Rig(backend, half), tokens, features, depth, encoding=encoding, **options)


@encodings
def test_simple_linear(backend, dtype, encoding):
    for features, options in EPILOGUES[:3]:
        check_linear(Rig(backend, dtype), 3, features, 221, encoding=encoding, **options)


@pytest.mark.parametrize("layout", ["dense", "offset"], ids=["chunks", "elements"])
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 230, 7), (2, 230, 7), (200, 7, 1)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_route_and_combine(backend, dtype, layout, tokens, experts, top_k, renormalize):
    rig = Rig(backend, dtype, layout, only="out")
    options = {"renormalize": renormalize, "shared": True, "residual": True}
    options["scales"] = rig.input("scales", experts, mean=1)
    options["down_bias"] = rig.input("down_bias", experts, 8)
    check_experts(rig, experts_operands(rig, tokens, 8, 8, experts, top_k, **options))


@pytest.mark.parametrize("norm", [None, *NORM_KINDS])
@pytest.mark.parametrize(("tokens", "depth"), [(2, 4000), (90, 40)])
def test_lora(backend, dtype, tokens, depth, norm):
    """An adapter in the op's dtype and one in float32, in runs or each for all tokens."""
    draw, rows = random.Random(0), 9
    runs = (torch.arange(tokens, device=backend.device) + 10) // 11 % 2
    both = [dtype, torch.float32]
    for kinds, adapters in [(both, runs), (both[:1], None), (both[1:], None)]:
        rig = Rig(backend, dtype)
        terms = [
            [draw_term(rig, draw, f"term {index}", 31, 0, rows, depth, kind)]
            for index, kind in enumerate(kinds)
        ]
        check_adapters(rig, terms, adapters, (tokens, rows, depth), norm)


@encodings
def test_embed_with_three_tables_of_an_encoding(backend, dtype, encoding):
    rig = Rig(backend, dtype)
    tables = {name: rig.weight(name, 11, 70, encoding) for name in ("words", "types", "positions")}
    word_ids, type_ids, position_ids = torch.randint(11, (3, 6), device=rig.device)
    ids = {"word_ids": word_ids, "type_ids": type_ids, "position_ids": position_ids}
    out = rig.output("out", 6, 70)

    def embed(words, types, positions):
        return words[word_ids] * 3.25 + types[type_ids] + positions[position_ids]

    rig.run(lambda ops: ops.embed(out, **tables, **ids, scale=3.25), out)
    assert_accurate(out, *stock_and_exact_with_weights(rig, embed, **tables))


@pytest.mark.parametrize("pairs", [13, 256, 450])
@pytest.mark.parametrize("has_axes", [False, True], ids=["text", "image"])
def test_rotary_table(backend, pairs, has_axes):
    rig = Rig(backend, torch.float32)
    positions = torch.randint(1 << 20, (3, 5) if has_axes else (5,), device=rig.device)
    axes = torch.randint(3, (pairs,), dtype=torch.int32, device=rig.device) if has_axes else None
    frequencies = rig.place("frequencies", torch.logspace(0, -5, pairs))
    table, rotary = rig.output("table", 5, 2, pairs), Rotary(frequencies, False, 1.25, positions)
    rig.run(lambda ops: ops.rotary_table(table, positions, frequencies, 1.25, axes), table)
    expected = (reference.rotary_table(rotary, wide, axes) for wide in (rig.dtype, torch.float64))
    assert_accurate(table, *expected)
