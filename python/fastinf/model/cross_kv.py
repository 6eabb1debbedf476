"""The keys and values that a decoder's cross-attention reads, and a pass's tables for them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastinf.kernels.operands import DENSE_PAGE_SHIFT, KvTable, describe_cache, sequence_table
from fastinf.kernels.transfer import staging_for


@dataclass(frozen=True)
class CrossKvCache:
    """An encoder's output as each layer's keys and values. It is computed once, and only read.

    A source is one row of that output. The kernels read it once for all the sequences that share
    it, such as the beams of a search.
    """

    tensors: list[Tensor]  # a layer's keys, then its values: [sources, heads, slots, head_dim]
    starts: NDArray[np.int64]  # [sources]: the first slot that is not padding
    lengths: NDArray[np.int64]  # [sources]
    fan_out: int = 1  # this many adjacent sequences share a source
    # With these, [sources, any], `tensors` are the engine's pages, and not a row for each source.
    pages: NDArray[np.int64] | None = None
    page_shift: int = DENSE_PAGE_SHIFT

    @cached_property
    def table(self) -> NDArray[np.int64]:
        """Each layer's entry in the KV table, as csrc/ops/attention.h lays it out."""
        pairs = zip(self.tensors[::2], self.tensors[1::2], strict=True)
        return np.array([describe_cache(*pair, self.page_shift) for pair in pairs], np.int64)


class CrossInputs:
    """The device's copy of where a pass finds its sources, so that a recording serves any."""

    def __init__(
        self, layers: int, sources: int, max_rows: int, pages: int, device: torch.device
    ) -> None:
        sizes = [6 * layers, 2 * sources, sources * pages // 2]  # `pages` is even
        self._whole = torch.empty(sum(sizes), dtype=torch.int64, device=device)
        caches, sequences, tables = self._whole.split(sizes)
        self._pages = tables.view(torch.int32).view(sources, pages) if pages else None
        self._caches, self._sequences = caches.view(-1, 6), sequences.view(torch.int32).view(-1, 4)
        self._max_rows = max_rows

    def load(self, cross: CrossKvCache, new_tokens: NDArray[np.int64]) -> None:
        """Uploads the tables for sequences with so many `new_tokens`. Spare sources are idle."""
        rows = new_tokens.reshape(-1, cross.fan_out).sum(1)
        used = slice(len(rows))
        # Attention that appends nothing still counts a sequence's rows among its keys.
        sequences = sequence_table(rows, cross.lengths[used] - rows, cross.starts[used])
        staged = staging_for(self._whole)
        host = staged.numpy()
        host.fill(0)
        host[: cross.table.size] = cross.table.ravel()
        host[cross.table.size :].view(np.int32)[: sequences.size] = sequences.ravel()
        if self._pages is not None and cross.pages is not None:
            tables = host.view(np.int32)[-self._pages.numel() :].reshape(self._pages.shape)
            tables[used, : cross.pages.shape[1]] = cross.pages
        self._whole.copy_(staged, non_blocking=True)

    def kv_table(self, layer: int, head_bytes: int) -> KvTable:
        """Returns the table of the `layer`-th cross-attention. Heads are aligned if they can be."""
        cache, aligned = self._caches[layer], head_bytes % 16 == 0
        return KvTable(self._sequences, self._max_rows, cache, aligned, self._pages)
