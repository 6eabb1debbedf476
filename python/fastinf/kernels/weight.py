"""A matrix as 8-bit or 4-bit codes, laid out as csrc/ops/weight.h says."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

Quantization = Literal["int8", "int4"]  # what `quantize=` makes
Encoding = Literal[Quantization, "int8_grouped", "int4_fp16", "mxfp4"]

QUANTIZATIONS: tuple[Quantization, ...] = get_args(Quantization)
ENCODINGS: tuple[Encoding, ...] = get_args(Encoding)  # in the order of csrc/ops/weight.h
GROUP = 32

# Twice the E2M1 number that each code spells, plus MXFP4_ZERO.
MXFP4_LEVELS, MXFP4_ZERO = (12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0), 12

# The nibble of each of eight columns, in a little-endian word.
_COLUMN_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def bits_of(encoding: Encoding) -> int:
    return 8 if encoding in ("int8", "int8_grouped") else 4


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """A [rows, depth] matrix. Its rows of codes are padded to whole groups of 32 columns.

    `empty` gives each encoding's dtypes and shapes. With an `order`, column j of the codes is
    column ``order[j]`` of the matrix.
    """

    codes: Tensor
    scales: Tensor
    depth: int
    encoding: Encoding
    order: Tensor | None = None  # int32 [depth]

    @classmethod
    def empty(
        cls, rows: int, depth: int, encoding: Encoding, device: torch.device
    ) -> "QuantizedMatrix":
        groups = -(-depth // GROUP)
        shape, dtype = {
            "int8": ((rows,), torch.float32),
            "int4": ((rows, groups, 2), torch.bfloat16),
            "int8_grouped": ((rows, groups + groups % 2), torch.float16),
            "int4_fp16": ((rows, groups, 2), torch.float16),
            "mxfp4": ((rows, groups, 2), torch.bfloat16),
        }[encoding]
        bits = bits_of(encoding)
        kind = torch.int8 if bits == 8 else torch.uint8
        codes = torch.empty(rows, groups * GROUP * bits // 8, dtype=kind, device=device)
        return cls(codes, codes.new_empty(shape, dtype=dtype), depth, encoding)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.depth

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedMatrix":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows])

    def to(self, device: torch.device) -> "QuantizedMatrix":
        order = None if self.order is None else self.order.to(device)
        return replace(
            self, codes=self.codes.to(device), scales=self.scales.to(device), order=order
        )

    def values(self, dtype: torch.dtype) -> Tensor:
        """Decodes the weights with torch's ops, as the reference for the kernels."""
        wide = torch.promote_types(dtype, torch.float32)
        if self.encoding == "int8":
            values = self.codes.to(wide) * self.scales[:, None]
        elif self.encoding == "int8_grouped":
            groups = self.codes.unflatten(1, (-1, GROUP)).to(wide)
            values = (groups * self.scales[:, : groups.size(1), None]).flatten(1)
        else:
            scale, offset = self.scales.to(wide).split(1, -1)
            levels = unpack_int4(self.codes)
            levels = mxfp4_levels(levels) if self.encoding == "mxfp4" else levels
            values = (levels.unflatten(1, (-1, GROUP)) * scale + offset).flatten(1)
        values = values[:, : self.depth].to(dtype)
        return values if self.order is None else values[:, self.order.argsort()]


Weight = Tensor | QuantizedMatrix


def encoding_of(weight: Weight) -> Encoding | None:
    """Returns the weight's encoding, or None if it is plain floats."""
    return weight.encoding if isinstance(weight, QuantizedMatrix) else None


def is_same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def mxfp4_levels(codes: Tensor) -> Tensor:
    return codes.new_tensor(MXFP4_LEVELS)[codes.int()]


def pack_int4(codes: Tensor) -> Tensor:
    """Packs uint8 [rows, 8 * words] codes from 0 to 15 into [rows, 4 * words] bytes."""
    eights = codes.contiguous().view(-1).view(torch.int64)
    pairs = eights | eights >> 12  # columns 0 and 2, 1 and 3; from bit 32 on, 4 and 6, 5 and 7
    pairs = pairs & 0xFFFF | pairs >> 16 & 0xFFFF0000
    words = pairs & 0xFF0000FF | pairs >> 8 & 0xFF00 | pairs << 8 & 0xFF0000  # swaps two bytes
    return words.int().view(torch.uint8).view(len(codes), codes.size(1) // 2)


def unpack_int4(packed: Tensor) -> Tensor:
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    return nibbles.unflatten(1, (-1, 8))[..., _COLUMN_NIBBLES].flatten(1)


def swapped(shape: Sequence[int], *, transposed: bool) -> torch.Size:
    """Returns the shape with its last two sizes swapped if `transposed`, and else as it is."""
    return torch.Size((*shape[:-2], shape[-1], shape[-2]) if transposed else shape)


def as_rows(weight: Tensor, *, transposed: bool) -> Tensor:
    """Returns a parameter, which may be a stack of matrices, as the rows that the kernels read."""
    return (weight.mT if transposed else weight).flatten(0, -2)


def from_rows(rows: Tensor, shape: Sequence[int], *, transposed: bool) -> Tensor:
    """Returns a view of the kernels' rows as a parameter of this shape."""
    view = rows.view(swapped(shape, transposed=transposed))
    return view.mT if transposed else view
