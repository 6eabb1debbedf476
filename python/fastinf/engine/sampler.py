"""Samples each sequence's next token, and gives log-probabilities, without waiting for the device.

The `sample` op picks by Gumbel-max: each weight is divided by exponential noise, and the largest
wins, which samples exactly. The noise is a hash of the sequence's key, its step and the token's id.
So a sequence has no random state to save, and logits that differ by rounding, as they do from one
batch to another, change the winner only in a near tie.
"""

import copy
import math
from collections.abc import Sequence
from hashlib import blake2b
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from fastinf.engine.constraints import Constraint, fill_masks
from fastinf.engine.edit_pool import EditPool
from fastinf.engine.params import SamplingParams
from fastinf.kernels.launch import Kernels
from fastinf.kernels.sampling import (
    NOT_FINITE,
    Draw,
    DrawTable,
    ScoreEdits,
    draw_records,
    upload_draws,
)
from fastinf.kernels.transfer import upload


class Sampler:
    """The sampling state of one sequence: its key, its step, its penalties and its constraint."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        constraint: Constraint | None = None,
        decoder_start: Sequence[int] | None = None,
    ) -> None:
        self._params, self.constraint = params, constraint
        cuts = params.top_k, params.top_p, params.min_p
        self._draw = Draw(0)
        if params.samples:
            self._draw = Draw(0, _key(prompt, params.seed), 0, params.temperature, *cuts)
        self.packed_draw = self._draw.pack()  # a step fills in the rest
        self.step = 0
        self._biases = dict(params.logit_bias)
        self._banned = params.eos_token_id if params.min_new_tokens else ()
        repeats = params.repetition_penalty != 1
        self._penalizes = repeats or bool(params.presence_penalty or params.frequency_penalty)
        # The repetition penalty covers the prompt's tokens too.
        repeated = (decoder_start or prompt) if repeats else ()
        # How often each token is in the answer, with 0 for the prompt's that have a bias or ban.
        self._counts = dict.fromkeys({*self._biases, *self._banned}.intersection(repeated), 0)
        self.edits: ScoreEdits | None = None
        if self._penalizes or self._biases or self._banned:
            self.edits = ScoreEdits.of_repetition(repeated, params.repetition_penalty)
        for token in (*self._biases, *self._banned):
            self._update_edit(token)
        # Whether each token is simply that of the largest logit.
        self.is_argmax = not (params.samples or self.edits or constraint)

    def fork(self, index: int) -> "Sampler":
        """Returns the sampler of a prompt's answer number `index`, whose noise is its own."""
        forked = copy.copy(self)
        forked._draw = self._draw._replace(key=(self._draw.key + index) % 2**64)
        forked.packed_draw = forked._draw.pack()
        forked._counts, forked.edits = self._counts.copy(), self.edits and self.edits.copy()
        forked.constraint = self.constraint and self.constraint.copy()
        return forked

    def ahead(self, steps: int) -> "Sampler":
        """Returns a sampler with the noise of a later step, and the penalties of this one."""
        later = copy.copy(self)
        later.step += steps
        return later

    def along(self, draft: Sequence[int]) -> list["Sampler"]:
        """Returns the sampler of each step, should the draft come true. It takes no constraint."""
        samplers = [self]
        for token in draft:
            changes = self._penalizes or self._banned
            samplers.append(samplers[-1].fork(0) if changes else copy.copy(samplers[-1]))
            samplers[-1].accept(token)
        return samplers

    def accept(self, token: int) -> bool:
        """Moves past a result of `sample`, and returns whether that completed the constraint.

        A constraint must have had the token from `consume_tokens`. Raises if the draw gave none.
        """
        if token < 0:
            raise self._failure(token)
        self.step += 1
        if self._penalizes:
            self._counts[token] = self._counts.get(token, 0) + 1
            self._update_edit(token)
        if self._banned and self.step == self._params.min_new_tokens:
            ends, self._banned = self._banned, ()
            for end in ends:
                self._update_edit(end)
        return self.constraint is not None and self.constraint.is_complete(token)

    def _failure(self, token: int) -> Exception:
        if token == NOT_FINITE:
            return RuntimeError("the logits are not finite: try float32 or bfloat16")
        if self.constraint:
            self.constraint.check()
        return ValueError(
            f"no token is allowed after {self.step} new ones: between them the model's "
            "logits, logit_bias, min_new_tokens and any constraint rule out all"
        )

    def _update_edit(self, token: int) -> None:
        params, count = self._params, self._counts.get(token)
        assert self.edits
        self.edits.set(
            token,
            -math.inf if token in self._banned else self._biases.get(token, 0),
            1 if count is None else params.repetition_penalty,
            params.presence_penalty + count * params.frequency_penalty if count else 0,
        )


def sample(
    logits: Tensor,
    samplers: Sequence[Sampler],
    rows: Sequence[int] | None = None,
    pool: EditPool | None = None,
) -> Tensor:
    """Returns a token for each sampler, on the device. `rows` are their rows, by default in order.

    It changes neither the logits nor the samplers. A draw that fails gives a negative number, which
    `Sampler.accept` explains. With the same `pool` at each step, only new penalties are uploaded.
    """
    tokens = logits.new_empty(len(samplers), dtype=torch.int64)
    if samplers:
        is_argmax = rows is None and all(map(attrgetter("is_argmax"), samplers))
        table = None if is_argmax else _draw_table(logits, samplers, rows, pool)
        Kernels(logits.device).sample(tokens, logits, table)
    return tokens


def _draw_table(
    logits: Tensor, samplers: Sequence[Sampler], rows: Sequence[int] | None, pool: EditPool | None
) -> DrawTable:
    draws = draw_records([sampler.packed_draw for sampler in samplers])
    draws["step"] = [sampler.step for sampler in samplers]
    draws["row"] = np.arange(len(samplers)) if rows is None else rows
    entries = masks = None
    if edited := {at: sampler.edits for at, sampler in enumerate(samplers) if sampler.edits}:
        places, edits = np.array([*edited]), [*edited.values()]
        entries, draws["first_edit"][places] = (pool or EditPool()).sync(edits, logits.device)
        draws["edit_count"][places] = [one.count for one in edits]
    if bound := {at: one.constraint for at, one in enumerate(samplers) if one.constraint}:
        masks = fill_masks([*bound.values()], logits.size(1), logits.device)
        draws["mask"][[*bound]] = np.arange(len(bound))
    return DrawTable(upload_draws(draws, logits), entries, masks)


def compute_logprobs(
    logits: Tensor, tokens: Tensor | Sequence[int], top: int, rows: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Returns log-probabilities, [tokens, 1 + top], and the ids of each row's `top` likeliest.

    The first column is for the given token, and the others are for those ids. Both results are on
    the device. Logits that have no softmax give NaN.
    """

    def on_device(values: Sequence[int]) -> Tensor:
        return upload(np.array(values, np.int64), logits.device)

    if rows and not 0 <= min(rows) <= max(rows) < len(logits):
        raise ValueError(f"rows are from {min(rows)} to {max(rows)}, of {len(logits)} in all")
    values = logits.new_empty(len(tokens), 1 + top, dtype=torch.float32)
    top_ids = logits.new_empty(len(tokens), top, dtype=torch.int64)
    Kernels(logits.device).logprobs(
        values,
        top_ids,
        logits,
        tokens if isinstance(tokens, Tensor) else on_device(tokens),
        None if rows is None else on_device(rows),
    )
    return values, top_ids


def _key(prompt: Sequence[int], seed: int | None) -> int:
    """Returns a sequence's key. It mixes in the prompt, so that prompts get different noise."""
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    digest = blake2b(np.array([seed, *prompt], "<u8").tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
