"""Linear, embed and dequantize on weights of every encoding."""

import random
import re
from dataclasses import replace

import pytest
import torch

from fastinf.kernels.launch import DTYPES, Kernels
from fastinf.kernels.weight import ENCODINGS, GROUP, QuantizedMatrix, bits_of, pack_int4
from ops.accuracy import assert_same_bits
from ops.cases import check_linear
from ops.rig import ACTIVATIONS, LAYOUTS, NORM_KINDS, VIEWS, Rig

FUSED = {"bias": True, "activation": "silu", "gated": True, "residual": True}

# (tokens, features, depth), named for the CUDA kernel that takes them in 16 bits.
KERNELS = {
    "gemv": (1, 37, 288),
    "skinny": (5, 40, 128),
    "tiled": (131, 24, 64),
    "simple": (9, 21, 37),
}
SHAPES = [
    *[(1, 5, 32), (1, 203, 72), (1, 19, 2048), (1, 6, 8224)],
    *[(tokens, 27, 96) for tokens in (2, 3, 8, 9, 16, 17, 33, 64, 65, 128)],
    *[(2, 150, 32), (4, 9, 2080), (20, 13, 3104), (7, 70, 72), (12, 275, 64)],
    *[(129, 7, 8), (150, 128, 64), (131, 33, 352)],
    *[(1, 9, 1), (1, 13, 301), (3, 5, 7), (70, 35, 19)],
    *[(1, 11, 16424), (1, 2100, 32)],
]
EXTREME_CODES = {"int8": (127, -127), "int8_grouped": (127, -128), "mxfp4": (0x77, 0xFF)}

kernels = pytest.mark.parametrize("shape", KERNELS.values(), ids=KERNELS)
pytestmark = pytest.mark.parametrize("encoding", ENCODINGS)


def whole_weight(rig, rows, depth, encoding):
    """Every value is a multiple of 2^-8 that each dtype holds exactly."""
    groups = -(-depth // GROUP)
    if encoding == "int8":
        codes = torch.randint(-127, 128, (rows, groups * GROUP), dtype=torch.int8)
        scales = 2.0 ** torch.randint(-8, -5, (rows,))
    elif encoding == "int8_grouped":
        codes = torch.randint(-128, 128, (rows, groups * GROUP), dtype=torch.int8)
        scales = (2.0 ** torch.randint(-8, -5, (rows, groups + groups % 2))).half()
    else:
        codes = pack_int4(torch.randint(16, (rows, groups * GROUP), dtype=torch.uint8))
        steps = 2.0 ** torch.randint(-7, -4, (rows, groups))
        zero_points = torch.randint(-4, 36, (rows, groups)) / 2
        scales = torch.stack([steps, -zero_points * steps], -1)
        scales = scales.half() if encoding == "int4_fp16" else scales.bfloat16()
    return rig.place_quantized("weight", QuantizedMatrix(codes, scales, depth, encoding))


def whole_activations(tokens, depth):
    """Each group is a power of two times integers of which the largest is 127: 8 bits hold it."""
    groups = -(-depth // GROUP)
    values = torch.randint(-9, 10, (tokens, groups, GROUP))
    largest = torch.randint(GROUP, (tokens, groups, 1))
    largest[:, -1] %= depth - (groups - 1) * GROUP
    values.scatter_(2, largest, 127 * (2 * torch.randint(2, largest.shape) - 1))
    return (values * 2 ** torch.randint(3, largest.shape)).flatten(1)[:, :depth]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_shapes(backend, encoding, shape):
    index = SHAPES.index(shape)
    kind = NORM_KINDS[index % len(NORM_KINDS)]
    check_linear(Rig(backend, DTYPES[index % 2 + 1]), *shape, encoding=encoding)
    check_linear(Rig(backend, DTYPES[index % 3]), *shape, encoding=encoding, norm=kind, **FUSED)


@pytest.mark.parametrize(
    "shape",
    [(1, 19, 2080), (2, 19, 544), (3, 19, 96), (19, 19, 544), (130, 19, 160), (5, 19, 77)],
    ids=lambda shape: "x".join(map(str, shape)),
)
def test_every_code_meets_its_own_column_and_scale(backend, dtype, encoding, shape):
    tokens, features, depth = shape
    rig = Rig(backend, dtype)
    x = rig.place("x", whole_activations(tokens, depth))
    weight, out = whole_weight(rig, features, depth, encoding), rig.output("out", tokens, features)
    rig.run(lambda ops: ops.linear(out, x, weight), out)
    assert torch.equal(out, (x.double() @ weight.values(torch.float64).T).to(dtype))


@pytest.mark.parametrize("tokens", [1, 4, 130])
def test_the_largest_codes_and_inputs_do_not_saturate(backend, encoding, tokens):
    rig = Rig(backend, torch.bfloat16)
    x, out = rig.place("x", torch.full((tokens, 64), 127)), rig.output("out", tokens, 8)
    x[1::2] = -127
    weight = whole_weight(rig, 8, 64, encoding)
    weight.codes[:4], weight.codes[4:] = EXTREME_CODES.get(encoding, (255, 0))
    rig.run(lambda ops: ops.linear(out, x, weight), out)
    assert torch.equal(out, (x.double() @ weight.values(torch.float64).T).bfloat16())


@kernels
@pytest.mark.width_independent
def test_each_prologue_and_epilogue_alone(backend, encoding, shape):
    options = [
        *({"norm": kind} for kind in NORM_KINDS),
        {"norm": "layer", "affine": False},
        *({name: True} for name in ["bias", "gated", "residual", "in_place"]),
        *({"activation": activation} for activation in ACTIVATIONS),
    ]
    for index, option in enumerate(options):
        check_linear(Rig(backend, DTYPES[index % 2 + 1]), *shape, encoding=encoding, **option)


@kernels
@pytest.mark.parametrize("layout", VIEWS)
@pytest.mark.width_independent
def test_operands_may_be_views(backend, encoding, shape, layout):
    for only in (None, "weight"):
        rig = Rig(backend, torch.bfloat16, layout, only)
        check_linear(rig, *shape, encoding=encoding, norm="layer", **FUSED)


@kernels
def test_a_slice_of_rows_is_a_weight(backend, encoding, shape):
    tokens, features, depth = shape
    rig = Rig(backend, torch.float16)
    x = rig.place("x", whole_activations(tokens, depth))
    weight = whole_weight(rig, features + 5, depth, encoding)[3:-2]
    out = rig.output("out", tokens, features)
    rig.run(lambda ops: ops.linear(out, x, weight), out)
    assert torch.equal(out, (x.double() @ weight.values(torch.float64).T).half())


@kernels
def test_zeros_stay_zero_and_what_is_not_finite_spoils_its_own_token(backend, encoding, shape):
    tokens, features, depth = shape
    rig = Rig(backend, torch.bfloat16)
    x, out = rig.input("x", tokens, depth), rig.output("out", tokens, features)
    weight = rig.weight("weight", features, depth, encoding)
    for value in (torch.nan, torch.inf):
        x[0], x[-1, 5] = 0, value
        rig.run(lambda ops: ops.linear(out, x, weight), out)
        assert not out[-1].isfinite().any()
        assert out[:-1].isfinite().all()
        assert not out[:-1][:1].any()


@kernels
@pytest.mark.width_independent
def test_columns_may_lie_in_another_order(backend, encoding, shape):
    tokens, features, depth = shape
    rig = Rig(backend, torch.float16)
    order = torch.randperm(depth, dtype=torch.int32, device=rig.device)
    x = rig.place("x", whole_activations(tokens, depth).to(rig.device)[:, order.argsort()])
    weight = replace(whole_weight(rig, features, depth, encoding), order=order)
    out, values = rig.output("out", tokens, features), rig.output("values", features, depth)
    rig.run(lambda ops: ops.linear(out, x, weight), out)
    assert torch.equal(out, (x.double() @ weight.values(torch.float64).T).half())
    Kernels(rig.device).dequantize(values, weight)
    assert torch.equal(values[:, order], replace(weight, order=None).values(torch.float16))


def test_no_depth_leaves_the_epilogue(backend, encoding):
    rig = Rig(backend, torch.float16, "strided")
    check_linear(rig, 3, 9, 0, encoding=encoding, norm="rms", **FUSED)


@pytest.mark.width_independent
def test_blas_route(backend, dtype, encoding, through_blas):
    for options in [{}, {"bias": True}, {"in_place": True}, {"norm": "rms", **FUSED}]:
        check_linear(Rig(backend, dtype, recorded=False), 11, 13, 40, encoding=encoding, **options)


@pytest.mark.parametrize("case", range(10))
def test_random_shapes(backend, encoding, case):
    draw = random.Random(f"{encoding} {case}")
    check_linear(
        Rig(backend, draw.choice(DTYPES), draw.choice([*LAYOUTS]), recorded=draw.random() < 0.7),
        draw.choice([1, draw.randint(2, 64), draw.randint(65, 200)]),
        draw.randint(8, 60),
        draw.randint(2, 7) * draw.choice([3, 8, 32]),
        encoding=encoding,
        norm=draw.choice([None, *NORM_KINDS]),
        activation=draw.choice([None, *ACTIVATIONS]),
        **{name: draw.random() < 0.5 for name in ["bias", "gated", "residual", "in_place"]},
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dequantize(backend, dtype, encoding, layout):
    for rows, depth in [(1, 1), (70, 37), (5, 64), (3, 2056)]:
        rig = Rig(backend, dtype, layout)
        weight, out = rig.weight("weight", rows, depth, encoding), rig.output("out", rows, depth)
        rig.run(lambda ops, operands=(out, weight): ops.dequantize(*operands), out)
        # A code times a 16-bit scale is exact in float32, so fusing the addition changes nothing.
        assert_same_bits(out, weight.values(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_embed(backend, dtype, encoding, layout):
    for width in (1, 37, 64, 2056):
        rig = Rig(backend, dtype, layout)
        words, places = rig.weight("words", 11, width, encoding), rig.input("places", 6, width)
        ids = torch.tensor([10, 0, 3, 3, 11, -1], device=rig.device)
        out = rig.output("out", 6, width)

        def launch(ops, operands=(out, words, ids), places=places):
            ops.embed(*operands, scale=3.25, positions=places)

        rig.run(launch, out)
        assert_same_bits(out[:4], words.values(dtype)[ids[:4]] * 3.25 + places[:4])
        assert out[4:].isnan().all()


def test_a_malformed_weight_is_named(device, encoding):
    x, out = torch.ones(2, 40, device=device), torch.empty(2, 6, device=device)
    good = QuantizedMatrix.empty(6, 40, encoding, device)
    width = good.codes.size(1)
    kind = "int8" if bits_of(encoding) == 8 else "uint8"
    roomy = good.codes.new_empty(6, width + 16)
    for changes, error, message in [
        ({"depth": 41}, ValueError, "weight has 41 columns, expected 40"),
        ({"codes": roomy}, ValueError, f"[6, {width + 16}], expected [any, {width}]"),
        ({"codes": roomy[:, 8:-8]}, ValueError, "16-byte boundaries"),
        ({"codes": good.codes.short()}, TypeError, f"dtype int16, expected {kind}"),
        ({"scales": good.scales[:5]}, ValueError, "scales has shape [5"),
        ({"scales": good.scales.double()}, TypeError, "scales has dtype float64"),
        ({"scales": torch.cat([good.scales] * 2)[::2]}, ValueError, "pass a contiguous copy"),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            Kernels(device).linear(out, x, replace(good, **changes))
    with pytest.raises(ValueError, match=re.escape("weight has shape [6, ")):
        Kernels(device).dequantize(x, good)
    with pytest.raises(ValueError, match="weight is not quantised"):
        Kernels(device).dequantize(x, x)
