"""Speculative decoding's choices: what a prompt lookup proposes, and how long a draft should be.

A pass over a draft gives the model's own next token at each of its positions. Those up to the first
that the draft did not foresee are kept. So a draft changes an answer's speed, never its tokens.
No choice depends on a clock, so a run repeats, and tensor-parallel ranks decide alike.
"""

import math
import sys
from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import eq, mul
from typing import NamedTuple

from fastinf.kernels.weight import bits_of
from fastinf.model.runner import Runner
from fastinf.model.weights import Linear

MAX_DRAFT = 15  # so that a sequence's check has 16 tokens

# For each bit of a weight, the tokens whose arithmetic takes as long as reading that weight.
_RIDGE_TOKENS_PER_BIT = {"cpu": 0.28, "cuda": 4.0}
# Several tokens choose more experts than one does, and so read more weights.
_RIDGE_TOKENS_OF_EXPERTS = 2.0
# What memory could have delivered during a layer's launches and attention.
_LAYER_OVERHEAD_BYTES = {"cpu": 1 << 20, "cuda": 32 << 20}

# Before any evidence, the chance that text goes on as it did after the same n tokens, by n.
_LOOKUP_PRIORS = {1: 0.15, 2: 0.3, 4: 0.55, 8: 0.85}
# A match so long is a copy, which may resume within so many tokens of where it breaks off.
_COPY_TOKENS, _EDIT_TOKENS = 4, 8
_RESUMING_PRIORS = (0.3, 0.6)  # on a guess, and after a match
_DRAFT_MODEL_PRIOR = 0.7
_PRIOR_TRIALS, _DECAY = 3, 0.96
_DRIFT_TRIALS = 0.05  # for each step with no draft


class PassCost(NamedTuple):
    """A roofline: a pass takes the time to read `nbytes`, until `ridge` tokens outweigh that."""

    nbytes: float
    ridge: float

    @classmethod
    def of(cls, runner: Runner, head: Linear) -> "PassCost":
        kind, stack = runner.device.type, runner.stack
        weights = [head.weight, *(w for part in stack.sublayers for w in part.linear_weights())]
        nbytes = sum(w.nbytes for w in weights) + len(stack.layers) * _LAYER_OVERHEAD_BYTES[kind]
        bits = bits_of(runner.encoding) + 1 if runner.encoding else 8 * runner.dtype.itemsize
        ridge = bits * _RIDGE_TOKENS_PER_BIT[kind]
        return cls(nbytes, min(ridge, _RIDGE_TOKENS_OF_EXPERTS) if stack.spec.top_k else ridge)

    def __call__(self, tokens: int) -> float:
        return self.nbytes * (1 + (tokens / self.ridge) ** 3) ** (1 / 3)

    def has_room(self, sequences: int) -> bool:
        """Whether a pass of so many sequences leaves arithmetic to spare for drafts."""
        return sequences < max(self.ridge, 2)


def choose_lengths(
    chances: Sequence[Sequence[float]], cost: PassCost, draft_cost: PassCost | None = None
) -> list[int]:
    """Returns the length of each sequence's draft that gives the most tokens for the time.

    `chances` has, for each token that a sequence could draft, its chance if those before it hold.
    With `draft_cost`, each position of the longest draft takes a pass of a draft model.
    """
    count = len(chances)
    gains = [
        (-gain, depth, index)
        for index, own in enumerate(chances)
        for depth, gain in enumerate(accumulate(own, mul))
    ]
    lengths, expected, deepest = [0] * count, float(count), 0
    best, best_rate = lengths.copy(), count / cost(count)
    for drafted, (loss, depth, index) in enumerate(sorted(gains), 1):
        lengths[index], expected, deepest = depth + 1, expected - loss, max(deepest, depth + 1)
        time = cost(count + drafted) + (deepest * draft_cost(count) if draft_cost else 0)
        if expected / time > best_rate:
            best, best_rate = lengths.copy(), expected / time
    return best


def common_prefix(draft: Sequence[int], tokens: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, draft, tokens)))


class Acceptance:
    """The recent share of drafted tokens that were right."""

    def __init__(self, prior: float = _DRAFT_MODEL_PRIOR) -> None:
        self._prior, self._hits, self._trials = prior, prior * _PRIOR_TRIALS, float(_PRIOR_TRIALS)

    @property
    def rate(self) -> float:
        return self._hits / self._trials

    def add(self, hit: float, weight: float = 1.0) -> None:
        kept = _DECAY**weight
        self._hits, self._trials = self._hits * kept + hit * weight, self._trials * kept + weight

    def observe(self, draft: Sequence[int], tokens: Sequence[int]) -> None:
        """Counts a checked draft. With none, it drifts to its prior, so that one is tried again."""
        for drafted, token in zip(draft, tokens, strict=False):
            self.add(drafted == token)
        if not draft:
            self.add(self._prior, _DRIFT_TRIALS)


class PromptLookup:
    """Drafts what followed the latest earlier occurrence of a sequence's longest known ending.

    An answer that edits a text copies it, changes a word and copies on. So for a few tokens after a
    copy breaks off, a shorter ending is first sought just past the place where it did.
    """

    def __init__(self, longest: int | None = None) -> None:
        self._text = ""  # a character for each token, for `str.rfind` to search
        self._rates = {size: Acceptance(prior) for size, prior in _LOOKUP_PRIORS.items()}
        self._sizes = [size for size in reversed(_LOOKUP_PRIORS) if size <= (longest or size)]
        self._resumed = [Acceptance(prior) for prior in _RESUMING_PRIORS]
        self._draft = ""
        self._records: list[Acceptance] = []  # of the draft's tokens
        self._copy: tuple[int, int] | None = None  # where the last one ends, and its source does

    def propose(self, tokens: Sequence[int], most: int) -> tuple[list[int], list[float]]:
        """Returns a draft and its tokens' chances. `tokens` continues those of the last call."""
        new = "".join(chr(token % (sys.maxunicode + 1)) for token in tokens[len(self._text) :])
        # The last draft tells how good lookups are even if it was never checked.
        for record, drafted, token in zip(self._records, self._draft, new, strict=False):
            record.add(drafted == token)
            if drafted != token:
                break
        text = self._text = self._text + new
        source, matched, first = self._find()
        # A match near the end is a short cycle, which goes round again.
        self._draft = (text[source : source + most] * most)[:most]
        self._records = [self._rate_of(matched + depth) for depth in range(len(self._draft))]
        if first and self._draft:
            self._records[0] = first
        return list(map(ord, self._draft)), [record.rate for record in self._records]

    def _find(self) -> tuple[int, int, Acceptance | None]:
        """Returns where a draft starts, the match that it counts as, and any record of its own."""
        text, (end, source) = self._text, self._copy or (0, 0)
        while self._copy and end < len(text) and text[end] == text[source]:
            self._copy = end, source = end + 1, source + 1
        if self._copy and end == len(text):
            return source, max(_LOOKUP_PRIORS), None
        edited = len(text) - end if self._copy else math.inf
        for size in self._sizes:
            if size < _COPY_TOKENS and size <= edited <= _EDIT_TOKENS:
                if (at := text.find(text[-size:], source, min(source + _EDIT_TOKENS, end))) >= 0:
                    return at + size, _COPY_TOKENS, self._resumed[1]
                if size == edited == 1:  # perhaps one token in the place of one
                    return source + 1, _COPY_TOKENS, self._resumed[0]
            if size < len(text) and (at := text.rfind(text[-size:], 0, -1)) >= 0:
                if size >= _COPY_TOKENS:
                    self._copy = len(text), at + size
                return at + size, size, None
        return len(text), 0, None

    def _rate_of(self, matched: int) -> Acceptance:
        return self._rates[max(size for size in self._rates if size <= matched)]
