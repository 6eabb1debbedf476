import random

import pytest
import torch

from ops.cases import check_norm, norm_reference
from ops.rig import LAYOUTS, NORM_KINDS, VIEWS, Rig

EVERYTHING = {"input_bias": True, "residual": True, "skip": True}
OPERANDS = ["out", "sum", "x", "input_bias", "residual", "skip", "norm.weight", "norm.bias"]
WIDTHS = [1, 2, 7, 8, 33, 64, 256, 264, 1000, 1024, 2056, 4096, 4099, 8200, 16384, 16392, 20001]


@pytest.mark.parametrize("width", WIDTHS)
def test_widths(backend, dtype, width):
    for kind in NORM_KINDS:
        check_norm(Rig(backend, dtype), 2, width, kind)
    # More rows than the simulated GPU has SMs, so each thread takes more of a row.
    check_norm(Rig(backend, dtype), 5, width, "layer", **EVERYTHING)


@pytest.mark.parametrize("rows", [1, 5, 33, 130])
def test_rows(backend, dtype, rows):
    check_norm(Rig(backend, dtype), rows, 72, "layer", **EVERYTHING)
    check_norm(Rig(backend, dtype), rows, 520, "rms", residual=True)


@pytest.mark.parametrize("kind", NORM_KINDS)
@pytest.mark.width_independent
def test_each_option_alone(backend, dtype, kind):
    check_norm(Rig(backend, dtype), 3, 136, kind, affine=False)
    for option in EVERYTHING:
        check_norm(Rig(backend, dtype), 3, 136, kind, **{option: True})


@pytest.mark.parametrize("layout", VIEWS)
@pytest.mark.width_independent
def test_any_operand_may_be_a_view(backend, dtype, layout):
    for only in [None, *OPERANDS]:
        check_norm(Rig(backend, dtype, layout, only), 3, 136, "layer", **EVERYTHING)


@pytest.mark.parametrize("width", [45, 1032, 16392])
def test_outputs_may_overwrite_inputs(backend, dtype, width):
    for aliases in [
        {"out": "x", "sum": "residual"},
        {"out": "residual", "sum": "x"},
        {"out": "skip"},
        {"sum": "skip"},
    ]:
        check_norm(Rig(backend, dtype), 2, width, "layer", aliases=aliases, **EVERYTHING)


def test_variance_survives_a_large_mean(backend, dtype):
    check_norm(Rig(backend, dtype), 4, 1024, "layer", mean=300.0, std=2.0)


def test_squares_do_not_overflow_16_bits(backend, half):
    for kind in NORM_KINDS:
        check_norm(Rig(backend, half), 2, 512, kind, std=8000.0)


@pytest.mark.parametrize("kind", NORM_KINDS)
def test_rounds_where_the_model_does(backend, half, kind):
    rig = Rig(backend, half)
    x, residual, out = rig.input("x", 8, 512), rig.input("r", 8, 512), rig.output("out", 8, 512)
    norm = rig.norm(kind, 512)
    rig.run(lambda ops: ops.norm(out, x, norm, residual=residual), out)
    # A rounding in another place changes about a quarter of the values; another order of
    # summation changes hardly any.
    assert (out != norm_reference(x, norm, residual=residual)[0]).float().mean() < 0.02


def test_a_nan_spoils_its_own_row_only(backend, dtype):
    rig = Rig(backend, dtype)
    x, out, norm = rig.input("x", 3, 64), rig.output("out", 3, 64), rig.norm("rms", 64)
    x[1, 5] = torch.nan
    rig.run(lambda ops: ops.norm(out, x, norm), out)
    assert out[1].isnan().all()
    assert out[::2].isfinite().all()


@pytest.mark.parametrize("case", range(12))
def test_random_shapes(backend, case):
    draw = random.Random(case)
    dtype = draw.choice([torch.float32, torch.float16, torch.bfloat16])
    rig = Rig(backend, dtype, draw.choice(list(LAYOUTS)), recorded=False)
    options = {name: draw.random() < 0.5 for name in ["affine", *EVERYTHING]}
    width = draw.randint(2, 400) * draw.choice([1, 8])
    check_norm(rig, draw.randint(1, 9), width, draw.choice(NORM_KINDS), **options)
