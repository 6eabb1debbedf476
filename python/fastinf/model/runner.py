"""Runs passes: short ones by replaying a recording, long ones a kernel at a time."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fastinf.model.batch import Batch
from fastinf.model.kv import KvStore
from fastinf.model.spec import ModelSpec
from fastinf.model.stack import Pass, Shape
from fastinf.model.weights import Linear, Weights
from fastinf.ops._kernels import Kernels, max_recorded_tokens, record, stream_handle

# Bounds on the recordings that wait for reuse. The least recently used go first.
MAX_IDLE_RECORDINGS = 32
MAX_IDLE_TOKENS = 2048


class _Recording(NamedTuple):
    key: Hashable
    tokens: int
    buffers: Pass
    replay: Callable[[], None]


class Runner:
    """One model's stack, for any number of threads and streams."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.weights = spec, weights
        self.device, self.dtype = weights.device, weights.dtype
        # A device that runs behind the host makes idle rows cheap and waiting dear.
        self.asynchronous = self.device.type == "cuda"
        self._max_recorded = max_recorded_tokens(weights.layers[0].mlp.into.weight, self.dtype)
        self._idle: list[_Recording] = []
        self._lock = threading.Lock()

    def forward(
        self,
        batch: Batch,
        size: tuple[int, int],
        store: KvStore | None,
        embeds: Tensor | None,
        states: list[Tensor] | None,
    ) -> Tensor:
        """The last hidden states as a new [*size, width] tensor, with zeros for padding.

        `states`, if given, receives the same for the stack's input and for each layer's output.
        """
        tokens = len(batch.positions)
        shape = Shape(
            tokens,
            len(batch.sequences),
            batch.max_rows,
            cached=store is not None,
            typed=batch.types is not None,
            embedded=embeds is not None,
        )

        def unpack(buffers: Pass, packed: Tensor, *, copy: bool = True) -> Tensor:
            packed = packed[:tokens]
            if batch.places is not None:
                padded = packed.new_zeros(size[0] * size[1], packed.shape[1])
                return padded.index_copy_(0, buffers.places[:tokens], packed).view(*size, -1)
            return (packed.clone() if copy else packed).view(*size, -1)

        if states is None and tokens <= self._max_recorded:
            with self.borrow(shape) as (buffers, run):
                buffers.load(batch, store, embeds)
                run()
                return unpack(buffers, buffers.output)
        buffers = Pass(self.spec, self.weights, shape, None, reused=False)
        buffers.load(batch, store, embeds)
        observe = None if states is None else lambda hidden: states.append(unpack(buffers, hidden))
        buffers.launch(Kernels(self.device), observe)
        return unpack(buffers, buffers.output, copy=False)

    @contextmanager
    def borrow(
        self, shape: Shape, head: Linear | None = None
    ) -> Iterator[tuple[Pass, Callable[[], None]]]:
        """Lends a pass at least as large as `shape`, and the function that runs it."""
        if shape.tokens > self._max_recorded:
            buffers = Pass(self.spec, self.weights, shape, head, reused=False)
            kernels = Kernels(self.device)
            yield buffers, lambda: buffers.launch(kernels)
            return
        recording = self._take(self._bucket(shape), head)
        yield recording.buffers, recording.replay
        # Not after an exception, whose traceback may still hold views of the buffers.
        with self._lock:
            self._idle.append(recording)
            while (
                len(self._idle) > MAX_IDLE_RECORDINGS
                or sum(idle.tokens for idle in self._idle) > MAX_IDLE_TOKENS
            ):
                del self._idle[0]

    def forget(self) -> None:
        """Frees the recordings that are not in use."""
        with self._lock:
            self._idle.clear()

    def _bucket(self, shape: Shape) -> Shape:
        if not self.asynchronous:
            return shape
        tokens, sequences, max_rows = (min(_round_up(n), self._max_recorded) for n in shape[:3])
        return Shape(tokens, max(sequences, shape.sequences), max_rows, *shape[3:])

    def _take(self, shape: Shape, head: Linear | None) -> _Recording:
        # A returned recording may still be running, so only its own stream may use it next.
        stream = stream_handle(self.device)
        head_key = head and [(part.data_ptr(), part.shape) for part in head if part is not None]
        key = (shape, stream, *(head_key or ()))
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if self._idle[index].key == key:
                    return self._idle.pop(index)
        with torch.inference_mode(False):
            buffers = Pass(self.spec, self.weights, shape, head, reused=True)
            return _Recording(key, shape.tokens, buffers, record(self.device, buffers.launch))


def _round_up(count: int) -> int:
    """To 1, 2, 4, 8 or a multiple of 16."""
    return 1 << (count - 1).bit_length() if count <= 16 else -(-count // 16) * 16
