"""ptx.cuh in the interpreter, against outside sources: CuTe's layouts and torch's numbers."""

import json
import math
import os
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch

import ptx

MMAS = {
    "m16n8k8_f16": (0, 8, torch.float16),
    "m16n8k16_f16": (1, 16, torch.float16),
    "m16n8k16_bf16": (2, 16, torch.bfloat16),
}
FUNCTIONS = [
    *("f16_to_float", "float_to_f16", "floats_to_f16x2", "floats_to_bf16x2"),
    *("exp2", "reciprocal", "rsqrt", "sincos_pi", "permute_bytes", "shuffle", "shuffle_xor"),
    *("and_or", "fma_f16x2", "fma_bf16x2", "permute_bytes_or_signs"),
]


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    cutlass = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    cuda = distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    program = tmp_path_factory.mktemp("cute") / "layouts"
    source = Path(__file__).with_name("cute_layouts.cpp")
    includes = [f"-isystem{folder}" for folder in (cutlass, cuda, cuda / "cccl")]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++17", *includes, source, "-o", program], check=True)
    tables = json.loads(subprocess.check_output(program))
    return {name: torch.tensor(table) for name, table in tables.items()}


@pytest.fixture
def apply(probe):
    def run(function, *operands, **launch):
        data = torch.zeros(len(operands[0]), 4, dtype=torch.int32)
        for i, operand in enumerate(operands):
            data[:, i] = operand.view(torch.int32)
        grid = (len(data) // 32, 1, 1)
        return probe("function", data, FUNCTIONS.index(function), grid=grid, **launch)[0]

    return run


def run_mma(probe, layouts, name, a, b, c):
    data = torch.zeros(3, 32, 4, dtype=torch.int32)
    for chunks, operand, matrix in zip(data, "abc", (a, b, c), strict=True):
        fragments = matrix.T.flatten()[layouts[f"{name}.{operand}"]].view(torch.int32)
        chunks[:, : fragments.size(1)] = fragments
    result = torch.empty(8 * 16)
    result[layouts[f"{name}.c"]] = probe("mma", data, MMAS[name][0])[0][:32].view(torch.float32)
    return result.view(8, 16).T


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[~actual.isnan()], expected.signbit()[~actual.isnan()])


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def rounding_cases(dtype):
    """Every value of `dtype`, each tie between two of them, and the floats on both sides of it."""
    exact = every_value(dtype).double()
    ties = ((exact + exact.roll(1)) / 2).float()
    extremes = torch.tensor([65519.996, 65520.0, 3.39e38, 3.4e38, 1e-45, -1e-45, 2**-25, 1e9])
    sides = [ties.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    return torch.cat([exact.float(), ties, *sides, extremes.repeat(4)])


def test_fragment_layouts_are_cutes(probe, layouts):
    # One test, so that parallel workers do not each compile CuTe.
    for name, (_, depth, dtype) in MMAS.items():
        a, b = (torch.randint(-64, 64, (rows, depth)).to(dtype) for rows in (16, 8))
        c = torch.randint(-1000, 1000, (16, 8)).float()
        assert torch.equal(run_mma(probe, layouts, name, a, b, c), a.float() @ b.float().T + c)

        info = torch.finfo(dtype)
        odd = [math.inf, -math.inf, math.nan, info.max, info.tiny, -info.tiny / 8, 1.5, 0.0]
        a, b = torch.zeros_like(a), torch.ones_like(b)
        a[:8, 1] = torch.tensor(odd)
        assert_same(
            run_mma(probe, layouts, name, a, b, c.abs() * 0), a[:, 1:2].float().expand(-1, 8)
        )

    elements = torch.randperm(256).to(torch.int16)
    for transposed, name in enumerate(["ldmatrix", "ldmatrix_transposed"]):
        source, target = (layouts[f"{name}.{end}"][:, ::16] // 16 for end in ("source", "target"))
        loaded, _ = probe("ldmatrix", elements[source], transposed, shared=512)
        assert torch.equal(loaded.view(torch.int16), elements[target]), name


def test_widening_matches_torch(apply):
    values = every_value(torch.float16)
    widened = apply("f16_to_float", values.view(torch.int16).int())[:, 0]
    assert_same(widened.view(torch.float32), values.float())


def test_rounding_matches_torch(apply):
    x = rounding_cases(torch.float16)
    assert_same(apply("float_to_f16", x).view(torch.float16)[:, 0], x.half())


@pytest.mark.parametrize(
    ("function", "dtype"),
    [("floats_to_f16x2", torch.float16), ("floats_to_bf16x2", torch.bfloat16)],
)
def test_paired_rounding_matches_torch(apply, function, dtype):
    x = rounding_cases(dtype)
    pairs = apply(function, x, x.flip(0)).view(dtype)[:, :2]
    assert_same(pairs, torch.stack([x, x.flip(0)], 1).to(dtype))


@pytest.mark.parametrize("function", ["exp2", "reciprocal", "rsqrt"])
def test_special_functions_match_torch_and_flush_subnormals(apply, function):
    def flush(values):
        return torch.where(values.abs() < torch.finfo(torch.float32).tiny, values * 0, values)

    edges = torch.tensor([0.0, 1e-40, -130.0, 3e38, math.inf, -math.inf, math.nan, 128.0])
    x = torch.cat([torch.randn(224) * 30, edges.repeat(4)])
    expected = flush(getattr(torch, function)(flush(x).double()).float())
    actual = apply(function, x).view(torch.float32)[:, 0]
    torch.testing.assert_close(actual, expected, rtol=2**-22, atol=0, equal_nan=True)


@pytest.mark.parametrize(("function", "ulps"), [("exp2", 2), ("reciprocal", 1), ("rsqrt", 1)])
def test_a_rough_launch_errs_by_as_much_as_the_isa_allows(apply, function, ulps):
    x = torch.rand(256) + 0.1
    assert (apply(function, x, rough=True) - apply(function, x)).abs().max() == ulps


def test_sincos_pi_matches_torch(apply):
    x = torch.randn(256) * 1000
    angle = x.double() * math.pi
    expected = torch.stack([angle.sin(), angle.cos()], 1).float()
    actual = apply("sincos_pi", x).view(torch.float32)[:, :2]
    torch.testing.assert_close(actual, expected, rtol=0, atol=2**-23)


@pytest.mark.parametrize(
    ("function", "digits"), [("permute_bytes", 8), ("permute_bytes_or_signs", 16)]
)
def test_permute_bytes(apply, function, digits):
    data = torch.randint(256, (64, 8), dtype=torch.uint8)
    picks = torch.randint(digits, (64, 4))
    selectors = (picks << torch.arange(0, 16, 4)).sum(1).int()
    permuted = apply(function, *data.view(torch.int32).T, selectors)
    assert torch.equal(
        permuted.view(torch.uint8)[:, :4], torch.cat([data, (data >> 7) * 255], 1).gather(1, picks)
    )


def test_and_or(apply):
    value, mask, bits = torch.randint(2**31, (3, 32), dtype=torch.int32)
    assert torch.equal(apply("and_or", value, mask, bits)[:, 0], value & mask | bits)


@pytest.mark.parametrize(
    ("function", "dtype"), [("fma_f16x2", torch.float16), ("fma_bf16x2", torch.bfloat16)]
)
def test_paired_fma_rounds_once(apply, function, dtype):
    def fma(*operands):
        pairs = (x.to(dtype).view(torch.int32) for x in operands)
        return apply(function, *pairs).view(dtype)[:, :2].flatten()

    # Products and sums of 8-bit integers are exact in float32, so torch too rounds them once.
    a, b, c = torch.randint(-128, 128, (3, 1024)).float()
    assert_same(fma(a, b, c), (a * b + c).to(dtype))

    # This product is a tie, and the least of subnormals decides it, which float32 would drop.
    eps, least = torch.finfo(dtype).eps, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    signs, ones = torch.tensor([1.0, -1.0]).repeat(32), torch.ones(64)
    expected = 1024 * (1.5 + 1.5 * eps + signs * eps / 2)
    assert_same(fma(1536 * ones, (1 + eps) * ones, least * signs), expected.to(dtype))


def test_shuffles(apply):
    values, lanes = torch.randperm(32).int(), torch.randint(64, (32,)).int()
    assert torch.equal(apply("shuffle", values, lanes)[:, 0], values[lanes % 32])
    for mask in (1, 2, 16, 31):
        shuffled = apply("shuffle_xor", values, torch.full_like(values, mask))
        assert torch.equal(shuffled[:, 0], values[torch.arange(32) ^ mask])


def test_sm75_traps_on_newer_instructions(probe, apply):
    operands = torch.zeros(96, 4)
    for instruction in (1, 2):
        with pytest.raises(ptx.native().Fault, match="trap"):
            probe("mma", operands, instruction, arch=75)
    for function in ("floats_to_f16x2", "floats_to_bf16x2", "fma_bf16x2"):
        with pytest.raises(ptx.native().Fault, match="trap"):
            apply(function, torch.zeros(32), arch=75)
    with pytest.raises(ptx.native().Fault, match="trap"):
        probe("reverse", operands, 0, shared=512, arch=75)
