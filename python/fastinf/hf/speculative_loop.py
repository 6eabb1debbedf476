"""The native loop with drafts, for `prompt_lookup_num_tokens` and `assistant_model`.

Processors and criteria see exactly the calls of plain decoding. Sampling draws one row of
noise for each step, as `torch.multinomial` does, and a draft model picks with the same noise. That
leaves the distribution alone, and makes the two agree about as often as their distributions allow.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastinf.errors import Unsupported
from fastinf.hf.forward import FusedForward
from fastinf.hf.native_loop import NativeLoop
from fastinf.hf.sampling import check_tokens, exponential_noise
from fastinf.kernels.launch import Kernels
from fastinf.model.continuation import Continuation
from fastinf.model.decoding import Prompt
from fastinf.model.kv_cache import DenseKvCache
from fastinf.model.speculation import (
    MAX_DRAFT,
    Acceptance,
    PassCost,
    PromptLookup,
    choose_lengths,
    common_prefix,
)
from fastinf.model.weights import Linear
from fastinf.policies.composites import Finish

_STOCK_OPTIONS = ("assistant_early_exit", "assistant_ensemble_weight", "use_mtp")

# Takes the sequence so far and the most tokens that a draft may have, and returns one.
Drafter = Callable[[list[int], int], list[int]]


def check_speculation(fused: FusedForward, config: Any, batch: int) -> None:
    """Raises if the model, as the target or as the draft, cannot take a pass back."""
    stack = fused.runner.stack
    obstacles = {
        "a batch": batch > 1,
        "an encoder-decoder": stack.cross_sublayers,
        "a recurrent state": stack.state_specs,
        "tensor parallelism": fused.runner.tp_group,
    } | {option: getattr(config, option, None) for option in _STOCK_OPTIONS}
    for name in filter(obstacles.get, obstacles):
        raise Unsupported(f"assisted generation with {name}")


class SpeculativeLoop(NativeLoop):
    """Runs one row after its prefill. The host reads each pass's tokens before the next."""

    penalizes_in_kernel = False  # a draft's tokens may be taken back

    def speculate(
        self,
        target: Continuation,
        drafter: Drafter,
        prompt: Prompt,
        logits: Tensor,
        steps: int,
        finish: Finish,
    ) -> tuple[Tensor, bool]:
        """Generates up to `steps` tokens. Returns the prompt with them, and whether it ended."""
        self._ids, self._start = prompt.ids.long(), prompt.ids.size(1)
        self._noise: deque[Tensor] = deque()  # for the next steps, as far as a draft has needed it
        tokens: list[int] = prompt.ids[0, int(prompt.padding[0]) :].tolist()
        new, ended = self._accept(logits, [])
        while not ended and (left := steps - self._steps) > 0:
            tokens += new
            draft = drafter(tokens, int(max(min(left, target.room(), MAX_DRAFT + 1) - 1, 0)))
            with target.logits([tokens[-1], *draft]) as rows:
                new, ended = self._accept(finish(rows), draft)
            target.keep(len(new))
        return self._ids, ended

    def guess(self, logits: Tensor, drafted: list[Tensor]) -> Tensor:
        """Returns a draft model's token for the step after those `drafted`, on the device."""
        if self._argmax:
            return self._likeliest(logits, len(drafted)).clamp_min_(0)
        self._forbid(logits, self._steps + len(drafted))
        if self._processors and self.has_pure_processors:
            ids = torch.cat([self._ids, *(token[None] for token in drafted)], 1)
            logits = self._processors(ids, logits.float())
        return self._pick(logits, len(drafted)).clamp_min_(0)

    @property
    def _steps(self) -> int:
        return self._ids.size(1) - self._start

    def _accept(self, rows: Tensor, draft: list[int]) -> tuple[list[int], bool]:
        """Takes a token from each row, up to the first that differs from the draft or ends it."""
        likeliest = self._likeliest(rows, 0).tolist() if self._argmax else None
        new: list[int] = []
        for row, drafted in enumerate([*draft, None]):
            token = likeliest[row] if likeliest else self._next_token(rows[row : row + 1])
            check_tokens([token])
            new.append(token)
            self._ids = torch.nn.functional.pad(self._ids, (0, 1), value=token)
            ended = bool(self._criteria) and bool(self._criteria(self._ids, self.scores))
            if (ended := ended or token in self.stop_ids) or token != drafted:
                break
        if self._streamer is not None:  # a row, as in stock's assisted loop
            self._streamer.put(torch.tensor([new], device="cpu"))
        return new, ended

    def _likeliest(self, rows: Tensor, ahead: int) -> Tensor:
        for steps, ids in self._bans:
            rows[: max(steps - self._steps - ahead, 0)].index_fill_(1, ids, -math.inf)
        tokens = rows.new_empty(len(rows), dtype=torch.int64)
        Kernels(rows.device).sample(tokens, rows)
        return tokens

    def _next_token(self, logits: Tensor) -> int:
        token = self._pick(self._process(logits, self._steps, lambda: self._ids), 0)
        if self._sampling:
            self._noise.popleft()
        return int(token)

    def _pick(self, scores: Tensor, ahead: int) -> Tensor:
        if not self._sampler:
            return scores.argmax(-1)
        while len(self._noise) <= ahead:
            self._noise.append(exponential_noise(scores))
        return self._sampler.pick(scores, self._noise[ahead])


class LookupDrafter:
    """Drafts from the sequence itself, as much as is likely to pay."""

    def __init__(self, config: Any, cost: PassCost) -> None:
        self._most, self._cost = config.prompt_lookup_num_tokens, cost
        self._lookup = PromptLookup(config.max_matching_ngram_size)
        if not (isinstance(self._most, int) and self._most > 0):
            raise Unsupported(f"prompt_lookup_num_tokens={self._most!r}")

    def __call__(self, tokens: list[int], most: int) -> list[int]:
        draft, chances = self._lookup.propose(tokens, min(most, self._most))
        return draft[: choose_lengths([chances], self._cost)[0]]


class ModelDrafter:
    """Drafts with a smaller model, which reads the prompt only once a draft is likely to pay."""

    def __init__(
        self,
        loop: SpeculativeLoop,
        cost: PassCost,
        fused: FusedForward,
        head: Linear,
        finish: Finish,
        most: int | None,
    ) -> None:
        runner, self._loop, self._finish, self._most = fused.runner, loop, finish, most or MAX_DRAFT
        self._costs, self._acceptance = (cost, PassCost.of(runner, head)), Acceptance()
        self._cache = DenseKvCache(runner.stack.cache_specs, 1, 0, 0, runner.device)
        nothing = Prompt(torch.empty(1, 0), self._cache, np.zeros(1, np.int64), np.full(1, -1))
        self.model = Continuation(runner, head, nothing._replace(adapters=fused.adapters.active()))
        self._draft: list[int] = []
        self._known = 0  # tokens that the sequence had before the last draft

    def __call__(self, tokens: list[int], most: int) -> list[int]:
        model, new = self.model, tokens[self._known :]
        self._acceptance.observe(self._draft, new)
        model.keep(common_prefix(self._draft[:-1], new))  # the last drafted token was never run
        pending = tokens[self._cache.length :]
        most = int(min(most, self._most, model.room() - len(pending)))
        (length,) = choose_lengths([[self._acceptance.rate] * most], *self._costs)
        drafted: list[Tensor] = []
        for step in range(length):
            ids = drafted[-1] if step else pending
            with model.logits(ids, after=max(step - 1, 0), last_only=True) as logits:
                drafted.append(self._loop.guess(self._finish(logits), drafted))
            if not step:
                model.keep(len(pending))
        self._draft, self._known = torch.cat(drafted).tolist() if drafted else [], len(tokens)
        return self._draft
