"""Runs passes: short ones by replaying a recording, long ones a kernel at a time."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastinf.model.batch import Batch
from fastinf.model.inputs import Shape
from fastinf.model.kv import KvPages, KvStore
from fastinf.model.ranks import Ranks
from fastinf.model.spec import ModelSpec
from fastinf.model.stack import Pass
from fastinf.model.weights import Linear, Weights
from fastinf.ops._kernels import Kernels, max_recorded_tokens, record, stream_handle
from fastinf.ops._quantized import Quantized, Weight

# Bounds on the recordings that wait for reuse. The least recently used go first.
MAX_IDLE_RECORDINGS = 32
MAX_IDLE_TOKENS = 2048

# Page tables come in a few widths, so that a recording lasts while its sequences grow.
_MIN_PAGE_COLUMNS = 64


class _Recording(NamedTuple):
    key: Hashable
    tokens: int
    buffers: Pass
    replay: Callable[[], None]


class Runner:
    """One model's stack, for any number of threads and streams."""

    def __init__(self, spec: ModelSpec, weights: Weights, ranks: Ranks | None = None) -> None:
        self.spec, self.weights, self.ranks = spec, weights, ranks
        self.device, self.dtype = weights.device, weights.dtype
        first = weights.layers[0].attention.into.weight
        self.encoding = first.encoding if isinstance(first, Quantized) else None
        # A device that runs behind the host makes idle rows cheap and waiting dear.
        self.asynchronous = self.device.type == "cuda"
        distinct = {weight.shape: weight for weight in weights.linears()}
        self._max_recorded = min(
            max_recorded_tokens(weight, self.dtype) for weight in distinct.values()
        )
        self._idle: list[_Recording] = []
        self._lock = threading.Lock()
        self.turn = ranks.turn if ranks else nullcontext()

    def __str__(self) -> str:
        text = f"{self.dtype} on {self.device}"
        text += f", {self.encoding} weights" if self.encoding else ""
        return text + (f", rank {self.ranks.rank} of {self.ranks.size}" if self.ranks else "")

    def forward(
        self,
        batch: Batch,
        size: tuple[int, int],
        store: KvStore | None,
        embeds: Tensor | None,
        states: list[Tensor] | None,
    ) -> Tensor:
        """The last hidden states as a new [*size, width] tensor, with zeros for padding.

        If the batch has picks, the result is [picks, 1, width] instead.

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
            picks=0 if batch.picks is None else len(batch.picks),
        )
        self._expect_same(batch, embeds)

        def unpack(buffers: Pass, packed: Tensor, *, copy: bool = True) -> Tensor:
            if shape.picks:
                return packed[: shape.picks, None].clone()
            packed = packed[:tokens]
            if batch.places is not None:
                padded = packed.new_zeros(size[0] * size[1], packed.shape[1])
                return padded.index_copy_(0, buffers.inputs.places[:tokens], packed).view(*size, -1)
            return (packed.clone() if copy else packed).view(*size, -1)

        if states is None and tokens <= self._max_recorded:
            with self.borrow(shape) as (buffers, run):
                buffers.load(batch, store, embeds)
                run()
                return unpack(buffers, buffers.output)
        buffers = Pass(self.spec, self.weights, self.ranks, shape, None, reused=False)
        buffers.load(batch, store, embeds)
        observe = None if states is None else lambda hidden: states.append(unpack(buffers, hidden))
        buffers.launch(Kernels(self.device), observe)
        return unpack(buffers, buffers.output, copy=False)

    @contextmanager
    def logits(self, batch: Batch, cache: KvPages, head: Linear) -> Iterator[Tensor]:
        """Lends the [sequences, vocabulary] logits of each sequence's last token.

        With `batch.picks`, which must not be empty, they are those tokens' instead. Sequences of
        one token are quickest when they come first, and a pass of nothing else is recorded.
        """
        assert batch.pages is not None
        first, rows = batch.sequences.T[:2]
        width = max(_MIN_PAGE_COLUMNS, 1 << (batch.pages.shape[1] - 1).bit_length())
        shape = Shape(len(batch.positions), len(rows), batch.max_rows, cached=True, pages=width)
        if batch.max_rows > 1 and batch.picks is None:
            batch = replace(batch, picks=first + rows - 1)
        if batch.picks is not None:
            shape = shape._replace(picks=len(batch.picks), singles=int((rows > 1).argmax()))
        with self.turn, self.borrow(shape, head, recorded=batch.picks is None) as (buffers, run):
            self._expect_same(batch)
            buffers.load(batch, cache)
            run()
            yield capped(buffers.output[: shape.picks or len(rows)], self.spec.logit_cap)

    @contextmanager
    def borrow(
        self, shape: Shape, head: Linear | None = None, *, recorded: bool = True
    ) -> Iterator[tuple[Pass, Callable[[], None]]]:
        """Lends a pass at least as large as `shape`, and the function that runs it."""
        if not recorded or shape.tokens > self._max_recorded:
            buffers = Pass(self.spec, self.weights, self.ranks, shape, head, reused=False)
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

    def _expect_same(self, batch: Batch, embeds: Tensor | None = None) -> None:
        if self.ranks:
            arrays = (batch.sequences, batch.positions, batch.ids, batch.types, batch.picks)
            content = b"".join(array.tobytes() for array in arrays if array is not None)
            self.ranks.expect_same("inputs", content, self.device)
            if embeds is not None:
                self.ranks.expect_close("inputs", embeds)

    def _bucket(self, shape: Shape) -> Shape:
        if not self.asynchronous:
            return shape
        tokens, sequences, max_rows = (min(_round_up(n), self._max_recorded) for n in shape[:3])
        return Shape(tokens, max(sequences, shape.sequences), max_rows, *shape[3:])

    def _take(self, shape: Shape, head: Linear | None) -> _Recording:
        # A returned recording may still be running, so only its own stream may use it next.
        stream = stream_handle(self.device)
        key = (shape, stream, *map(_identity, head or ()))
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if self._idle[index].key == key:
                    return self._idle.pop(index)
        with torch.inference_mode(False):
            buffers = Pass(self.spec, self.weights, self.ranks, shape, head, reused=True)
            return _Recording(key, shape.tokens, buffers, record(self.device, buffers.launch))


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """In place."""
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def _identity(part: Weight | None) -> Hashable:
    memory = part.codes if isinstance(part, Quantized) else part
    return None if memory is None else (memory.data_ptr(), memory.shape)


def _round_up(count: int) -> int:
    """To 1, 2, 4, 8 or a multiple of 16."""
    return 1 << (count - 1).bit_length() if count <= 16 else -(-count // 16) * 16
