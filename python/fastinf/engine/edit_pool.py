"""Keeps the running sequences' penalties and biases on the device from one step to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fastinf.kernels.sampling import EDIT, EDIT_WORDS, ScoreEdits, upload_words
from fastinf.kernels.transfer import upload

_SPARE_ENTRIES = 64  # the least room that a sequence gets for tokens to come
_MIN_ENTRIES = 1 << 12


@dataclass(slots=True)
class _Span:
    """The rows of the pool that mirror one `ScoreEdits`."""

    first: int
    capacity: int
    changes: int  # how many of its logged changes have been uploaded


class EditPool:
    """Mirrors `ScoreEdits` in one tensor, so that a step uploads only the entries that changed.

    Spans are taken from the end and never freed. When the tensor is full, a new one replaces it, of
    twice the size that the step needs, and each sequence is uploaded again when it is next sampled.
    """

    def __init__(self) -> None:
        self._entries = torch.empty(0, EDIT_WORDS, dtype=torch.int32, device="cpu")
        self._used = 0
        self._spans: WeakKeyDictionary[ScoreEdits, _Span] = WeakKeyDictionary()

    def sync(self, edits: Sequence[ScoreEdits], device: torch.device) -> tuple[Tensor, list[int]]:
        """Updates the mirrors of `edits`. Returns the pool, and the first row of each mirror."""
        try:
            spans = list(map(self._spans.get, edits))
            if missing := self._upload_changes(edits, spans):
                self._upload_whole(missing, edits, device)
                spans = list(map(self._spans.get, edits))
        except BaseException:  # such as running out of memory, with some spans half written
            self._spans.clear()
            raise
        return self._entries, [span.first for span in spans if span]

    def _upload_changes(
        self, edits: Sequence[ScoreEdits], spans: Sequence[_Span | None]
    ) -> list[ScoreEdits]:
        """Updates the spans, and returns the edits that have none, or have outgrown theirs."""
        rows, values, missing, size = [], bytearray(), [], EDIT.size
        for one, span in zip(edits, spans, strict=True):
            packed = one.packed
            if span is None or len(packed) > span.capacity * size:
                missing.append(one)
                continue
            for entry in one.changes[span.changes :]:
                rows.append(span.first + entry)
                values += packed[entry * size : (entry + 1) * size]
            span.changes = len(one.changes)
        if rows:
            device = self._entries.device
            indices = upload(np.array(rows, np.int64), device)
            self._entries.index_copy_(0, indices, upload_words(values, EDIT_WORDS, device))
        return missing

    def _upload_whole(
        self, missing: Sequence[ScoreEdits], edits: Sequence[ScoreEdits], device: torch.device
    ) -> None:
        """Gives new spans to the `missing`, or, if the pool is full, to all the step's `edits`."""
        if self._used + sum(map(_capacity, missing)) > len(self._entries):
            size = max(2 * sum(map(_capacity, edits)), _MIN_ENTRIES)
            self._spans.clear()
            self._entries = torch.empty(size, EDIT_WORDS, dtype=torch.int32, device=device)
            self._used, missing = 0, edits
        start, packed = self._used, bytearray()
        for one in dict.fromkeys(missing):
            span = self._spans[one] = _Span(self._used, _capacity(one), len(one.changes))
            packed += one.packed.ljust(span.capacity * EDIT.size, b"\0")
            self._used += span.capacity
        self._entries[start : self._used] = upload_words(packed, EDIT_WORDS, device)


def _capacity(edits: ScoreEdits) -> int:
    return edits.count + max(edits.count // 2, _SPARE_ENTRIES)
