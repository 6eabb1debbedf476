"""Reads a GGUF tensor: floats as they lie, and ggml's blocks as codes or, failing that, values."""

import math
from collections.abc import Callable
from functools import partial

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from fastinf.checkpoints.files import map_tensor
from fastinf.checkpoints.formats.gguf_header import TensorInfo
from fastinf.checkpoints.imported import CodedMatrix, ImportedTensor
from fastinf.checkpoints.lazy import LazyTensor
from fastinf.kernels.weight import GROUP, Encoding
from fastinf.quant.blocks import Blocks

FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}


def lazy_tensor(name: str, info: TensorInfo) -> LazyTensor:
    if info.kind in FLOATS:
        meta = torch.empty(info.shape, dtype=FLOATS[info.kind], device="meta")
        return LazyTensor(meta, partial(map_tensor, info.path, info.offset, meta), mapped=True)
    columns, size = gguf.GGML_QUANT_SIZES[info.kind]
    try:
        gguf.dequantize(torch.zeros(size, dtype=torch.uint8).numpy(), info.kind)
    except NotImplementedError:
        raise ValueError(
            f"{name} has the type {info.kind.name}, which fastinf cannot read"
        ) from None
    if len(info.shape) not in (2, 3):
        raise ValueError(f"{name} is {info.kind.name} {list(info.shape)}, expected a matrix")
    count, depth = math.prod(info.shape[:-1]), info.shape[-1]
    meta = torch.empty(count, info.row_bytes, dtype=torch.uint8, device="meta")
    encoding, unpack = _KEPT.get(info.kind, _WIDENED)

    def read(rows: Tensor) -> Blocks | Tensor:
        data = map_tensor(info.path, info.offset, meta).index_select(0, rows)
        if unpack is None:
            return torch.from_numpy(gguf.dequantize(data.numpy(), info.kind))
        return unpack(data.view(len(rows), depth // columns, size))

    return ImportedTensor.of(CodedMatrix((count, depth), read, encoding), info.shape[:-2])


# Each of these takes bytes as [rows, blocks, a block's].


def _half(data: Tensor, at: int) -> Tensor:
    return data[..., at : at + 2].contiguous().view(torch.float16).float()


def _nibbles(data: Tensor) -> Tensor:
    """Returns the low nibbles of a run of bytes, and then the high ones."""
    return torch.cat([data & 15, data >> 4], -1)


def _q4_0(data: Tensor) -> Blocks:
    return Blocks(_nibbles(data[..., 2:]), _half(data, 0), 8)


def _q4_1(data: Tensor) -> Blocks:
    return Blocks(_nibbles(data[..., 4:]), _half(data, 0), 0, _half(data, 2))


def _q5_0(data: Tensor) -> Blocks:
    fifths = data[..., 2:6, None] >> torch.arange(8, dtype=torch.uint8) & 1
    return Blocks(_nibbles(data[..., 6:]) | fifths.flatten(2) << 4, _half(data, 0), 16)


def _q8_0(data: Tensor) -> Blocks:
    return Blocks(data[..., 2:].view(torch.int8), _half(data, 0))


def _q4_k(data: Tensor) -> Blocks:
    """A block has eight groups, whose 6-bit scales and minima multiply its two float16."""
    packed = data[..., 4:16].reshape(-1, 12).numpy()
    steps, lows = (
        torch.from_numpy(part).view(*data.shape[:2], 8)
        for part in gguf.quants.Q4_K.get_scale_min(packed)
    )
    codes = _nibbles(data[..., 16:].unflatten(2, (4, GROUP))).view(len(data), -1, GROUP)
    scales, offsets = _half(data, 0) * steps, -_half(data, 2) * lows
    return Blocks(codes, scales.view(len(data), -1, 1), 0, offsets.view(len(data), -1, 1))


def _mxfp4(data: Tensor) -> Blocks:
    return Blocks.of_mxfp4(_nibbles(data[..., 1:]), data[..., :1])


_WIDENED: tuple[Encoding, None] = ("int8_grouped", None)
# The types whose codes an encoding holds. Any other is dequantised, and rounded to 8 bits.
_KEPT: dict[Kind, tuple[Encoding, Callable[[Tensor], Blocks]]] = {
    Kind.Q4_0: ("int4_fp16", _q4_0),
    Kind.Q4_1: ("int4_fp16", _q4_1),
    Kind.Q4_K: ("int4_fp16", _q4_k),
    Kind.Q5_0: ("int8_grouped", _q5_0),
    Kind.Q8_0: ("int8_grouped", _q8_0),
    Kind.MXFP4: ("mxfp4", _mxfp4),
}
