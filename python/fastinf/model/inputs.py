"""A pass's integer inputs, in one tensor on the device, so that one copy uploads them all."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastinf.kernels.operands import KvTable, StateTable
from fastinf.model.adapters import AdapterSet, TokenAdapters
from fastinf.model.batch import Batch
from fastinf.model.kv_cache import KvCache
from fastinf.model.stack import Stack


class Shape(NamedTuple):
    """All that a pass's launches depend on. Every count but `num_decodes` is an upper bound."""

    tokens: int
    sequences: int
    max_rows: int  # new tokens in one sequence
    cached: bool
    typed: bool = False  # the tokens have type ids
    embedded: bool = False  # the tokens arrive as embeddings
    pages: int = 0  # in a row of a page table; 0 for a dense cache
    num_logits: int = 0  # tokens that get an output; 0 for all
    num_decodes: int = 0  # leading sequences of one token, which attend in a launch of their own
    beams: bool = False  # `pages` is then the width of `Inputs.origins`, over a dense cache
    cross_pages: int = 0  # as `pages`, for cross-attention
    fan_out: int = 1  # exactly so many adjacent sequences share a source of cross-attention
    int8_cache: bool = False
    adapters: AdapterSet | None = None


class Inputs:
    """The device's copy of a `Batch` and of its cache's table."""

    def __init__(self, shape: Shape, stack: Stack) -> None:
        self._shape, self._stack = shape, stack
        page_tables = 1 if shape.beams else len(stack.page_groups) if shape.pages else 0
        self._pages_shape = (page_tables, shape.sequences, shape.pages + shape.pages % 2)
        self._has_slots = bool(shape.pages and stack.state_specs and not shape.beams)
        # In int64 words, of which the int32 tables take half as many.
        self._sizes = [
            2 * shape.sequences,
            6 * len(stack.cache_specs) * shape.cached,
            4 * shape.tokens,
            shape.num_logits,
            page_tables * shape.sequences * self._pages_shape[2] // 2,
            2 * len(stack.state_specs) * shape.cached,
            (shape.sequences + 1) // 2 * self._has_slots,
            (shape.tokens + shape.num_logits) * bool(shape.adapters),
        ]
        self._whole = torch.empty(sum(self._sizes), dtype=torch.int64, device=stack.device)
        self.nbytes = self._whole.nbytes
        *parts, self._states, self._state_slots, self._adapters = self._whole.split(self._sizes)
        sequences, self._cache, per_token, self.logits_indices, self._page_tables = parts
        self.sequences = sequences.view(torch.int32).view(-1, 4)
        self.ids, self.positions, self.types, self.unpad_indices = per_token.view(4, -1).unbind()
        self._fresh_rows: list[int] = []

    def load(self, batch: Batch, cache: KvCache | None) -> None:
        """Uploads a batch. If the shape has room for more sequences, those are left idle."""
        host = np.zeros(len(self._whole), np.int64)
        *parts, states, slots, adapters = np.split(host, np.cumsum(self._sizes[:-1]))
        sequences, table, per_token, logits, pages = parts
        sequences.view(np.int32)[: batch.sequences.size] = batch.sequences.ravel()
        if cache:
            table[:] = cache.table.ravel()
        if len(states):
            assert cache and cache.states
            states[:] = cache.states.table
        if len(slots):
            assert batch.state_slots is not None
            slots.view(np.int32)[: len(batch.state_slots)] = batch.state_slots
        columns = (batch.ids, batch.positions, batch.types, batch.unpad_indices)
        for row, values in zip(per_token.reshape(4, -1), columns, strict=True):
            if values is not None:
                row[: len(values)] = values
        if len(logits) and batch.logits_indices is not None:
            logits[: len(batch.logits_indices)] = batch.logits_indices
        if len(adapters) and batch.adapter_indices is not None:
            by_token = batch.adapter_indices.repeat(batch.sequences[:, 1])
            adapters[: len(by_token)] = by_token
            adapters[self._shape.tokens :] = adapters[logits]
        if batch.page_tables is not None:
            _, count, width = batch.page_tables.shape
            pages.view(np.int32).reshape(self._pages_shape)[:, :count, :width] = batch.page_tables
        _upload(self._whole, host)
        if batch.device_ids is not None:
            self.ids[: len(batch.device_ids)] = batch.device_ids
        _, rows, cached, offsets = batch.sequences.T
        has_padding = cache is None and offsets.any()  # to which torch's SDPA would attend
        is_fresh = not (cached.any() or has_padding or self._shape.num_decodes)
        self._fresh_rows = rows.tolist() if is_fresh else []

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
        _upload(self._cache, cache.table.ravel())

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
        launches = [(slice(shape.num_decodes), 1)] if shape.num_decodes else []
        launches.append((slice(shape.num_decodes, None), shape.max_rows))
        caches = self._cache.view(-1, 6).unbind() if shape.cached else [None] * len(specs)
        page_tables: dict[int, Tensor] = {}
        if shape.beams:
            page_tables = dict.fromkeys(range(len(specs)), self.origins)
        elif shape.pages:
            by_group = self._page_tables.view(torch.int32).view(self._pages_shape)
            for layers, table in zip(self._stack.page_groups, by_group, strict=True):
                page_tables |= dict.fromkeys(layers, table)
        fresh_rows = () if shape.int8_cache else self._fresh_rows  # SDPA would not see the codes
        tables: list[list[KvTable]] = [[] for _ in specs]
        for span, max_rows in launches:
            sequences = self.sequences[span]
            for layer, (spec, cache) in enumerate(zip(specs, caches, strict=True)):
                aligned = spec.head_dim * spec.dtype.itemsize % 16 == 0
                pages = page_tables[layer][span] if shape.pages else None
                table = KvTable(
                    sequences,
                    max_rows,
                    cache,
                    aligned,
                    pages,
                    fresh_rows,
                    shape.beams,
                    cache_int8=shape.int8_cache,
                )
                tables[layer].append(table)
        return tables


def _upload(target: Tensor, host: np.ndarray) -> None:
    # CUDA stages pageable memory before the call returns, so `host` may go at once.
    target.copy_(torch.from_numpy(host), non_blocking=True)
