"""The search for scales and offsets."""

import pytest
import torch

from fastinf import _C
from fastinf.kernels.weight import GROUP, QUANTIZATIONS, QuantizedMatrix, unpack_int4
from fastinf.quant import quantizer
from fastinf.quant.quantizer import quantize
from fastinf.quant.search import search

each_encoding = pytest.mark.parametrize("encoding", QUANTIZATIONS)


def weights(rows, depth, device="cpu"):
    """With heavier tails than a normal distribution, as trained weights have."""
    normal = torch.randn(2, rows, depth, generator=torch.Generator().manual_seed(depth))
    return (normal[0] * (0.4 * normal[1]).exp()).to(device)


def errors(matrix, encoding):
    return quantize(matrix, encoding).values(torch.float64) - matrix.double()


def plain_steps(matrix, encoding):
    """The lowest level and the step of plain rounding, for each weight."""
    if encoding == "int8":
        peak = matrix.double().abs().amax(1, keepdim=True).expand_as(matrix)
        return -peak, peak / 127
    groups = matrix.double().split(GROUP, 1)
    low = torch.cat([group.amin(1, keepdim=True).expand_as(group) for group in groups], 1)
    high = torch.cat([group.amax(1, keepdim=True).expand_as(group) for group in groups], 1)
    return low, (high - low) / 15


def assert_same_bytes(found, expected):
    assert torch.equal(found.codes, expected.codes)
    assert torch.equal(found.scales.view(torch.uint8), expected.scales.view(torch.uint8))


@pytest.mark.parametrize(("encoding", "share"), [("int8", 0.98), ("int4", 0.93)])
def test_the_search_beats_plain_rounding(encoding, share, device):
    matrix = weights(256, 256, device)
    low, step = plain_steps(matrix, encoding)
    plain = ((matrix - low) / step).round() * step + low - matrix
    assert errors(matrix, encoding).square().sum() < share * plain.square().sum()


@each_encoding
@pytest.mark.parametrize("depth", [1, 2, 31, 33, 100, 256])
@pytest.mark.parametrize("size", [1e-36, 1e-20, 1.0, 1e20, 1e36])
def test_no_weight_is_a_step_away(encoding, depth, size, device):
    matrix = weights(50, depth, device) * size
    low, step = plain_steps(matrix, encoding)
    # Of the offset to bfloat16, whose subnormal numbers are 2**-133 apart.
    rounding = (low.abs() * 2**-8).clamp(min=2**-134) if encoding == "int4" else 0
    assert (errors(matrix, encoding).abs() <= step + rounding).all()


@each_encoding
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("depth", [1, 31, 100, 576, 2100])
def test_every_instruction_set_finds_what_torchs_search_does(encoding, depth, dtype, monkeypatch):
    matrix, found = weights(40, depth).to(dtype), []
    matrix[0], matrix[1] = 0, 0.3
    for isa in [*_C.cpu_instruction_sets(), "portable16"]:
        monkeypatch.setenv("FASTINF_CPU_ISA", isa)
        found.append(quantize(matrix, encoding))
        assert_same_bytes(found[-1], found[0])
    codes, scales = search(matrix.float(), encoding)
    expected = QuantizedMatrix(codes.to(found[0].codes.dtype), scales, depth, encoding)
    if encoding == "int4":
        assert_same_bytes(found[0], expected)
    # int8 adds a row's errors in another order, so a tie may go the other way.
    ours, theirs = (
        (m.values(torch.float64) - matrix).square().sum(1) for m in (found[0], expected)
    )
    assert (ours <= 1.001 * theirs + 1e-12).all()


@each_encoding
def test_an_outlier_is_not_clipped(encoding):
    matrix = weights(64, GROUP)
    matrix[:, 5] = torch.linspace(20, 2000, 64) * (-1) ** torch.arange(64)
    assert (errors(matrix, encoding)[:, 5].abs() < 0.01 * matrix[:, 5].abs()).all()


def test_each_code_is_the_nearest_under_the_rounded_scale_and_offset():
    # Far from zero, rounding the offset moves the grid by a good part of a step.
    matrix = weights(64, GROUP) + 100
    found = quantize(matrix, "int4")
    scale, offset = found.scales.double().split(1, -1)
    distances = (torch.arange(16) * scale + offset - matrix[..., None]).abs()
    chosen = distances.gather(2, unpack_int4(found.codes).long()[..., None])[..., 0]
    assert (chosen <= distances.amin(2) + 1e-6).all()


@each_encoding
@pytest.mark.parametrize("value", [0.0, 3.0, -0.375, 2.0**-120, 2.0**126])
def test_constant_rows(encoding, value, device):
    matrix = torch.full((2, 40), value, device=device)
    found = quantize(matrix, encoding).values(torch.float32)
    torch.testing.assert_close(found, matrix, rtol=2e-7, atol=2.0**-142 if value else 0)


@each_encoding
@pytest.mark.parametrize("size", [1e-44, 1e-40, 2.0**126])
def test_the_ends_of_float32_stay_finite(encoding, size, device):
    matrix = weights(8, 64, device).clamp(-1, 1) * size
    found = quantize(matrix, encoding).values(torch.float32)
    assert ((found - matrix).abs() <= max(size / 7, 1e-39)).all()


@each_encoding
@pytest.mark.parametrize("depth", [7, 96, 333])
def test_a_row_does_not_depend_on_its_company(encoding, depth, device, monkeypatch):
    matrix = weights(203, depth, device)
    whole = quantize(matrix, encoding)
    for rows in (slice(0, 1), slice(5, 22), slice(100, None)):
        assert_same_bytes(quantize(matrix[rows], encoding), whole[rows])
    monkeypatch.setattr(quantizer, "_STEP_ELEMENTS", 1000)
    assert_same_bytes(quantize(matrix, encoding), whole)


@each_encoding
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(1, 32), (40, 1), (40, 70)])
def test_only_the_values_matter_and_they_are_left_alone(encoding, dtype, shape, device):
    matrix = weights(*shape, device).to(dtype)
    expected = quantize(matrix.float().clone(), encoding)
    for given in (matrix.clone(), torch.nn.Parameter(matrix.T.contiguous().clone()).T):
        assert_same_bytes(quantize(given, encoding), expected)
        assert torch.equal(given, matrix)


def test_padding_does_not_sway_a_group():
    half = weights(200, GROUP // 2) + 5
    padded, doubled = quantize(half, "int4"), quantize(half.repeat(1, 2), "int4")
    assert torch.equal(padded.scales, doubled.scales)


@each_encoding
@pytest.mark.parametrize("shape", [(0, 64), (3, 0)])
def test_an_empty_matrix(encoding, shape):
    assert quantize(torch.empty(shape), encoding).values(torch.float32).shape == shape


@each_encoding
@pytest.mark.parametrize(
    ("value", "message"),
    [(torch.nan, "not finite"), (-torch.inf, "not finite"), (3e38, r"3e\+38, and the limit is")],
)
def test_values_that_no_code_can_stand_for(encoding, value, message, device):
    matrix = weights(4, 40, device)
    matrix[3, 39] = value
    with pytest.raises(ValueError, match=message):
        quantize(matrix, encoding)


@each_encoding
def test_temporary_memory_is_small(encoding):
    matrix = weights(1024, 1024).bfloat16().T
    with torch.profiler.profile(profile_memory=True) as profile:
        found = quantize(matrix, encoding)
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak = torch.tensor([change for _, change in changes]).cumsum(0).max()
    assert found.nbytes < peak < found.nbytes + 8e6
