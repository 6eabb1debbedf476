"""Attention by torch's SDPA, for packed sequences that have nothing cached."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fastinf.kernels.transfer import upload

# Shorter sequences are padded into batches, as a call for each would keep a GPU waiting.
_UNPADDED_ROWS = 1024


class _Call(NamedTuple):
    """The sequences of one call of SDPA, as a [sequences, length] batch."""

    size: tuple[int, int]
    tokens: slice | Tensor  # the packed token at each place; padding repeats a sequence's last
    real: tuple[Tensor, Tensor] | None  # with such a tensor: the real tokens, and their places
    key_mask: Tensor | None  # [sequences, 1, 1, length]
    has_idle_queries: bool  # some real tokens are not keys, so a causal mask is not enough


class FreshSequences:
    """The host's copy of the sequences that SDPA may attend to.

    A recording holds this object, and so follows what `load` puts in it. `rows` is the length by
    which dispatch chooses between SDPA and our own kernels.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._calls: list[_Call] | None = None

    @classmethod
    def of(cls, sequences: NDArray[np.int64]) -> "FreshSequences":
        """Returns the sequences of a `sequence_table` that has no padding."""
        fresh = cls(int(sequences[:, 1].sum()) // max(len(sequences), 1))
        fresh.load(sequences, padded=False)
        return fresh

    def load(self, sequences: NDArray[np.int64], *, padded: bool) -> None:
        """Takes a `sequence_table`, whose page offsets count right padding if it is `padded`."""
        self._sequences, self._padded, self._calls = sequences, padded, None

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, scale: float, causal: bool
    ) -> None:
        """Replaces these sequences' [tokens, heads, head_dim] queries with their results."""
        if self._calls is None:  # once for all layers
            self._calls = self._plan(q.device)
        with torch.autocast(q.device.type, enabled=False):
            for call in self._calls:
                _attend(call, q, k, v, gate, scale, causal)

    def _plan(self, device: torch.device) -> list[_Call]:
        first, rows, _, padding = self._sequences[self._sequences[:, 1] > 0].T
        keys = rows - padding if self._padded else rows
        # Lengths within a power of two share a call, so padding at most doubles one.
        classes = np.where(rows < _UNPADDED_ROWS, np.frexp(rows - 1)[1], rows)
        members = (classes == each for each in np.unique(classes))
        return [_plan_call(first[m], rows[m], keys[m], device) for m in members]


def _plan_call(
    first: NDArray[np.int64], rows: NDArray[np.int64], keys: NDArray[np.int64], device: torch.device
) -> _Call:
    on_device = partial(upload, device=device)
    size = len(rows), int(rows.max())
    columns = np.arange(size[1])
    mask = on_device(columns < keys[:, None, None, None]) if keys.min() < size[1] else None
    call = partial(_Call, size, key_mask=mask, has_idle_queries=bool((keys < rows).any()))
    if rows.min() == size[1] and (np.diff(first) == size[1]).all():
        return call(slice(int(first[0]), int(first[-1]) + size[1]), None)
    tokens = (first[:, None] + np.minimum(columns, rows[:, None] - 1)).ravel()
    places = np.flatnonzero(columns < rows[:, None])
    return call(on_device(tokens), (on_device(tokens[places]), on_device(places)))


def _attend(
    call: _Call, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, scale: float, causal: bool
) -> None:
    # A copy of the values, as SDPA's fast kernels need aligned rows.
    values = v[call.tokens]
    values = values if call.real else values.clone(memory_format=torch.contiguous_format)
    queries, keys = q[call.tokens], k[call.tokens]
    # Only SDPA's unfused code takes grouped heads in float32, or with a mask.
    if (group := q.size(1) // k.size(1)) > 1 and (
        q.dtype == torch.float32 or call.key_mask is not None
    ):
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    mask = None if causal else call.key_mask
    if causal and call.has_idle_queries and call.key_mask is not None:
        mask, causal = call.key_mask.expand(-1, -1, call.size[1], -1).tril(), False
    query, key, value = (x.unflatten(0, call.size).transpose(1, 2) for x in (queries, keys, values))
    grouped = key.size(1) < query.size(1)
    out = scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=grouped
    )
    out = out.transpose(1, 2).flatten(0, 1)
    if gate is not None:
        out = out * gate[call.tokens].sigmoid().flatten(1, 2)
    if call.real:
        q.index_copy_(0, call.real[0], out.index_select(0, call.real[1]))
    else:
        queries.copy_(out)
