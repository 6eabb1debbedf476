"""Turns another tool's codes into the kernels' encodings, without choosing any 4-bit code anew."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from fastinf.kernels.weight import (
    GROUP,
    MXFP4_ZERO,
    Encoding,
    QuantizedMatrix,
    mxfp4_levels,
    pack_int4,
)


class Blocks(NamedTuple):
    """Rows of weights in groups of 32 columns: ``scales * (codes - zeros) + offsets``."""

    codes: Tensor  # int8 or uint8 [rows, groups, 32]
    scales: Tensor  # float32 [rows, groups, 1]; the next two may also be one number for all
    zeros: Tensor | int = 0
    offsets: Tensor | None = None
    is_mxfp4: bool = False  # a code then stands for its entry in MXFP4_LEVELS

    @classmethod
    def of_mxfp4(cls, codes: Tensor, exponents: Tensor) -> "Blocks":
        """Returns the blocks of E2M1 codes and their groups' E8M0 scales."""
        return cls(codes, torch.exp2(exponents.double() - 128).float(), MXFP4_ZERO, is_mxfp4=True)

    def steps(self) -> Tensor:
        """Returns the whole numbers that the scales multiply."""
        return (mxfp4_levels(self.codes) if self.is_mxfp4 else self.codes).short() - self.zeros

    def values(self) -> Tensor:
        values = self.steps() * self.scales
        return (values if self.offsets is None else values.add_(self.offsets)).flatten(1)

    def cut(self, columns: range) -> "Blocks":
        """Returns the groups that hold these columns, the first of which starts a group."""
        groups = slice(columns.start // GROUP, -(-columns.stop // GROUP))
        return tree_map_only(Tensor, lambda part: part[:, groups], self)


def encode(rows: Blocks | Tensor, depth: int, encoding: Encoding) -> QuantizedMatrix:
    """Encodes blocks, or float32 rows. Only "int8_grouped" takes any; the others take their own.

    Codes that the encoding can hold stay as they are, and the rest are rounded to 8 bits.
    """
    if encoding == "int8_grouped":
        codes, scales = _round(rows) if isinstance(rows, Tensor) else _widen(rows)
        scales = pad(scales[..., 0], (0, scales.size(1) % 2))
    else:
        assert isinstance(rows, Blocks)
        offsets = (0 if rows.offsets is None else rows.offsets) - rows.zeros * rows.scales
        scales = torch.cat([rows.scales, offsets], -1)
        scales = scales.bfloat16() if encoding == "mxfp4" else scales.half()
        codes = pack_int4(rows.codes.flatten(1))
    if not scales.isfinite().all():
        raise ValueError(f"it has a scale that is not finite in {scales.dtype}")
    return QuantizedMatrix(codes.flatten(1), scales, depth, encoding)


def _widen(blocks: Blocks) -> tuple[Tensor, Tensor]:
    if blocks.offsets is not None:
        return _round(blocks.values())
    if blocks.codes.dtype == torch.int8 and isinstance(blocks.zeros, int) and not blocks.zeros:
        return blocks.codes, blocks.scales.half()
    steps, scales = blocks.steps(), blocks.scales.half()
    codes = steps.to(torch.int8)
    if not torch.equal(codes.short(), steps):  # 8-bit codes with a zero point off the middle
        fits = (codes == steps).all(-1, keepdim=True)
        rounded, own = _round(blocks.values())
        return codes.where(fits, rounded), scales.where(fits, own)
    return codes, scales


def _round(values: Tensor) -> tuple[Tensor, Tensor]:
    groups = pad(values, (0, -values.size(1) % GROUP)).unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).half()
    codes = (groups / scales.float()).nan_to_num_(0).round_().clamp_(-127, 127)
    return codes.to(torch.int8), scales
