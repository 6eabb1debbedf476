"""Quantises a matrix from its values alone, on the device where it lies."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fastinf.kernels.backends import cpu_backend
from fastinf.kernels.launch import DTYPES, Kernels
from fastinf.kernels.weight import QUANTIZATIONS, Encoding, QuantizedMatrix, bits_of
from fastinf.quant.blocks import encode
from fastinf.quant.search import search

_STEP_ELEMENTS = 1 << 22  # which bounds any copy
_LARGEST = 2.0**126  # as in csrc/ops/weight.h


def lowest_precision(encodings: Iterable[Encoding]) -> Encoding | None:
    """Returns the encoding with the fewest bits. An int4 model's embeddings, for one, are int8."""
    return min(encodings, key=bits_of, default=None)


def quantize(matrix: Tensor, encoding: Encoding) -> QuantizedMatrix:
    """Quantises a matrix. Each row's result depends on that row alone.

    Only calibration can choose good codes for another tool's encoding, so those get 8 bits.
    """
    rows, depth = matrix.shape
    if encoding not in QUANTIZATIONS:
        return encode(matrix.detach().float(), depth, "int8_grouped")
    out = QuantizedMatrix.empty(rows, depth, encoding, matrix.device)
    fill = _fill_by_kernel if matrix.device.type == "cpu" else _fill_by_torch
    step = max(_STEP_ELEMENTS // max(depth, 1), 1)
    for start in range(0, rows if depth else 0, step):
        fill(out[start : start + step], matrix[start : start + step].detach())
    return out


def check_range(values: Tensor) -> None:
    """Raises if the values cannot be quantised. It makes no copy of them."""
    largest = torch.stack(values.detach().aminmax()).abs().amax().item()
    if not largest <= _LARGEST:
        if not math.isfinite(largest):
            raise ValueError("it holds a value that is not finite")
        raise ValueError(f"it holds a magnitude of {largest:.3g}, and the limit is {_LARGEST:.3g}")


def _fill_by_kernel(out: QuantizedMatrix, rows: Tensor) -> None:
    rows = (rows if rows.dtype in DTYPES else rows.float()).contiguous()
    Kernels(rows.device, backend=cpu_backend()).quantize(out, rows)
    if out.scales.isnan().any():
        check_range(rows)


def _fill_by_torch(out: QuantizedMatrix, rows: Tensor) -> None:
    rows = rows.float().contiguous()
    check_range(rows)
    out.codes[:], out.scales[:] = search(rows, out.encoding)
