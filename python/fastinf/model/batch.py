"""Packs a padded batch's tokens end to end, on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastinf.errors import Unsupported
from fastinf.kernels.operands import sequence_table
from fastinf.model.adapters import AdapterSet
from fastinf.model.cross_kv import CrossKvCache
from fastinf.model.multimodal import Multimodal

Integers = NDArray[np.int64]


@dataclass
class Batch:
    """The input of one pass. Per-token arrays hold one sequence after another, unpadded."""

    sequences: Integers  # from `sequence_table`
    max_rows: int  # the most new tokens in a sequence
    max_position: int  # the largest of the call, its padding's included
    positions: Integers
    ids: Integers | None = None
    embeds: Tensor | None = None  # [padded tokens, width], in place of ids
    types: Integers | None = None
    unpad_indices: Integers | None = None  # into the flattened batch; None for all, in order
    page_tables: Integers | None = None  # [groups, sequences, pages], for a paged cache
    state_slots: Integers | None = None  # each sequence's slot of a paged cache's recurrent states
    beam_tokens: int = 0  # for beams, the most tokens in a sequence: see `Inputs.origins`
    logits_indices: Integers | None = None  # the tokens whose outputs are wanted; None for all
    device_ids: Tensor | None = None  # the first ids, if the host has not seen them yet
    cross: CrossKvCache | None = None  # what cross-attention reads
    adapters: AdapterSet | None = None
    adapter_indices: Integers | None = None  # each sequence's, in that set; None for the first
    multimodal: Multimodal = field(default_factory=Multimodal)
    # Gets the hidden states before each layer and at the end. Such a pass is never recorded.
    observe: Callable[[Tensor], None] | None = None


def to_host(tensors: Sequence[Tensor | None]) -> list[Integers | None]:
    """Returns the tensors as arrays, by one transfer and so one wait for the device."""
    present = [tensor.long().reshape(-1) for tensor in tensors if tensor is not None]
    if not present:
        return [None] * len(tensors)
    rest = (torch.cat(present) if len(present) > 1 else present[0]).cpu().numpy()
    arrays: list[Integers | None] = []
    for tensor in tensors:
        size = 0 if tensor is None else tensor.numel()
        arrays.append(None if tensor is None else rest[:size].reshape(tensor.shape))
        rest = rest[size:]
    return arrays


def spans(mask: Integers) -> tuple[Integers, Integers]:
    """Returns the columns at which each row's real tokens start and stop."""
    real = mask != 0
    start, count = real.argmax(1), real.sum(1)
    if ((real.shape[1] - real[:, ::-1].argmax(1) != start + count) & (count > 0)).any():
        raise Unsupported("an attention mask with holes")
    return start, start + count


def pack(
    size: tuple[int, int],
    past: int,
    mask: Integers | None,
    positions: Integers,
    ids: Integers | None,
    types: Integers | None,
    *,
    cached: bool,
) -> Batch:
    """Packs [rows, columns] new tokens that follow `past` cache slots. `mask` covers both."""
    rows, columns = size
    if mask is None or mask.all():
        return _gather(sequence_table(np.full(rows, columns), past), None, positions, ids, types)
    start, stop = spans(mask)
    first_new = np.maximum(start, past)
    new = np.maximum(stop - first_new, 0)
    # Without a cache, a page offset would count padding among the rows.
    sequences = sequence_table(new, first_new - start, start if cached else 0)
    real = np.flatnonzero(mask[:, past:]) if new.min() < columns else None
    return _gather(sequences, real, positions, ids, types)


def pack_with_padding(
    mask: Integers, positions: Integers, ids: Integers | None, types: Integers | None
) -> Batch:
    """Packs every token, padding too, for a pass without a cache.

    Each row's padding goes behind its real tokens, where it attends and is not attended to.
    """
    rows, columns = mask.shape
    padding, starts = mask == 0, np.arange(0, mask.size, columns)
    sequences = sequence_table(np.full(rows, columns), page_offset=padding.sum(1))
    unpad_indices = None
    if not is_right_padded(mask):
        unpad_indices = (padding.argsort(1, kind="stable") + starts[:, None]).ravel()
    return _gather(sequences, unpad_indices, positions, ids, types)


def is_right_padded(mask: Integers) -> bool:
    real = mask != 0
    return bool((real[:, :-1] >= real[:, 1:]).all())


def _gather(
    sequences: Integers,
    unpad_indices: Integers | None,
    positions: Integers,
    ids: Integers | None,
    types: Integers | None,
) -> Batch:
    rows = len(sequences)

    def packed(array: Integers) -> Integers:
        flat = (array if len(array) == rows else array.repeat(rows, 0)).ravel()
        return flat if unpad_indices is None else flat[unpad_indices]

    return Batch(
        sequences,
        max_rows=int(sequences[:, 1].max()),
        max_position=int(positions.max()),
        positions=packed(positions),
        ids=None if ids is None else packed(ids),
        types=None if types is None else packed(types),
        unpad_indices=unpad_indices,
    )
