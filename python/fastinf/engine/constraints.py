"""Constrains an answer to a JSON schema, a regular expression or a list of choices, by llguidance.

A constraint is compiled in the thread that submits it. At each step the loop then asks for masks
of the tokens that may come next, and feeds back those that were sampled. llguidance does both for
all the sequences at once, on threads of its own and without the GIL, and bounds the work of each.
"""

import copy
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fastinf.engine.params import SamplingParams
from fastinf.kernels.sampling import mask_bytes
from fastinf.kernels.transfer import upload

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 32
# Copies of a matcher share its lexer, and take turns at that for their masks. So a grammar that is
# used often is compiled again for each run of so many requests, up to a limit.
_REQUESTS_PER_LEXER, _MAX_LEXERS = 16, 8
_ERROR_CHARACTERS = 500
_STAND_IN = "<|fastinf_end_of_grammar|>"


class Constraint:
    """One sequence's place in a grammar.

    An end token is allowed just where the text so far is a whole match, whatever it spells.
    llguidance knows only a stand-in for the `ends`, the `trie`'s own, which is never allowed.
    """

    def __init__(
        self, name: str, start: "LLMatcher", ends: tuple[int, ...], trie: "LLTokenizer"
    ) -> None:
        self._name, self.ends, self.stand_in = name, ends, trie.eos_token
        self.mask_bytes = mask_bytes(
            trie.vocab_size
        )  # the trie may have more tokens than the model
        # The matcher is shared until it is first used, so that a waiting request takes no memory.
        self._matcher, self._is_shared = start, True

    def copy(self) -> "Constraint":
        self._is_shared = True
        return copy.copy(self)

    def is_complete(self, token: int) -> bool:
        """Returns whether the answer ends with `token`, which `consume_tokens` has been given."""
        if token in self.ends:
            return True
        if is_stopped := self._matcher.is_stopped():  # as it also is after a failure
            self.check()
        return is_stopped

    def check(self) -> None:
        """Raises if llguidance has given up, as it does when a step exceeds its limits."""
        if self._matcher.is_error():
            raise ValueError(f"{self._name} failed during the answer: {_reason(self._matcher)}")

    def own_matcher(self) -> "LLMatcher":
        """Returns llguidance's state of this sequence, which no other shares."""
        if self._is_shared:
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        return self._matcher


def fill_masks(constraints: Sequence[Constraint], vocabulary: int, device: torch.device) -> Tensor:
    """Returns each constraint's mask of next tokens, on the device. After a failure it is empty."""
    width = max(constraint.mask_bytes for constraint in constraints)
    shape, pinned = (len(constraints), width // 4), device.type == "cuda"
    masks = torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=pinned)
    bits, matchers = masks.numpy().view(np.uint8), []
    rows_by_ends = defaultdict(list)
    for row, constraint in enumerate(constraints):
        rows_by_ends[constraint.stand_in, constraint.ends].append(row)
        if constraint.mask_bytes == width:
            matchers.append((constraint.own_matcher(), row))
        else:  # from before the engine's tokenizer was replaced
            bits[row, : constraint.mask_bytes] = bytearray(
                constraint.own_matcher().compute_bitmask()
            )
    _executor(os.getpid()).unsafe_compute_mask_ptr(matchers, masks.data_ptr(), width, len(masks))

    for (stand_in, ends), listed in rows_by_ends.items():
        rows = np.array(listed)
        # llguidance allows the stand-in after a whole match, and after a failure.
        may_end = bits[rows, stand_in // 8] >> stand_in % 8 & 1
        for place in may_end.nonzero()[0].tolist():
            may_end[place] = not constraints[listed[place]].own_matcher().is_error()
        for token in (stand_in, *ends):
            byte, bit = divmod(token, 8)
            others = bits[rows, byte] & (0xFF ^ 1 << bit)
            bits[rows, byte] = others | may_end << bit if token in ends else others
    return upload(masks, device)[:, : mask_bytes(vocabulary) // 4]


def consume_tokens(sampled: Sequence[tuple[Constraint, int]]) -> None:
    """Moves each constraint past its sampled token. `is_complete` then reports any failure."""
    matchers = [
        (constraint.own_matcher(), token)
        for constraint, token in sampled
        if token >= 0 and token not in constraint.ends
    ]
    if matchers:
        _executor(os.getpid()).consume_token_par(matchers)


@cache
def _executor(pid: int) -> "LLExecutor":
    """Returns llguidance's threads. A forked process has none of its parent's, hence the `pid`."""
    executor: LLExecutor = _import_llguidance("a constraint").LLExecutor()
    return executor


class ConstraintCompiler:
    """Compiles constraints for a tokenizer and logits of `vocabulary` columns, from any thread."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._trie: LLTokenizer | None = None
        self._trie_lock = threading.Lock()
        self._starts = lru_cache(_CACHED_GRAMMARS)(self._lexers)

    def compile(self, params: SamplingParams) -> Constraint | None:
        """Returns the constraint that the options ask for, if any, or raises ValueError."""
        if params.constraint is None:
            return None
        name, value = params.constraint
        uses, start_for = self._starts(name, value)
        start = start_for(next(uses) // _REQUESTS_PER_LEXER % _MAX_LEXERS)
        assert self._trie is not None
        return Constraint(name, start, params.eos_token_id, self._trie)

    def _lexers(self, name: str, value: Any) -> tuple[Iterator[int], Callable[[int], "LLMatcher"]]:
        """Returns a counter of a grammar's requests, and a cache of its starts by their number."""
        return itertools.count(), cache(lambda _: self._compile(name, value))

    def _compile(self, name: str, value: Any) -> "LLMatcher":
        llguidance = _import_llguidance(name)
        try:
            grammar = _grammar(llguidance, name, value)
        except ValueError as error:
            raise ValueError(f"{name} cannot be used: {error!s:.{_ERROR_CHARACTERS}}") from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher: LLMatcher = llguidance.LLMatcher(
            self._token_trie(llguidance, name), grammar, log_level=0, limits=limits
        )
        matcher.compute_bitmask()  # the first mask builds lexer states that the copies inherit
        if matcher.is_error():
            raise ValueError(f"{name} cannot be used: {_reason(matcher)}")
        return matcher

    def _token_trie(self, llguidance: ModuleType, name: str) -> "LLTokenizer":
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            found = "none" if self._tokenizer is None else f"a {type(self._tokenizer).__name__}"
            raise ValueError(
                f"{name} needs a tokenizer with a `tokenizers` back end, and the engine has {found}"
            )
        with self._trie_lock:
            if self._trie is None:
                # Requests differ in their end tokens, so llguidance gets one that no text has.
                backend = copy.deepcopy(self._tokenizer.backend_tokenizer)
                backend.no_padding()
                backend.no_truncation()
                backend.add_special_tokens([_STAND_IN])
                size = max(self._vocabulary, max(backend.get_vocab().values()) + 1)
                end = backend.token_to_id(_STAND_IN)
                self._trie = llguidance.LLTokenizer(backend.to_str(), size, end)
            return self._trie


def _grammar(llguidance: ModuleType, name: str, value: Any) -> str:
    if name == "json_schema":
        # Where whitespace is free, a model can write nothing else until its tokens run out.
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return llguidance.LLMatcher.grammar_from_json_schema(value, overrides=spacing)
    return llguidance.grammar_from("regex" if name == "regex" else "choice", value)


def _import_llguidance(name: str) -> ModuleType:
    try:
        import llguidance
    except ImportError as error:
        raise ImportError(f"{name} needs llguidance: pip install 'fastinf[serve]'") from error
    return llguidance


def _reason(matcher: "LLMatcher") -> str:
    return matcher.get_error()[:_ERROR_CHARACTERS].strip()
