"""Chooses the codes and scales of a matrix from its values alone."""

import torch
from torch import Tensor

from fastinf.ops._quantized import GROUP, Encoding, Quantized, pack_int4

_STEP_ELEMENTS = 1 << 20


def quantize(matrix: Tensor, encoding: Encoding) -> Quantized:
    """Each row's result depends on that row alone."""
    rows, depth = matrix.shape
    out = Quantized.empty(rows, depth, encoding, matrix.device)
    step = max(_STEP_ELEMENTS // max(depth, 1), 1)
    for start in range(0, rows if depth else 0, step):
        part, target = matrix[start : start + step].detach().float(), out[start : start + step]
        if not part.isfinite().all():
            raise ValueError("it holds a value that is not finite")
        part = torch.cat([part, part[:, -1:].expand(-1, -depth % GROUP)], 1)
        codes, scales = _int8(part) if encoding == "int8" else _int4(part)
        target.codes.copy_(codes)
        target.scales.copy_(scales)
    return out


def _int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scale = rows.abs().amax(1) / 127
    return (rows / scale[:, None]).nan_to_num(0).round().clamp(-127, 127), scale


def _int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    groups = rows.unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scale, offset = ((high - low) / 15).bfloat16(), low.bfloat16()
    codes = ((groups - offset) / scale).nan_to_num(0).round().clamp(0, 15)
    return pack_int4(codes.flatten(1).to(torch.uint8)), torch.cat([scale, offset], -1)
