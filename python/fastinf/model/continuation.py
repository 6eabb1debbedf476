"""One sequence on a dense cache, whose passes take several tokens and may be taken back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from fastinf.kernels.operands import sequence_table
from fastinf.model.batch import Batch
from fastinf.model.decoding import STEPS_AHEAD, Prompt
from fastinf.model.runner import Runner
from fastinf.model.speculation import MAX_DRAFT
from fastinf.model.weights import Linear


class Continuation:
    """Runs tokens after a prompt of one row. They count as cached only once they are kept."""

    def __init__(self, runner: Runner, head: Linear, prompt: Prompt) -> None:
        self._runner, self._head = runner, head
        self._cache, self._adapters = prompt.cache, prompt.adapters
        self._padding, self._position = int(prompt.padding[0]), int(prompt.last_positions[0]) + 1
        self.passes = 0

    def room(self) -> float:
        """Returns how many tokens one pass may take and still give each its own result.

        Past the limit of a dynamic RoPE, that would depend on the pass's last position.
        """
        stack = self._runner.stack
        limits = [rope.limit for rope in stack.ropes if rope.stretch] + [stack.max_positions]
        return min(filter(None, limits), default=np.inf) - self._position

    @contextmanager
    def logits(
        self, ids: Sequence[int] | Tensor, *, after: int = 0, last_only: bool = False
    ) -> Iterator[Tensor]:
        """Runs tokens that follow `after` others which are not kept yet, and lends their logits."""
        cache, count = self._cache, len(ids)
        if (end := cache.length + after + count) > cache.capacity:
            cache.reserve(end + STEPS_AHEAD)
        positions = np.arange(count) + self._position + after
        sequences = sequence_table([count], cache.length + after - self._padding, self._padding)
        batch = Batch(sequences, count, int(positions[-1]), positions, adapters=self._adapters)
        if isinstance(ids, Tensor):
            batch.device_ids = ids
        else:
            batch.ids = np.array(ids)
        if last_only and count > 1:
            batch.logits_indices = np.array([count - 1])
        with self._runner.step(batch, cache, self._head, repeats=count <= MAX_DRAFT + 1) as step:
            self.passes += 1
            yield step.run()

    def keep(self, count: int) -> None:
        """Commits the next `count` verified tokens to the KV cache."""
        self._cache.length += count
        self._position += count
