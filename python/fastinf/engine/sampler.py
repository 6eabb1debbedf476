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

import numpy as np
import torch
from torch import Tensor

from fastinf.engine.constraints import Constraint
from fastinf.engine.params import SamplingParams
from fastinf.kernels.launch import Kernels
from fastinf.kernels.sampling import NOT_FINITE, Draw, ScoreEdits, build_draw_table, upload


class Sampler:
    """The sampling state of one sequence: its key, its step, its penalties and its constraint."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        constraint: Constraint | None = None,
        decoder_start: Sequence[int] | None = None,
    ) -> None:
        self._params, self._constraint = params, constraint
        self._temperature = params.temperature if params.samples else 0.0
        self._key = _key(prompt, params.seed) if params.samples else 0
        self._step = 0
        self._biases = dict(params.logit_bias)
        self._banned = params.eos_token_id if params.min_new_tokens else ()
        repeats = params.repetition_penalty != 1
        self._penalizes = repeats or bool(params.presence_penalty or params.frequency_penalty)
        # How often each token is in the answer. The repetition penalty covers the prompt's too.
        self._counts = dict.fromkeys(decoder_start or prompt, 0) if repeats else {}
        self._edits = ScoreEdits()
        for token in (*self._counts, *self._biases, *self._banned):
            self._update_edit(token)

    @property
    def is_argmax(self) -> bool:
        """Whether the next token is simply that of the largest logit."""
        return not (self._temperature or self._edits.packed or self._constraint)

    def fork(self, index: int) -> "Sampler":
        """Returns the sampler of a prompt's answer number `index`, whose noise is its own."""
        forked = copy.copy(self)
        forked._key = (self._key + index) % 2**64
        forked._counts, forked._edits = self._counts.copy(), self._edits.copy()
        forked._constraint = self._constraint and self._constraint.copy()
        return forked

    def ahead(self, steps: int) -> "Sampler":
        """Returns a sampler with the noise of a later step, and the penalties of this one."""
        later = copy.copy(self)
        later._step += steps
        return later

    def along(self, draft: Sequence[int]) -> list["Sampler"]:
        """Returns the sampler of each step, should the draft come true. It takes no constraint."""
        samplers = [self]
        for token in draft:
            changes = self._penalizes or self._banned
            samplers.append(samplers[-1].fork(0) if changes else copy.copy(samplers[-1]))
            samplers[-1].accept(token)
        return samplers

    def draw(self, row: int) -> Draw:
        """Describes how to sample the next token from a row of the logits."""
        params, mask = self._params, self._constraint.mask() if self._constraint else None
        cuts = params.top_k, params.top_p, params.min_p
        return Draw(row, self._key, self._step, self._temperature, *cuts, self._edits, mask)

    def accept(self, token: int) -> bool:
        """Moves past a result of `sample`, and returns whether that completed the constraint.

        Raises if the draw gave no token.
        """
        if token == NOT_FINITE:
            raise RuntimeError("the logits are not finite: try float32 or bfloat16")
        if token < 0:
            if self._constraint:
                self._constraint.check()
            raise ValueError(
                f"no token is allowed after {self._step} new ones: between them the model's "
                "logits, logit_bias, min_new_tokens and any constraint rule out all"
            )
        self._step += 1
        if self._penalizes:
            self._counts[token] = self._counts.get(token, 0) + 1
            self._update_edit(token)
        if self._step == self._params.min_new_tokens:
            ends, self._banned = self._banned, ()
            for end in ends:
                self._update_edit(end)
        return self._constraint is not None and self._constraint.accept(token)

    def _update_edit(self, token: int) -> None:
        params, count = self._params, self._counts.get(token)
        self._edits.set(
            token,
            -math.inf if token in self._banned else self._biases.get(token, 0),
            1 if count is None else params.repetition_penalty,
            params.presence_penalty + count * params.frequency_penalty if count else 0,
        )


def sample(
    logits: Tensor, samplers: Sequence[Sampler], rows: Sequence[int] | None = None
) -> Tensor:
    """Returns a token for each sampler, on the device. `rows` are their rows, by default in order.

    It changes neither the logits nor the samplers. A draw that fails gives a negative number, which
    `Sampler.accept` explains.
    """
    table = None
    if samplers and (rows is not None or not all(sampler.is_argmax for sampler in samplers)):
        pairs = zip(samplers, range(len(logits)) if rows is None else rows, strict=True)
        table = build_draw_table([sampler.draw(row) for sampler, row in pairs], logits)
    tokens = logits.new_empty(len(samplers), dtype=torch.int64)
    if samplers:
        Kernels(logits.device).sample(tokens, logits, table)
    return tokens


def compute_logprobs(
    logits: Tensor, tokens: Tensor | Sequence[int], top: int, rows: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Returns log-probabilities, [tokens, 1 + top], and the ids of each row's `top` likeliest.

    The first column is for the given token, and the others are for those ids. Both results are on
    the device. Logits that have no softmax give NaN.
    """

    def on_device(values: Sequence[int]) -> Tensor:
        return upload(torch.from_numpy(np.array(values, np.int64)), logits.device)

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
