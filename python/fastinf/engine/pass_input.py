"""A pass over the paged cache as flat integer arrays, which rank 0 can send to the others."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from fastinf.engine.pages import Chunk
from fastinf.kernels.operands import sequence_table
from fastinf.model.batch import Batch, Integers

_NONE = np.empty(0, np.int64)


class PassInput(NamedTuple):
    """The arrays of one pass. Those that a model has no use for are empty."""

    ids: Integers = _NONE
    sizes: Integers = _NONE  # this and the next four have an item for each sequence
    cached: Integers = _NONE
    page_counts: Integers = _NONE
    slots: Integers = _NONE  # of recurrent states
    adapters: Integers = _NONE  # indices in the engine's set
    pages: Integers = _NONE  # each sequence's, end to end
    logits_indices: Integers = _NONE  # empty for each sequence's last token
    source_sizes: Integers = _NONE  # of an encoder's prompts
    source_ids: Integers = _NONE  # of the prompts whose sequences start with this pass
    source_pages: Integers = _NONE

    @classmethod
    def of(cls, chunks: list[Chunk], logits_indices: list[int] | None) -> "PassInput":
        """Gathers the chunks' tokens and pages. It leaves out the adapters."""
        sequences, sizes = zip(*chunks, strict=True)
        ids: list[int] = []
        for sequence, size in chunks:
            ids += sequence.tokens[sequence.cached : sequence.cached + size]
        pages = [sequence.pages for sequence in sequences]
        inputs = cls(
            np.array(ids),
            np.array(sizes),
            np.array([sequence.cached for sequence in sequences]),
            np.array(list(map(len, pages))),
            _NONE if sequences[0].slot is None else np.array([each.slot for each in sequences]),
            pages=np.frombuffer(b"".join(pages), np.int64),
            logits_indices=np.array(logits_indices) if logits_indices else _NONE,
        )
        if not sequences[0].source:
            return inputs
        starting = (sequence.source for sequence in sequences if not sequence.cached)
        return inputs._replace(
            source_sizes=np.array([len(sequence.source) for sequence in sequences]),
            source_ids=np.fromiter(chain.from_iterable(starting), np.int64),
            source_pages=np.concatenate([sequence.source_pages for sequence in sequences]),
        )

    def batch(self, groups: int) -> Batch:
        """Returns the decoder's batch, for a cache whose blocks have so many pages."""
        sizes, cached, tokens = self.sizes, self.cached, len(self.ids)
        sequences, indices = sequence_table(sizes, cached), self.logits_indices
        positions, first = cached, sequences[:, 0]
        if tokens > len(sizes):
            positions = np.arange(tokens) + (cached - first).repeat(sizes)
            indices = indices if len(indices) else first + sizes - 1
        is_all = not len(indices) or (len(indices) == tokens and (np.diff(indices) == 1).all())
        # A page that a window has left behind is negative, and is never read.
        table = padded_rows(np.maximum(self.pages, 0), self.page_counts)
        return Batch(
            sequences,
            max_rows=int(sizes.max()) if tokens > len(sizes) else 1,
            max_position=int(positions.max()),
            positions=positions,
            ids=self.ids,
            page_tables=table.reshape(len(table), -1, groups).transpose(2, 0, 1),
            state_slots=self.slots,
            logits_indices=None if is_all else indices,
        )


def padded_rows(values: Integers, counts: Integers) -> Integers:
    """Returns rows of these lengths, which lie end to end in `values`, padded with zeros."""
    width = int(counts.max())
    if len(values) == len(counts) * width:
        return values.reshape(len(counts), width)
    table = np.zeros((len(counts), width), np.int64)
    table[np.arange(width) < counts[:, None]] = values
    return table
