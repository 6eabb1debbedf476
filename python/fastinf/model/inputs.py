"""A pass's integer inputs, in one tensor on the device, so that one copy uploads them all."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from fastinf.kernels.operands import KvTable, StateTable
from fastinf.kernels.sdpa import FreshSequences
from fastinf.kernels.transfer import staging_for, upload
from fastinf.model.adapters import TokenAdapters
from fastinf.model.batch import Batch
from fastinf.model.kv_cache import KvCache
from fastinf.model.shape import Members, Shape
from fastinf.model.stack import Stack


class Inputs:
    """The device's copy of a `Batch` and of its cache's table.

    Each attention group has a run of slots in the tables of sequences. Spare slots are idle.
    """

    def __init__(self, shape: Shape, stack: Stack) -> None:
        self._shape, self._stack = shape, stack
        page_tables = 1 if shape.beams else len(stack.page_groups) if shape.pages else 0
        self._pages_shape = (page_tables, shape.sequences, shape.pages + shape.pages % 2)
        self._has_slots = bool(shape.pages and stack.state_specs and not shape.beams)
        # In int64 words, of which the int32 tables take half as many.
        sizes = [
            2 * shape.sequences,
            6 * len(stack.cache_specs) * shape.cached,
            4 * shape.tokens,
            shape.num_logits,
            page_tables * shape.sequences * self._pages_shape[2] // 2,
            2 * len(stack.state_specs) * shape.cached,
            (shape.sequences + 1) // 2 * self._has_slots,
            (shape.tokens + shape.num_logits) * bool(shape.adapters),
        ]
        self._split = itemgetter(*_spans(sizes))
        self._whole = torch.empty(sum(sizes), dtype=torch.int64, device=stack.device)
        self.nbytes = self._whole.nbytes
        *parts, self._states, self._state_slots, self._adapters = self._whole.split(sizes)
        sequences, self._cache, per_token, self.logits_indices, self._page_tables = parts
        self.sequences = sequences.view(torch.int32).view(-1, 4)
        self.ids, self.positions, self.types, self.unpad_indices = per_token.view(4, -1).unbind()
        self._slots = _spans([group.sequences for group in shape.groups])
        self._fresh = [FreshSequences(g.max_rows) if g.sdpa else None for g in shape.groups]

    def load(self, batch: Batch, cache: KvCache | None, members: Sequence[Members]) -> None:
        """Uploads a batch, whose sequences attend in the groups that `members` gives."""
        staged = staging_for(self._whole)
        host = staged.numpy()
        host.fill(0)
        sequences, table, per_token, logits, pages, states, slots, adapters = self._split(host)
        for (group, indices), span, fresh in zip(members, self._slots, self._fresh, strict=True):
            used, rows = slice(span.start, span.start + group.sequences), batch.sequences[indices]
            sequences.view(np.int32).reshape(-1, 4)[used] = rows
            if batch.page_tables is not None:
                tables = pages.view(np.int32).reshape(self._pages_shape)
                tables[:, used, : batch.page_tables.shape[2]] = batch.page_tables[:, indices]
            if self._has_slots:
                assert batch.state_slots is not None
                slots.view(np.int32)[used] = batch.state_slots[indices]
            if fresh:
                fresh.load(rows, padded=cache is None)
        if cache:
            table[:] = cache.table.ravel()
        if len(states):
            assert cache and cache.states
            states[:] = cache.states.table
        columns = (batch.ids, batch.positions, batch.types, batch.unpad_indices)
        for row, values in zip(per_token.reshape(4, -1), columns, strict=True):
            if values is not None:
                row[: len(values)] = values
        if batch.logits_indices is not None:
            logits[: len(batch.logits_indices)] = batch.logits_indices
        if len(adapters) and batch.adapter_indices is not None:
            by_token = batch.adapter_indices.repeat(batch.sequences[:, 1])
            adapters[: len(by_token)] = by_token
            adapters[self._shape.tokens :] = adapters[logits]
        self._whole.copy_(staged, non_blocking=True)
        if batch.device_ids is not None:
            self.ids[: batch.device_ids.size(0)].copy_(batch.device_ids)

    @property
    def origins(self) -> Tensor:
        """For beams, [sequences, tokens]: the row of the cache that holds each token."""
        return self._page_tables.view(torch.int32).view(self._pages_shape[1:])

    def adapters(self, *, kept: bool = False) -> TokenAdapters | None:
        """Returns the adapter of every token, or of those `kept` for their logits."""
        if not (among := self._shape.adapters):
            return None
        return TokenAdapters(among, self._adapters.tensor_split([self._shape.tokens])[kept])

    def follow(self, cache: KvCache) -> None:
        """Uploads the table of a cache that has moved."""
        self._cache.copy_(upload(cache.table.ravel(), self._cache.device))

    def state_tables(self) -> dict[object, StateTable]:
        """Returns the table of each recurrent sublayer."""
        shape, parts = self._shape, self._stack.recurrent_sublayers
        if not parts:
            return {}
        states = self._states.view(-1, 2).unbind() if shape.cached else [None] * len(parts)
        slots = self._state_slots.view(torch.int32)[: shape.sequences] if self._has_slots else None
        return {
            part: StateTable(self.sequences, shape.max_rows, own, slots)
            for part, own in zip(parts, states, strict=True)
        }

    def kv_tables(self) -> list[list[KvTable]]:
        """Returns, for each layer of the cache, a table for each launch of its attention."""
        shape, specs = self._shape, self._stack.cache_specs
        caches = self._cache.view(-1, 6).unbind() if shape.cached else [None] * len(specs)
        page_tables: dict[int, Tensor] = {}
        if shape.beams:
            page_tables = dict.fromkeys(range(len(specs)), self.origins)
        elif shape.pages:
            by_group = self._page_tables.view(torch.int32).view(self._pages_shape)
            for layers, table in zip(self._stack.page_groups, by_group, strict=True):
                page_tables |= dict.fromkeys(layers, table)
        tables: list[list[KvTable]] = [[] for _ in specs]
        for group, span, fresh in zip(shape.groups, self._slots, self._fresh, strict=True):
            if not group.sequences:
                continue
            sequences = self.sequences[span]
            for layer, (spec, cache) in enumerate(zip(specs, caches, strict=True)):
                aligned = spec.head_dim * spec.dtype.itemsize % 16 == 0
                pages = page_tables[layer][span] if shape.pages else None
                table = KvTable(
                    sequences,
                    group.max_rows,
                    cache,
                    aligned,
                    pages,
                    fresh,
                    shape.beams,
                    cache_int8=shape.int8_cache,
                )
                tables[layer].append(table)
        return tables


def _spans(sizes: Sequence[int]) -> list[slice]:
    """Returns the places of parts of these sizes that lie end to end."""
    return list(starmap(slice, pairwise(accumulate(sizes, initial=0))))
