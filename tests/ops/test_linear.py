import random

import pytest
import torch

from fastinf.kernels import reference
from ops.accuracy import assert_accurate, assert_same_bits, stock_and_exact
from ops.cases import check_linear
from ops.rig import ACTIVATIONS, LAYOUTS, NORM_KINDS, VIEWS, Rig

FUSED = {"bias": True, "activation": "silu", "gated": True, "residual": True}
OPERANDS = ["out", "x", "weight", "bias", "residual", "norm.weight", "norm.bias"]

# (tokens, features, depth), named for the CUDA kernel that takes them in 16 bits.
KERNELS = {
    "gemv": (1, 37, 264),
    "skinny": (5, 40, 96),
    "tiled": (150, 40, 40),
    "simple": (9, 21, 37),
}
SHAPES = [
    # GEMV: each class of depth, which sets the rows of a block.
    *[(1, 1, 8), (1, 203, 72), (1, 19, 2048), (1, 19, 2056), (1, 6, 8200)],
    # Skinny, or GEMV in float32: each end of each class of tokens.
    *[(tokens, 27, 64) for tokens in (2, 3, 4, 8, 9, 16, 17, 32, 33, 64, 65, 128)],
    *[(2, 150, 32), (4, 9, 2080), (2, 5, 8224), (20, 17, 2080), (50, 8, 2080), (7, 70, 72)],
    # Tiled: from less than a step of depth to a pipeline that wraps around.
    *[(129, 7, 8), (200, 72, 64), (131, 33, 328)],
    # Simple.
    *[(1, 1, 1), (1, 13, 301), (3, 5, 7), (70, 67, 19)],
]

kernels = pytest.mark.parametrize("shape", KERNELS.values(), ids=KERNELS)


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_shapes(backend, dtype, shape):
    kind = NORM_KINDS[SHAPES.index(shape) % len(NORM_KINDS)]
    check_linear(Rig(backend, dtype), *shape)
    check_linear(Rig(backend, dtype), *shape, norm=kind, **FUSED)


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize(("features", "depth"), [(256, 40), (141, 264)])
@pytest.mark.width_independent
def test_enough_wide_tiles_to_fill_the_simulated_gpu(backend, half, features, depth, gated):
    options = {**FUSED, "gated": gated}
    check_linear(Rig(backend, half), 150, features // 2 if gated else features, depth, **options)


@pytest.mark.parametrize("tokens", [3, 12, 24, 40, 100])
@pytest.mark.width_independent
def test_enough_wide_skinny_blocks_to_fill_the_simulated_gpu(backend, half, tokens):
    check_linear(Rig(backend, half), tokens, 275, 72, norm="layer", bias=True, in_place=True)


@pytest.mark.parametrize("tokens", [3, 12, 24, 40, 70])
@pytest.mark.width_independent
def test_blocks_that_share_out_the_depth(backend, half, tokens):
    check_linear(Rig(backend, half), tokens, 13, 3080, bias=True, in_place=True)
    check_linear(Rig(backend, half), tokens, 13, 3080, norm="layer", **FUSED)


@kernels
@pytest.mark.parametrize("kind", NORM_KINDS)
def test_norms(backend, dtype, shape, kind):
    check_linear(Rig(backend, dtype), *shape, norm=kind)
    check_linear(Rig(backend, dtype), *shape, norm=kind, affine=False, gated=True)


@pytest.mark.parametrize("shape", [(1, 16, 1024), (6, 16, 1024)], ids=["gemv", "skinny"])
def test_norm_of_extreme_rows(backend, dtype, shape):
    check_linear(Rig(backend, dtype), *shape, norm="layer", mean=300.0, std=2.0)
    check_linear(Rig(backend, dtype), *shape, norm="rms", std=8000.0)


@kernels
@pytest.mark.width_independent
def test_each_epilogue_alone(backend, dtype, shape):
    for option in ["bias", "gated", "residual", "in_place"]:
        check_linear(Rig(backend, dtype), *shape, **{option: True})
    for activation in ACTIVATIONS:
        check_linear(Rig(backend, dtype), *shape, activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_value_by_value(backend, activation):
    rig = Rig(backend, torch.float32)
    extremes = torch.tensor([-1e30, -6e4, -100, -20, 20, 100, 6e4, 1e30])
    x = rig.place("x", torch.cat([torch.linspace(-8, 8, 1001), extremes])[None])
    out = rig.output("out", *x.shape)
    rig.run(lambda ops: ops._queue.epilogue(out, x, None, activation, False, None), out)
    exact = reference.ACTIVATIONS[activation](x.double())
    limit = 4 * torch.finfo(torch.float32).eps * x.abs().clamp(min=1)
    assert ((out - exact).abs() <= limit).all()


@kernels
@pytest.mark.parametrize("layout", VIEWS)
@pytest.mark.width_independent
def test_any_operand_may_be_a_view(backend, shape, layout):
    for dtype in (torch.float32, torch.bfloat16):
        for only in [None] if layout == "strided" else OPERANDS:
            check_linear(Rig(backend, dtype, layout, only), *shape, norm="layer", **FUSED)


@pytest.mark.parametrize(
    "shape", [(1, 8, 4104), (3, 8, 4128), (130, 8, 520), (2, 8, 4099)], ids=KERNELS
)
def test_every_product_is_summed_once_in_float32(backend, dtype, shape):
    tokens, features, depth = shape
    rig = Rig(backend, dtype)
    x = rig.place("x", torch.randint(1, 4, (tokens, depth)))
    # Halfway along the sum is far past the integers that 16 bits hold; then it all but cancels.
    x[:, depth // 2 : depth // 2 * 2] = x[:, : depth // 2]
    half_row = torch.randint(8, 16, (features, depth // 2))
    weights = torch.cat([half_row, -half_row, torch.ones(features, depth % 2)], dim=1)
    weight, out = rig.place("weight", weights), rig.output("out", tokens, features)
    weight[:, 0] += 1
    rig.run(lambda ops: ops.linear(out, x, weight), out)
    assert_same_bits(out, (x.double() @ weight.double().T).to(dtype))


@kernels
def test_a_nan_spoils_its_own_feature_only(backend, half, shape):
    tokens, features, depth = shape
    rig = Rig(backend, half)
    x, weight = rig.input("x", tokens, depth), rig.input("weight", features, depth)
    out = rig.output("out", tokens, features)
    weight[3, 0] = torch.nan
    rig.run(lambda ops: ops.linear(out, x, weight, activation="relu"), out)
    assert (out.isnan() == (torch.arange(features, device=rig.device) == 3)).all()


def test_no_depth_leaves_the_epilogue(backend, dtype):
    for tokens in (1, 3, 150):
        check_linear(Rig(backend, dtype), tokens, 9, 0, norm="rms", **FUSED)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.width_independent
def test_blas_route(backend, dtype, through_blas, layout):
    every_kind = [{"norm": kind, **FUSED} for kind in NORM_KINDS]
    for options in [{}, {"bias": True}, {"residual": True}, {"in_place": True}, *every_kind]:
        for features in (24, 13):
            rig = Rig(backend, dtype, layout, recorded=False)
            check_linear(rig, 11, features, 40, **options)


@pytest.mark.parametrize("features", [1, 50, 1032, 4104])
def test_epilogue_in_place(backend, dtype, features):
    rig = Rig(backend, dtype)
    products, bias = rig.input("products", 3, features), rig.input("bias", features)
    residual = rig.input("residual", 3, features)
    expected = stock_and_exact(
        lambda y, b, r: torch.nn.functional.gelu(y + b) + r, products, bias, residual
    )
    rig.run(
        lambda ops: ops._queue.epilogue(products, products, bias, "gelu", False, residual), products
    )
    assert_accurate(products, *expected)


@pytest.mark.parametrize("case", range(30))
def test_random_shapes(backend, case):
    draw = random.Random(case)
    dtype = draw.choice([torch.float32, torch.float16, torch.bfloat16])
    layout = draw.choice(["dense", "strided", *LAYOUTS])
    check_linear(
        Rig(backend, dtype, layout, recorded=draw.random() < 0.7),
        draw.choice([1, draw.randint(2, 64), draw.randint(65, 200)]),
        draw.randint(4, 80),
        draw.randint(2, 9) * draw.choice([3, 8, 32]),
        norm=draw.choice([None, *NORM_KINDS]),
        activation=draw.choice([None, *ACTIVATIONS]),
        **{name: draw.random() < 0.5 for name in ["bias", "gated", "residual", "in_place"]},
    )
