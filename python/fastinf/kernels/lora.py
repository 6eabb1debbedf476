"""The operands of the `lora` op, in the layout of csrc/ops/lora.h, which says what it does."""

from collections.abc import Sequence
from struct import Struct
from typing import NamedTuple

import torch
from torch import Tensor

_RANK_STEP = 4
_TERM = Struct("=2Q4ifi")


class LoraTerm(NamedTuple):
    """Adds ``scale * b @ a`` to a weight's rows, from `first_row` on."""

    a: Tensor  # [rank, depth]
    b: Tensor  # [rows, rank]
    scale: float
    first_row: int = 0


class LoraTable(NamedTuple):
    """Every adapter's terms for one weight, on the device."""

    terms: Tensor  # int64 [adapters, terms, 5]
    ranks: int  # the most that one adapter's terms take together
    adapters: Sequence[Sequence[LoraTerm]]  # which keeps the matrices alive


def build_lora_table(
    adapters: Sequence[Sequence[LoraTerm]],
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> LoraTable:
    """Checks the terms against a [rows, depth] weight. The kernels then read them in place.

    A term's two matrices have the activations' `dtype`, or are both float32.
    """
    width, ranks, packed = max(1, *map(len, adapters)), _RANK_STEP, bytearray()
    for terms in adapters:
        first_rank = 0
        for a, b, scale, first_row in terms:
            fits = a.shape == (b.size(-1), shape[1]) and 0 <= first_row <= shape[0] - len(b)
            if b.dim() != 2 or not fits:
                raise ValueError(
                    f"a {list(b.shape)} by {list(a.shape)} update from row {first_row} does not "
                    f"fit a {list(shape)} weight"
                )
            for part in (a, b):
                is_readable = part.dtype == a.dtype and a.dtype in (dtype, torch.float32)
                if not (is_readable and part.device == device and part.is_contiguous()):
                    raise ValueError(
                        f"an adapter's matrix is {part.dtype} on {part.device}, expected a "
                        f"contiguous pair of {dtype} or of float32 on {device}"
                    )
            places = first_row, len(b), first_rank, len(a)
            packed += _TERM.pack(a.data_ptr(), b.data_ptr(), *places, scale, a.itemsize == 4)
            first_rank += -(-len(a) // _RANK_STEP) * _RANK_STEP
        packed += bytes(_TERM.size * (width - len(terms)))
        ranks = max(ranks, first_rank)
    words = torch.frombuffer(packed, dtype=torch.int64).view(len(adapters), width, -1)
    return LoraTable(words.to(device, copy=True), ranks, adapters)
