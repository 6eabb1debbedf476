"""Checks a caller's lengths and KV cache on the host, and builds the `KvTable` for them."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastinf.kernels.checks import expect_plain, expect_tensor
from fastinf.kernels.operands import (
    DENSE_PAGE_SHIFT,
    MAX_KEYS,
    KvTable,
    describe_cache,
    is_aligned,
    sequence_table,
)
from fastinf.kernels.sdpa import FreshSequences

Integers = Sequence[int] | Tensor

MIN_PAGE_SIZE = 16
MAX_ENTRIES = 1 << 26  # of lengths or a page table, which are read into Python lists


class KvCache(NamedTuple):
    """The keys and values of earlier tokens, to which attention appends the new ones in place.

    Without a page table, sequence s lies in page s. With one, its token i lies in page
    ``page_table[s][i // slots]``, and `slots` is a power of two from 16.
    """

    keys: Tensor  # [pages, kv_heads, slots, head_dim]
    values: Tensor  # of the same shape and strides
    lengths: Integers  # the tokens that each sequence already has here
    page_table: Sequence[Integers] | Tensor | None = None


def read_lengths(
    lengths: Integers | None, cache: KvCache | None, tokens: int
) -> tuple[list[int], list[int]]:
    """Returns each sequence's count of new tokens, and of cached ones."""
    rows = [tokens] if lengths is None else _counts("lengths", lengths)
    if sum(rows) != tokens:
        raise ValueError(f"attention: lengths sum to {sum(rows)}, but q has {tokens} tokens")
    if cache is None:
        return rows, [0] * len(rows)
    cached = _counts("cache.lengths", cache.lengths)
    _expect_one_each("cache.lengths", "entries", len(cached), len(rows))
    return rows, cached


def token_indices(rows: list[int], cached: list[int]) -> Tensor:
    """Returns each new token's index in its sequence, as a CPU tensor."""
    spans = zip(rows or [0], cached or [0], strict=True)
    return torch.cat([torch.arange(old, old + new, device="cpu") for new, old in spans])


def build_table(k: Tensor, rows: list[int], cached: list[int], cache: KvCache | None) -> KvTable:
    """Returns the table for appending `k`. Raises if a kernel would step outside the cache."""
    stored = () if cache is None else _locate(cache, k, rows, cached)
    on_host = sequence_table(rows, cached)
    sequences = torch.tensor(on_host, dtype=torch.int32, device=k.device)
    table = KvTable(sequences, max(rows, default=0), *stored)
    return table if any(cached) else table._replace(fresh=FreshSequences.of(on_host))


def _locate(cache: KvCache, k: Tensor, rows: list[int], cached: list[int]) -> tuple[Any, ...]:
    """Checks the cache, and returns the table's `cache`, `cache_aligned` and `pages`."""
    _check_storage(cache, k)
    page_shift, pages = DENSE_PAGE_SHIFT, None
    if cache.page_table is None:
        _expect_one_each("a cache without a page table", "pages", len(cache.keys), len(rows))
        for sequence, (new, old) in enumerate(zip(rows, cached, strict=True)):
            _expect_room(sequence, new, old, cache.keys.size(2))
    else:
        used = _pages_in_use(cache.keys, cache.page_table, rows, cached)
        pages = torch.tensor(used or [[]], dtype=torch.int32, device=k.device)[: len(rows)]
        page_shift = cache.keys.size(2).bit_length() - 1
    entry = torch.tensor(describe_cache(cache.keys, cache.values, page_shift), device=k.device)
    return entry, is_aligned(cache.keys, cache.values), pages


def _check_storage(cache: KvCache, k: Tensor) -> None:
    keys, values = cache.keys, cache.values
    for name, tensor in (("cache.keys", keys), ("cache.values", values)):
        subject = f"attention: {name}"
        expect_tensor("attention", name, tensor)
        if tensor.dtype != k.dtype:
            raise TypeError(f"{subject} has dtype {tensor.dtype}, expected {k.dtype}")
        if tensor.device != k.device:
            raise ValueError(f"{subject} is on {tensor.device}, expected {k.device}")
        if tensor.dim() != 4 or tensor.shape[1::2] != k.shape[1:]:
            raise ValueError(
                f"{subject} has shape {list(tensor.shape)}, "
                f"expected [pages, {k.size(1)}, slots, {k.size(2)}]"
            )
    if (keys.shape, keys.stride()) != (values.shape, values.stride()):
        raise ValueError(
            f"attention: cache.values has shape {list(values.shape)} and strides "
            f"{values.stride()}, expected those of cache.keys: {list(keys.shape)}, {keys.stride()}"
        )
    if keys.numel() == 0:
        return
    if keys.size(3) > 1 and keys.stride(3) != 1:
        raise ValueError(
            f"attention: the cache has stride {keys.stride(3)} in its last dimension, expected 1"
        )
    if _share_memory(keys, values):
        raise ValueError(
            "attention: slots of the cache share memory: give keys and values their own, "
            "and clone an expanded tensor"
        )


def _share_memory(keys: Tensor, values: Tensor) -> bool:
    """Returns whether two elements may share an address. The tensors have equal strides."""
    dims = sorted(dim for dim in zip(keys.stride(), keys.shape, strict=True) if dim[1] > 1)
    extent = 1
    for stride, size in dims:
        if stride < extent:
            return True
        extent += stride * (size - 1)
    # They overlap if the gap between their addresses is a sum of strides. Each stride exceeds the
    # span of all smaller ones, so only its two multiples nearest to the gap can be in that sum.
    gaps = {abs(keys.data_ptr() - values.data_ptr()) // keys.itemsize}
    for stride, size in reversed(dims):
        gaps = {
            abs(gap - steps * stride)
            for gap in gaps
            for steps in (gap // stride, gap // stride + 1)
            if steps < size
        }
    return 0 in gaps


def _pages_in_use(
    keys: Tensor, page_table: Sequence[Integers] | Tensor, rows: list[int], cached: list[int]
) -> list[list[int]]:
    """Checks the page table, and returns the pages that hold tokens, in rows padded with zeros."""
    page_count, _, slots, _ = keys.shape
    if not MIN_PAGE_SIZE <= slots <= MAX_KEYS or slots & (slots - 1):
        raise ValueError(
            f"attention: pages have {slots} slots, expected a power of two from {MIN_PAGE_SIZE}"
        )
    lists = _listed("cache.page_table", page_table, lambda row: row)
    _expect_one_each("cache.page_table", "rows", len(lists), len(rows))
    used, written = [], []
    for sequence, (listed, new, old) in enumerate(zip(lists, rows, cached, strict=True)):
        name = f"cache.page_table[{sequence}]"
        pages = _listed(name, listed)[: -(-(old + new) // slots)]
        _expect_room(sequence, new, old, len(pages) * slots)
        for page in pages:
            if not 0 <= page < page_count:
                raise ValueError(
                    f"attention: {name} names page {page}, but the cache has {page_count} pages"
                )
        used.append(pages)
        written += pages[old // slots :] if new else []
    users = Counter(page for pages in used for page in pages)
    for page in written:
        if users[page] > 1:
            raise ValueError(
                f"attention: page {page} takes new tokens but is listed {users[page]} times: "
                "only full pages may be shared"
            )
    width = max(map(len, used), default=0)
    return [pages + [0] * (width - len(pages)) for pages in used]


def _expect_room(sequence: int, new: int, old: int, slots: int) -> None:
    if old + new > min(slots, MAX_KEYS):
        raise ValueError(
            f"attention: sequence {sequence} has {old} cached and {new} new tokens, "
            f"but room for {min(slots, MAX_KEYS)}"
        )


def _expect_one_each(name: str, unit: str, found: int, sequences: int) -> None:
    if found != sequences:
        raise ValueError(
            f"attention: {name} has {found} {unit}, expected one for each of {sequences} sequences"
        )


def _counts(name: str, values: Integers) -> list[int]:
    counts = _listed(name, values)
    if min(counts, default=0) < 0:
        raise ValueError(f"attention: {name} holds {min(counts)}, expected counts >= 0")
    return counts


def _listed(name: str, values: Any, convert: Callable[[Any], Any] = operator.index) -> list[Any]:
    """Returns a tensor's or an iterable's entries as a list; by default they must be integers."""
    if isinstance(values, Tensor):
        expect_plain("attention", name, values)
        if values.is_meta:
            raise ValueError(f"attention: {name} is on meta, expected a tensor that has values")
        count = math.prod(max(size, 1) for size in values.shape)
    else:
        try:
            count = operator.length_hint(values)
        except OverflowError:
            count = MAX_ENTRIES + 1
    if count > MAX_ENTRIES:
        raise ValueError(f"attention: {name} has more entries than the limit of 2^26")
    try:
        return list(map(convert, values.tolist() if isinstance(values, Tensor) else values))
    except TypeError as error:
        raise TypeError(f"attention: {name} must be a list of integers ({error})") from None
