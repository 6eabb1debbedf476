"""The shape of a pass, which follows from its batch, and the buckets that shapes are rounded to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastinf.model.adapters import AdapterSet
from fastinf.model.batch import Batch, Integers
from fastinf.model.kv_cache import KvCache, PagedKvCache

# Page tables come in a few widths, so that a recording lasts while its sequences grow.
_MIN_PAGE_COLUMNS = 64
# Attention's idle blocks exit at once, so a bucket's bounds on rows and sequences may be generous.
SHORT_ROWS = 64  # the most new tokens for which blocks still share out a long cache
FEW_PROMPTS = 8
FEW_DECODES = 16


class AttentionGroup(NamedTuple):
    """Sequences that attend in one launch. Both counts are upper bounds."""

    sequences: int
    max_rows: int  # new tokens in one sequence
    sdpa: bool = False  # none has a past, and they are long enough for torch's SDPA


class Shape(NamedTuple):
    """All that a pass's launches depend on. Every count but `fan_out` is an upper bound."""

    tokens: int
    groups: tuple[AttentionGroup, ...]
    cached: bool
    typed: bool = False  # the tokens have type ids
    embedded: bool = False  # the tokens arrive as embeddings
    pages: int = 0  # in a row of a page table; 0 for a dense cache
    num_logits: int = 0  # tokens that get an output; 0 for all
    beams: bool = False  # `pages` is then the width of `Inputs.origins`, over a dense cache
    cross_pages: int = 0  # as `pages`, for cross-attention
    fan_out: int = 1  # so many adjacent sequences share a source of cross-attention
    int8_cache: bool = False
    adapters: AdapterSet | None = None

    @property
    def sequences(self) -> int:
        return sum(group.sequences for group in self.groups)

    @property
    def max_rows(self) -> int:
        return max(group.max_rows for group in self.groups)


class Members(NamedTuple):
    """An attention group of one batch, and which of the batch's sequences are in it."""

    group: AttentionGroup
    indices: Integers | slice = slice(None)


def group_sequences(batch: Batch, sdpa_rows: float) -> list[Members]:
    """Divides a batch among launches of attention. From `sdpa_rows` on, fresh prompts go to SDPA.

    A launch has blocks for the longest of its sequences, in each of them. So a paged batch is
    divided into single tokens, its longest prompts and the other prompts. In any other batch a
    sequence's index is also its row of the cache, so all stay together.
    """
    count, rows, cached = len(batch.sequences), batch.sequences[:, 1], batch.sequences[:, 2]
    if batch.max_rows == 1:
        return [Members(AttentionGroup(count, 1))]
    if batch.page_tables is None:
        sdpa = len(batch.positions) >= count * sdpa_rows and not cached.any()
        return [Members(AttentionGroup(count, batch.max_rows, sdpa))]

    def members(indices: Integers, *, sdpa: bool = False) -> Members:
        return Members(
            AttentionGroup(len(indices), int(rows[indices].max(initial=1)), sdpa), indices
        )

    decodes, prompts = (rows == 1).nonzero()[0], (rows > 1).nonzero()[0]
    fresh = prompts[:0]
    if batch.max_rows >= sdpa_rows:
        is_fresh = (rows[prompts] >= sdpa_rows) & (cached[prompts] == 0)
        fresh, prompts = prompts[is_fresh], prompts[~is_fresh]
    parts = [prompts]
    if len(prompts) > FEW_PROMPTS and batch.max_rows > SHORT_ROWS:
        parts = np.split(prompts[np.argsort(-rows[prompts], kind="stable")], [FEW_PROMPTS])
    groups = [members(decodes), *(members(part) for part in parts if len(part))]
    return [*groups, members(fresh, sdpa=True)] if len(fresh) else groups


def shape_of(batch: Batch, cache: KvCache | None, members: Sequence[Members]) -> Shape:
    """Returns the smallest shape that holds a batch, but for the widths of its page tables."""
    cross, pages = batch.cross, batch.beam_tokens
    if batch.page_tables is not None:
        pages = page_columns(batch.page_tables.shape[2])
    return Shape(
        len(batch.positions),
        tuple([group for group, _ in members]),
        cached=cache is not None,
        typed=batch.types is not None,
        embedded=batch.embeds is not None,
        pages=pages,
        num_logits=0 if batch.logits_indices is None else len(batch.logits_indices),
        beams=batch.beam_tokens > 0,
        cross_pages=page_columns(cross.pages.shape[1]) if cross and cross.pages is not None else 0,
        fan_out=cross.fan_out if cross else 1,
        int8_cache=isinstance(cache, PagedKvCache) and cache.is_int8,
        adapters=batch.adapters,
    )


def bucket(shape: Shape) -> Shape:
    """Rounds a shape up to one of a few, so that batches of mixed lengths share recordings."""
    tokens, is_mixed = round_tokens(shape.tokens), len(shape.groups) > 1
    groups = []
    for sequences, max_rows, sdpa in shape.groups:
        if not sequences and shape.max_rows <= SHORT_ROWS:
            pass  # in a short pass, even an idle launch shows
        elif max_rows == 1:
            sequences = (
                _round_by(sequences, FEW_DECODES, 16) if is_mixed else round_tokens(sequences)
            )
        elif is_mixed and max_rows > SHORT_ROWS and sequences <= FEW_PROMPTS:
            sequences, max_rows = FEW_PROMPTS, tokens
        else:
            # With a cache, idle sequences would take the place of splits of the keys.
            sequences = _round_by(sequences, 1 if shape.cached else FEW_PROMPTS, 2)
            max_rows = min(_round_by(max_rows, SHORT_ROWS, 2), tokens)
        sequences = min(sequences, tokens) if is_mixed else sequences
        groups.append(AttentionGroup(sequences, max_rows, sdpa))
    # Reading the head's weights takes as long as its arithmetic for a few hundred tokens.
    num_logits = shape.num_logits
    if num_logits:
        slots = sum(group.sequences for group in groups) if is_mixed else 0
        num_logits = round_tokens(max(num_logits, min(slots, tokens)))
    return shape._replace(tokens=tokens, groups=tuple(groups), num_logits=num_logits)


def round_tokens(count: int) -> int:
    """Rounds up to 1, 2, 4, 8, a multiple of 16 or, past 128, of 64, in 8 steps to double."""
    if count <= 16:
        return _round_by(count, 1, 2)
    step = 16 if count <= 128 else max(64, _round_by(count, 1, 2) // 16)
    return -(-count // step) * step


def page_columns(pages: int) -> int:
    """Returns the width of the page table for sequences of up to so many pages."""
    return _round_by(pages, _MIN_PAGE_COLUMNS, 4)


def _round_by(count: int, least: int, factor: int) -> int:
    """Returns the first of `least`, `least * factor`, ... that is at least `count`."""
    while least < count:
        least *= factor
    return least
