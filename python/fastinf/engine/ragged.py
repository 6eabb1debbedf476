"""`put`, `query` and `flush`: DeepSpeed's calls for callers that schedule their own sequences."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterable
from enum import Enum
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fastinf.engine import checks
from fastinf.engine.paged import PagedModel
from fastinf.engine.pages import Sequence

Uid = int | str


class SchedulingResult(Enum):
    """The limit that a pass would meet, with DeepSpeed's names. Only `Success` is true."""

    Success = 0
    BatchSequenceLimitExceeded = 2
    BatchTokenLimitExceeded = 3
    KVCacheLimitExceeded = 4
    SequenceTokenLimitExceeded = 5

    def __bool__(self) -> bool:
        return self is SchedulingResult.Success


class SchedulingError(RuntimeError):
    """Raised for work that does not fit. Nothing has changed, and `result` names the limit."""

    def __init__(self, message: str, result: SchedulingResult) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


class Ragged:
    """Holds the sequences of `put` by uid. `Engine` documents the methods."""

    def __init__(self, model: PagedModel, max_tokens: int, max_sequences: int) -> None:
        self._model, self._pool = model, model.pool
        self._max_tokens, self._max_sequences = max_tokens, max_sequences
        self._sequences: dict[Uid, Sequence] = {}
        self._stale: set[Uid] = set()  # computed with other weights

    def __contains__(self, uid: Uid) -> bool:
        return uid in self._sequences

    def put(self, uids: list[Uid], token_tensors: list[Any], confirm: Callable[[], None]) -> Tensor:
        """Runs the pass, and keeps its tokens unless `confirm` then raises."""
        given = _one_each(uids, token_tensors, "token tensors")
        news = [
            checks.token_ids(f"the input of uid {uid!r}", tokens, self._model.vocabulary)
            for uid, tokens in zip(uids, given, strict=True)
        ]
        self._check_lengths(uids, [len(new) for new in news])
        if not uids:
            model = self._model
            return torch.empty(0, model.outputs, dtype=model.dtype, device=model.device)

        sequences = [self._find(uid) for uid in uids]
        lengths = [len(sequence.tokens) for sequence in sequences]
        starts, has_begun = [sequence.cached for sequence in sequences], False
        try:
            for sequence, new in zip(sequences, news, strict=True):
                sequence.tokens += new
            matches = {sequence: self._pool.match(sequence) for sequence in sequences}
            self._check_pages(self._pool.cost(matches), sequences)
            self._pool.reserve(matches)
            chunks = [(sequence, sequence.pending) for sequence in sequences]
            has_begun = True
            logits = self._model.run(chunks, _copy)
            confirm()
        except BaseException:
            for sequence, length, start in zip(sequences, lengths, starts, strict=True):
                del sequence.tokens[length:]
                # A recurrent state that a pass may have changed is computed again by the next.
                self._pool.rewind(sequence, 0 if has_begun and self._pool.slots else start)
            raise
        self._sequences.update(zip(uids, sequences, strict=True))
        for chunk in chunks:
            self._pool.commit(chunk)
        return logits

    def can_schedule(self, uids: list[Uid], lengths: Iterable[int]) -> SchedulingResult:
        counts = [checks.integer("a length", n, 1) for n in _one_each(uids, lengths, "lengths")]
        try:
            self._check_lengths(uids, counts)
            self._check_pages(sum(map(self._pages_wanted, uids, counts)), map(self._find, uids))
        except SchedulingError as refusal:
            return refusal.result
        return SchedulingResult.Success

    def query(self, uid: Uid, tokens: int, pages: int) -> tuple[int, int]:
        sequence = self._find(uid)
        slots = (self._pool.blocks_of(sequence) + min(pages, self._pool.free)) * self._pool.size
        tokens = min(tokens, min(slots, self._model.max_context) - len(sequence.tokens))
        if tokens <= 0 or not self._pool.has_slots([sequence]):
            return 0, 0
        return tokens, self._pages_wanted(uid, tokens)

    def flush(self, uid: Uid) -> None:
        self._stale.discard(uid)
        if sequence := self._sequences.pop(uid, None):
            self._pool.rewind(sequence)

    def drop_pages(self) -> None:
        """Frees every sequence's pages, and marks it as stale."""
        self._stale.update(self._sequences)
        for sequence in self._sequences.values():
            self._pool.rewind(sequence)

    def _find(self, uid: Uid) -> Sequence:
        if uid in self._stale:
            raise RuntimeError(
                f"the model's weights have changed since uid {uid!r} was cached: "
                "flush it, and put its tokens again"
            )
        return self._sequences.get(uid) or Sequence()

    def _pages_wanted(self, uid: Uid, tokens: int) -> int:
        sequence = self._find(uid)
        return self._pool.blocks_for(len(sequence.tokens) + tokens) - self._pool.blocks_of(sequence)

    def _check_lengths(self, uids: list[Uid], counts: list[int]) -> None:
        if len(uids) > self._max_sequences:
            raise SchedulingError(
                f"{len(uids)} sequences do not fit one pass: "
                f"max_sequences is {self._max_sequences}",
                SchedulingResult.BatchSequenceLimitExceeded,
            )
        for uid, count in zip(uids, counts, strict=True):
            if not count:
                raise ValueError(f"the input of uid {uid!r} is empty")
            if (total := len(self._find(uid).tokens) + count) > self._model.max_context:
                raise SchedulingError(
                    f"{total} tokens of uid {uid!r} do not fit {self._model.describe_context()}",
                    SchedulingResult.SequenceTokenLimitExceeded,
                )
        if sum(counts) > self._max_tokens:
            raise SchedulingError(
                f"{sum(counts)} tokens do not fit one pass: max_batch_tokens is "
                f"{self._max_tokens}, so put them in pieces",
                SchedulingResult.BatchTokenLimitExceeded,
            )

    def _check_pages(self, wanted: int, sequences: Iterable[Sequence]) -> None:
        if not self._pool.has_slots(sequences):
            raise SchedulingError(
                f"the cache has recurrent states for {self._pool.slots} sequences, and too few are "
                "free: flush a sequence, or raise cache_bytes",
                SchedulingResult.KVCacheLimitExceeded,
            )
        if wanted > self._pool.free:
            raise SchedulingError(
                f"the cache has {self._pool.free} free pages of {self._pool.count}, and the pass "
                f"needs {wanted}: flush a sequence, or raise cache_bytes",
                SchedulingResult.KVCacheLimitExceeded,
            )


def read_uid(uid: Any) -> Uid:
    # Not any hashable: two tensors of one value would be two sequences.
    if not isinstance(uid, Integral | str):
        raise TypeError(f"a uid is {reprlib.repr(uid)}, expected an integer or a string")
    return uid if isinstance(uid, str) else int(uid)


def read_uids(uids: Any) -> list[Uid]:
    if isinstance(uids, str) or not isinstance(uids, Iterable):
        raise TypeError(f"uids is {reprlib.repr(uids)}, expected a list of them")
    found = [read_uid(uid) for uid in uids]
    if len(set(found)) < len(found):
        raise ValueError(f"uid {Counter(found).most_common(1)[0][0]!r} is twice in one pass")
    return found


def _copy(logits: Tensor) -> Tensor:
    return logits.clone(memory_format=torch.contiguous_format)


def _one_each(uids: list[Uid], values: Iterable[Any], name: str) -> list[Any]:
    found = list(values)
    if len(found) != len(uids):
        raise ValueError(f"there are {len(uids)} uids and {len(found)} {name}, expected one each")
    return found
