"""Makes the CPU back end plan as an H100's does, and then launch nothing.

The bindings still check every argument. This file and `rows.py` also run on the release that is
compared with, so they use only what both have.
"""

import gc
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fastinf.kernels import backends
from fastinf.model import recordings
from fastinf.model.runner import Runner

TOKEN_IDS = range(1000, 30000)  # which every vocabulary here has
_SMS = 132


@dataclass
class _State:
    muted: bool = False
    shrink: int = 1  # how much narrower the model is than the real one
    counts: Counter[str] | None = None  # of the calls that the driver's time would go on
    script: Tensor | None = None  # the token to sample at each step, in place of a random one
    random_ids: Tensor = field(
        default_factory=lambda: torch.randint(TOKEN_IDS.start, TOKEN_IDS.stop, (1 << 16,))
    )


state = _State()


def count(what: str) -> None:
    if state.counts is not None:
        state.counts[what] += 1


class _MutedQueue:
    """Gives each op to a recording that is never replayed, and makes up the results."""

    def __init__(self, queue: Any, recording: bool) -> None:
        self._queue, self._is_counted = queue, state.counts is not None and not recording

    def __getattr__(self, op: str) -> Callable[..., None]:
        if self._is_counted:
            count("ops")
            return getattr(self._queue, op)
        return vars(self).setdefault(op, getattr(self._queue, op))

    def finish(self, *options: Any) -> Any:
        part = SimpleNamespace(replay=lambda _: count("graphs"), kernels=[])
        return self._queue.finish(*options) and part

    def sample(self, tokens: Tensor, logits: Tensor, draws: Tensor | None, *rest: Any) -> None:
        count("ops")
        self._queue.sample(tokens, logits, draws, *rest)
        if state.script is None or draws is None:
            start = random.randrange(len(state.random_ids) - len(tokens))
            tokens.copy_(state.random_ids[start : start + len(tokens)])
        else:
            tokens.copy_(state.script[draws[:, 1]])  # by each draw's step


class _H100:
    """A back end with the thresholds of csrc/cuda/dispatch.cpp, for the model's real widths."""

    max_recorded_tokens = 8192

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def prefers_blas(self, dtype: int, encoding: int, tokens: int, rows: int, depth: int) -> bool:
        if dtype == 0:  # float32
            return tokens > (16 if encoding else 4)
        work = tokens * rows * depth * state.shrink**2
        return tokens > (512 if encoding else 64) and work > 10**7 * _SMS

    def queue(self, stream: int, allocate: Any, recording: bool) -> Any:
        if not state.muted:
            return self._real.queue(stream, allocate, recording)
        return _MutedQueue(self._real.queue(stream, allocate, True), recording)


def plan_as_h100() -> None:
    """From now on, passes are rounded, recorded and overlapped as on a GPU."""
    cpu = torch.device("cpu")
    backends.BACKENDS[cpu] = _H100(backends.backend_for(cpu))  # type: ignore[assignment]
    recordings.MAX_IDLE_BYTES["cpu"] = recordings.MAX_IDLE_BYTES["cuda"]
    Runner.asynchronous = property(lambda _: True, lambda *_: None)  # type: ignore[assignment]


@contextmanager
def muted() -> Iterator[None]:
    """Launches no kernel in the block, and has torch's products return at once."""

    def mm(x: Tensor, weight: Tensor, *, out: Tensor) -> Tensor:
        count("cuBLAS")
        return out if out.numel() else x.new_empty(x.size(0), weight.size(1))

    def linear(x: Tensor, weight: Tensor, _: Tensor | None) -> Tensor:
        count("cuBLAS")
        return x.new_empty(*x.shape[:-1], weight.size(0))

    with ExitStack() as stack:
        patch = partial(mock.patch.object, create=True)
        stack.enter_context(patch(torch, "mm", mm))
        stack.enter_context(patch(torch, "addmm", lambda _, *rest, out: mm(*rest, out=out)))
        stack.enter_context(patch(Tensor, "addmm_", lambda *_: count("cuBLAS")))
        stack.enter_context(patch(torch.nn.functional, "linear", linear))  # BERT's pooler
        stack.enter_context(patch(state, "muted", True))
        gc.collect()
        gc.freeze()  # as the server does
        stack.callback(gc.unfreeze)
        yield
