"""The KV caches: a dense one for `forward` and `generate`, and a paged one for the engine.

Layers with the same spec share a tensor, so that a step's bookkeeping is not per layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastinf.kernels.int8_cache import head_bytes
from fastinf.kernels.operands import DENSE_PAGE_SHIFT, KEY_TILE, describe_cache
from fastinf.model.batch import Integers
from fastinf.model.recurrent_state import RecurrentStates

# The most that unused layers may add to a page, in return for fewer page tables.
_MAX_PAGE_PADDING = 1 / 8


class KvCacheSpec(NamedTuple):
    """What one layer caches for each token, and for how long."""

    kv_heads: int
    head_dim: int
    dtype: torch.dtype  # in a paged cache, it may be int8
    window: int | None = None  # a sliding window's size; None keeps every token

    @property
    def head_size(self) -> int:
        """The elements that a head takes, with any scale."""
        return head_bytes(self.head_dim) if self.dtype == torch.int8 else self.head_dim

    @property
    def token_bytes(self) -> int:
        return 2 * self.kv_heads * self.head_size * self.dtype.itemsize

    def first_needed(self, cached: int) -> int:
        """Returns the first token that a pass may read, when `cached` tokens come before it."""
        return 0 if self.window is None else max(cached - self.window - KEY_TILE, 0)


@dataclass
class _DenseGroup:
    """The layers of a dense cache that have one spec. They hold the slots from `start` on."""

    spec: KvCacheSpec
    layers: list[int]
    start: int
    buffer: Tensor  # [2 * layers, batch, kv_heads, slots, head_dim]; a layer's keys, then values

    @property
    def stop(self) -> int:
        return self.start + self.buffer.size(3)

    def slots(self, start: int, stop: int) -> Tensor:
        """Returns a view of those among these slots that the group holds."""
        first = max(start - self.start, 0)
        return self.buffer.narrow(3, first, max(stop - self.start - first, 0))


class DenseKvCache:
    """A row of slots for each sequence, of which the first `length` are used, padding included.

    It starts with `length` slots to be filled in and room for `slots` in all. A sliding-window
    layer holds only the slots that it may still read.
    """

    states: RecurrentStates | None = None  # of any recurrent layers, with a slot for each row

    def __init__(
        self, specs: list[KvCacheSpec], batch: int, length: int, slots: int, device: torch.device
    ) -> None:
        self.specs, self.length = specs, length
        self._groups = []
        for spec, layers in _layers_by_spec(specs).items():
            start = spec.first_needed(length)
            shape = (2 * len(layers), batch, spec.kv_heads, _grown(slots - start), spec.head_dim)
            buffer = _allocate(shape, spec.dtype, device)
            self._groups.append(_DenseGroup(spec, layers, start, buffer))
        self._describe()

    def reserve(self, slots: int) -> None:
        """Makes room for `slots` in all, and frees what has slid out of a window.

        Either may move the cache, and so change `table` and `capacity`.
        """
        for group in self._groups:
            old, start = group.buffer, max(group.spec.first_needed(self.length), group.start)
            if slots > group.stop or 2 * (start - group.start) > old.size(3):
                kept = group.slots(start, self.length)
                shape = (*old.shape[:3], _grown(slots - start), old.size(4))
                group.start, group.buffer = start, _allocate(shape, old.dtype, old.device)
                group.slots(start, self.length).copy_(kept)
                self._describe()

    def zero(self, start: int, stop: int) -> None:
        """Fills these slots with zeros, in every layer that holds them."""
        for group in self._groups:
            group.slots(start, stop).zero_()

    def gather(self, origins: Tensor) -> None:
        """Makes slot s of each row b what it now is in row ``origins[b, s]``."""
        for group in self._groups:
            held = group.slots(0, self.length)
            rows = origins[None, :, None, self.length - held.size(3) :, None]
            held.copy_(held.gather(1, rows.expand_as(held)))

    def views(self, starts: Sequence[int]) -> list[Tensor]:
        """Returns each layer's keys and then its values, from its start up to `length`."""
        pairs = {}
        for group in self._groups:
            distinct = {starts[layer] for layer in group.layers}
            parts = {start: group.slots(start, self.length).unbind() for start in distinct}
            for index, layer in enumerate(group.layers):
                pairs[layer] = parts[starts[layer]][2 * index : 2 * index + 2]
        return [view for layer in range(len(starts)) for view in pairs[layer]]

    def _describe(self) -> None:
        self.capacity = min(group.stop for group in self._groups)
        self.table = np.empty((len(self.specs), 6), np.int64)  # as csrc/ops/attention.h lays out
        for group in self._groups:
            rows = _table_rows(group.buffer, DENSE_PAGE_SHIFT)
            # The kernels count from slot 0, so they get the address at which that would lie.
            rows[:, :2] -= group.start * group.spec.head_dim * group.spec.dtype.itemsize
            self.table[group.layers] = rows


class PagedKvCache:
    """A pool of equal pages, any of which can hold some tokens of one group of layers.

    `groups` has the spec of each group of `page_groups`. A sequence has a page table for each.
    """

    states: RecurrentStates | None = None  # of any recurrent layers; a batch names their slots

    def __init__(
        self, specs: list[KvCacheSpec], pages: int, page_shift: int, device: torch.device
    ) -> None:
        groups, page_size = page_groups(specs), 1 << page_shift
        self.groups = [specs[layers[0]] for layers in groups]
        widest = page_size * max(spec.kv_heads * spec.head_size for spec in specs)
        self.buffer = _allocate((2 * max(map(len, groups)), pages, widest), specs[0].dtype, device)
        self.table, self.page_shift = np.empty((len(specs), 6), np.int64), page_shift
        self.views: list[Tensor] = []  # each layer's keys and then its values, group by group
        for spec, layers in zip(self.groups, groups, strict=True):
            used = self.buffer[: 2 * len(layers), :, : page_size * spec.kv_heads * spec.head_size]
            heads = used.unflatten(2, (spec.kv_heads, page_size, spec.head_size))
            self.table[layers] = _table_rows(heads, page_shift)
            self.views += heads.unbind()

    @property
    def nbytes(self) -> int:
        states = self.states.tensors if self.states else ()
        return self.buffer.nbytes + sum(state.nbytes for state in states)

    @property
    def is_int8(self) -> bool:
        return self.buffer.dtype == torch.int8

    @staticmethod
    def page_bytes(specs: list[KvCacheSpec], page_size: int) -> int:
        """Returns the size of one page of the pool."""
        layers = max(map(len, page_groups(specs)))
        return layers * page_size * max(spec.token_bytes for spec in specs)


KvCache = DenseKvCache | PagedKvCache


def page_groups(specs: Sequence[KvCacheSpec]) -> list[list[int]]:
    """Divides a cache's layers into few groups, each of one spec and of about the same size.

    A page has room for the largest group, so a smaller one leaves part of its pages unused.
    """
    kinds = _layers_by_spec(specs).values()
    size = max(
        size
        for size in range(1, max(map(len, kinds)) + 1)
        if sum(-len(layers) % size for layers in kinds) <= _MAX_PAGE_PADDING * len(specs)
    )
    return [layers[at : at + size] for layers in kinds for at in range(0, len(layers), size)]


def _layers_by_spec(specs: Sequence[KvCacheSpec]) -> dict[KvCacheSpec, list[int]]:
    layers: dict[KvCacheSpec, list[int]] = {}
    for layer, spec in enumerate(specs):
        layers.setdefault(spec, []).append(layer)
    return layers


def _table_rows(buffer: Tensor, page_shift: int) -> Integers:
    """Returns the KV table's entries for [2 * layers, pages, kv_heads, slots, head_dim]."""
    first = describe_cache(buffer[0], buffer[1], page_shift)
    layer_bytes = 2 * (first[1] - first[0])
    rows = np.full((len(buffer) // 2, 6), first, np.int64)
    rows[:, :2] += np.arange(len(rows))[:, None] * layer_bytes
    return rows


def _grown(slots: int) -> int:
    return slots + max(slots // 4, 8)


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    # A cache outlives the call, so it must stay writable outside inference mode.
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device=device)
