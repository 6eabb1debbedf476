"""Runs `generate`'s usual logits processors and its draw as one `sample` op, with stock's results.

For one sample, `torch.multinomial` takes the largest of probability / exponential noise. The op is
given that same noise, so a seed draws stock's tokens and leaves torch's generator in stock's state.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import generation

from fastinf.kernels.launch import Kernels
from fastinf.kernels.sampling import (
    EDIT,
    EDIT_WORDS,
    NOT_FINITE,
    TIED,
    Draw,
    DrawTable,
    Ties,
    draw_records,
    upload_draws,
    upload_words,
)
from fastinf.model.decoding import STEPS_AHEAD

# In the order of the op, which is stock's. Each names an attribute of its warper and of `Draw`.
_WARPERS = {
    generation.TemperatureLogitsWarper: "temperature",
    generation.TopKLogitsWarper: "top_k",
    generation.TopPLogitsWarper: "top_p",
    generation.MinPLogitsWarper: "min_p",
}
_DOUBLE_BITS = 53


def split_warpers(processors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the processors that must run first, and the last few, which the op can apply."""
    first = list(processors)
    if first and type(first[-1]) is generation.LogitNormalization:  # which changes no draw
        first.pop()
    warpers: list[Any] = []
    for kind in reversed(_WARPERS):
        if first and type(first[-1]) is kind and _is_plain(first[-1]):
            warpers.insert(0, first.pop())
    return first, warpers


def _is_plain(warper: Any) -> bool:
    removes = getattr(warper, "filter_value", -math.inf) == -math.inf
    return removes and getattr(warper, "min_tokens_to_keep", 1) == 1


class RepetitionPenalty:
    """A `RepetitionPenaltyLogitsProcessor` as the op's edits, which only the device updates.

    `edits` has an entry for each token of each row. That of a repeated token names none, with -1.
    """

    def __init__(self, processor: Any, prompts: Tensor) -> None:
        self._penalty, (batch, self._length) = processor.penalty, prompts.shape
        self.edits = prompts.new_empty(batch, 0, EDIT_WORDS, dtype=torch.int32)
        self._grow(self._length + STEPS_AHEAD)
        ignored = getattr(processor, "prompt_ignore_length", None)  # a length, or each row's
        if ignored is not None:
            ignored = ignored.to(prompts.device)[:, None] if torch.is_tensor(ignored) else ignored
            places = torch.arange(self._length, device=prompts.device)
            prompts = prompts.masked_fill(places < ignored, -1)
        ordered = prompts.sort().values
        ordered[:, 1:].masked_fill_(ordered[:, 1:] == ordered[:, :-1], -1)
        self._tokens[:, : self._length] = ordered

    def add(self, tokens: Tensor) -> None:
        """Penalises each row's new token from now on."""
        if self._length == self.edits.size(1):
            self._grow(STEPS_AHEAD)
        self._tokens.masked_fill_(self._tokens == tokens[:, None], -1)
        self._tokens[:, self._length] = tokens
        self._length += 1

    def apply(self, row: int, scores: Any) -> Tensor:
        """Returns one row's penalised scores, [1, vocabulary], by stock's code."""
        tokens: Any = self._tokens[row][self._tokens[row] >= 0].long()[None]
        return generation.RepetitionPenaltyLogitsProcessor(self._penalty)(tokens, scores)

    def _grow(self, entries: int) -> None:
        blank = bytearray(EDIT.pack(-1, 0, self._penalty, 0))
        blanks = upload_words(blank, EDIT_WORDS, self.edits.device)
        self.edits = torch.cat([self.edits, blanks.expand(len(self.edits), entries, -1)], 1)
        self._tokens = self.edits[..., 0]


class KernelSampler:
    """Picks a token from each row of scores, after `warpers` from `split_warpers` and any penalty.

    Top-p's border may fall among equal scores, as it often does in 16 bits, and stock then keeps
    those that its sort puts last. On a GPU that sort is stable, so they have the highest ids. A
    CPU's follows no rule: in the rare draw that depends on it, that row goes through stock's code.
    """

    def __init__(self, warpers: Sequence[Any], device: torch.device, *, samples: bool) -> None:
        options = {_WARPERS[type(one)]: getattr(one, _WARPERS[type(one)]) for one in warpers}
        self._draw = Draw(0, temperature=float(samples))._replace(**options).pack()
        self._warpers, self._kernels = warpers, Kernels(device)
        self._ties = Ties.HIGHEST_IDS if device.type == "cuda" else Ties.REPORT
        self._table: DrawTable | None = None
        self._table_shape = (0, 0)  # its draws, and the edits of each

    def pick(
        self, scores: Tensor, noise: Tensor | None, penalty: RepetitionPenalty | None = None
    ) -> Tensor:
        """Returns the tokens, on the device. A draw that fails is negative: see `check_tokens`."""
        tokens = scores.new_empty(len(scores), dtype=torch.int64)
        self._kernels.sample(tokens, scores, self._draws(scores, penalty)._replace(noise=noise))
        if noise is not None and self._ties == Ties.REPORT:
            for row in np.flatnonzero(tokens.numpy() == TIED).tolist():
                tied = scores[row, None].float()
                tied = penalty.apply(row, tied) if penalty else tied
                for warper in self._warpers:
                    tied = warper(None, tied)
                tokens[row] = (tied.softmax(-1) / noise[row]).argmax()
        return tokens

    def _draws(self, scores: Tensor, penalty: RepetitionPenalty | None) -> DrawTable:
        """Returns a table with a draw for each row, which is the last step's while that fits."""
        batch, width = shape = len(scores), penalty.edits.size(1) if penalty else 0
        if self._table is None or self._table_shape != shape:
            draws = draw_records([self._draw] * batch)
            draws["row"] = np.arange(batch)
            draws["first_edit"], draws["edit_count"] = draws["row"] * width, width
            edits = penalty.edits.flatten(0, 1) if penalty else None
            self._table = DrawTable(upload_draws(draws, scores), edits, ties=self._ties)
            self._table_shape = shape
        return self._table


def check_tokens(tokens: Sequence[int]) -> None:
    """Raises if a draw gave no token."""
    if NOT_FINITE in tokens:
        raise RuntimeError("the logits are not finite: try float32 or bfloat16")
    if min(tokens) < 0:
        raise RuntimeError("no token is allowed: every score is -inf after the logits processors")


def exponential_noise(scores: Tensor) -> Tensor:
    """Draws from torch's generator the noise that `torch.multinomial` would for these scores."""
    if scores.device.type == "cpu" and _integers_give_torchs_noise():
        return _noise_from_integers(scores.shape)
    return scores.new_empty(scores.shape, dtype=torch.float32).exponential_()


def _noise_from_integers(shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
    """Returns what the CPU's `exponential_` would, but for rounding, in a third of its time.

    That takes 64 bits for each value, as `random_` does, makes a fraction u of the low 53, and
    computes -log(1 - u), one value at a time. Here the logarithms are vectorised.
    """
    bits = torch.empty(shape, dtype=torch.int64, device="cpu").random_(generator=generator)
    fractions = bits.bitwise_and_(2**_DOUBLE_BITS - 1).float().mul_(-(2.0**-_DOUBLE_BITS))
    return fractions.log1p_().neg_()


@cache
def _integers_give_torchs_noise() -> bool:
    """Checks `_noise_from_integers` against this build of torch, which does not promise it."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    expected = torch.empty(2, 512, dtype=torch.float32, device="cpu").exponential_(generator=theirs)
    is_same = torch.allclose(_noise_from_integers(expected.shape, ours), expected, 1e-4, 0)
    return is_same and torch.equal(ours.get_state(), theirs.get_state())
