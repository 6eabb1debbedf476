"""Runs passes: short ones that recur by replaying a recording, the rest a kernel at a time."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fastinf.kernels.launch import Kernels, max_recorded_tokens, record, stream_handle
from fastinf.kernels.weight import QuantizedMatrix, encoding_of
from fastinf.model.batch import Batch
from fastinf.model.forward_pass import ForwardPass
from fastinf.model.inputs import Shape
from fastinf.model.kv_cache import DenseKvCache, PagedKvCache
from fastinf.model.recordings import MAX_IDLE_BYTES, Recording, RecordingCache
from fastinf.model.stack import Stack
from fastinf.model.weights import Linear
from fastinf.parallel.group import TPGroup
from fastinf.quant.quantizer import lowest_precision

# Page tables come in a few widths, so that a recording lasts while its sequences grow.
_MIN_PAGE_COLUMNS = 64
# Attention's idle blocks exit at once, so a recording's bounds on these may be generous.
_MIN_ROWS = 64
_MIN_UNCACHED_SEQUENCES = 8

_Lent = tuple[ForwardPass, Callable[[], None]]  # a pass, and the function that runs it


class Runner:
    """Runs one model's stack, from any number of threads and streams."""

    def __init__(self, stack: Stack, tp_group: TPGroup | None = None) -> None:
        self.stack, self.spec, self.tp_group = stack, stack.spec, tp_group
        self.device, self.dtype = stack.device, stack.dtype
        self.encodings = {encoding_of(linear.weight) for linear in stack.projections}
        self.encoding = lowest_precision(sorted(filter(None, self.encodings)))
        # A GPU runs behind the host. There idle rows are cheap, and waiting for a result is not.
        self.asynchronous = self.device.type == "cuda"
        distinct = {w.shape: w for part in stack.sublayers for w in part.linear_weights()}
        self._max_recorded = min(
            max_recorded_tokens(weight, self.dtype) for weight in distinct.values()
        )
        self._idle = RecordingCache(MAX_IDLE_BYTES[self.device.type])
        self.turn = tp_group.turn if tp_group else nullcontext()
        if self.device.type == "cuda":
            # Fusing has just written weights on this stream, and any other may read them next.
            torch.cuda.current_stream(self.device).synchronize()

    def __str__(self) -> str:
        text = f"{self.dtype} on {self.device}"
        if self.encoding:
            names = " and ".join(sorted(filter(None, self.encodings)))
            text += f", {'' if all(self.encodings) else 'partly '}{names} weights"
        return text + (
            f", rank {self.tp_group.rank} of {self.tp_group.size}" if self.tp_group else ""
        )

    def forward(
        self,
        batch: Batch,
        size: tuple[int, int],
        cache: DenseKvCache | None,
        embeds: Tensor | None,
        states: list[Tensor] | None,
    ) -> Tensor:
        """Returns the last hidden states as a new [*size, width] tensor, with zeros for padding.

        With `batch.logits_indices`, the result is [those tokens, 1, width] instead. `states`, if
        given, receives the hidden states before the first layer and after each.
        """
        tokens = len(batch.positions)
        shape = Shape(
            tokens,
            len(batch.sequences),
            batch.max_rows,
            cached=cache is not None,
            typed=batch.types is not None,
            embedded=embeds is not None,
            num_logits=0 if batch.logits_indices is None else len(batch.logits_indices),
            fan_out=batch.cross.fan_out if batch.cross else 1,
            adapters=batch.adapters,
        )
        self._expect_same(batch, embeds)

        def unpack(forward_pass: ForwardPass, packed: Tensor, *, copy: bool = True) -> Tensor:
            if shape.num_logits:
                return packed[: shape.num_logits, None].clone()
            packed = packed[:tokens]
            if batch.unpad_indices is not None:
                padded = packed.new_zeros(size[0] * size[1], packed.shape[1])
                real = forward_pass.inputs.unpad_indices[:tokens]
                return padded.index_copy_(0, real, packed).view(*size, -1)
            return (packed.clone() if copy else packed).view(*size, -1)

        if states is None and not batch.multimodal and tokens <= self._max_recorded:
            with self.borrow(shape, repeats=False) as (forward_pass, run):
                forward_pass.load(batch, cache, embeds)
                run()
                return unpack(forward_pass, forward_pass.output)
        forward_pass = ForwardPass(self.stack, self.tp_group, shape, None, reused=False)
        forward_pass.load(batch, cache, embeds)
        observe = None if states is None else lambda x: states.append(unpack(forward_pass, x))
        forward_pass.launch(Kernels(self.device), observe)
        return unpack(forward_pass, forward_pass.output, copy=False)

    @contextmanager
    def logits(
        self, batch: Batch, cache: PagedKvCache, head: Linear, *, repeats: bool = False
    ) -> Iterator[Tensor]:
        """Runs a pass, and yields the head's output for each sequence's last token, to read now.

        With `batch.logits_indices`, which must not be empty, they are those tokens' instead.
        Sequences of one token are quickest when they come first. A pass of only those is recorded,
        and so is a short one that the caller `repeats`, such as the check of a draft. Its
        `logits_indices` must ascend.
        """
        assert batch.page_tables is not None
        first, rows = batch.sequences.T[:2]
        width = max(_MIN_PAGE_COLUMNS, _power_of_two(batch.page_tables.shape[2]))
        shape = Shape(
            len(batch.positions),
            len(rows),
            batch.max_rows,
            cached=True,
            pages=width,
            int8_cache=cache.is_int8,
            adapters=batch.adapters,
        )
        if batch.cross and batch.cross.pages is not None:
            width = max(_MIN_PAGE_COLUMNS, _power_of_two(batch.cross.pages.shape[1]))
            shape = shape._replace(cross_pages=width)
        if batch.max_rows > 1 and batch.logits_indices is None:
            batch = replace(batch, logits_indices=first + rows - 1)
        count = len(rows if batch.logits_indices is None else batch.logits_indices)
        if repeats and count == shape.tokens:
            batch = replace(batch, logits_indices=None)
        if batch.logits_indices is not None:
            decodes = 0 if repeats else int((rows > 1).argmax())
            shape = shape._replace(num_logits=count, num_decodes=decodes)
        lent: AbstractContextManager[_Lent]
        if repeats or batch.logits_indices is None:
            lent = self.borrow(shape, head, repeats=True)
        else:
            lent = nullcontext(self._unrecorded(shape, head))
        with self.turn, lent as (forward_pass, run):
            self._expect_same(batch)
            forward_pass.load(batch, cache)
            run()
            yield forward_pass.output[:count]

    @contextmanager
    def borrow(self, shape: Shape, head: Linear | None = None, *, repeats: bool) -> Iterator[_Lent]:
        """Yields a pass at least as large as `shape` and a function that runs it, for sole use.

        A short pass is recorded once its shape recurs, or at once if the caller `repeats` it.
        """
        if shape.tokens > self._max_recorded:
            yield self._unrecorded(shape, head)
            return
        shape = self._bucket(shape)
        # A returned recording may still be running, so only its own stream may use it next.
        key = (shape, stream_handle(self.device), head and _identity(head))
        recording = self._idle.take(key)
        if recording is None and not (repeats or self._idle.admits(key)):
            # In the bucket's shape too, so that the first call and later ones agree bit for bit.
            yield self._unrecorded(shape, head, idle_rows=self.asynchronous)
            return
        recording = recording or self._record(key, shape, head)
        yield recording.forward_pass, recording.replay
        # Not after an exception, whose traceback may still hold views of its buffers.
        self._idle.put(recording)

    def forget(self) -> None:
        """Frees the recordings that are not in use."""
        self._idle.clear()

    def _expect_same(self, batch: Batch, embeds: Tensor | None = None) -> None:
        if self.tp_group:
            arrays = (batch.sequences, batch.positions, batch.ids, batch.types)
            given = (array for array in (*arrays, batch.logits_indices) if array is not None)
            self.tp_group.expect_same("inputs", b"".join(a.tobytes() for a in given), self.device)
            if embeds is not None:
                self.tp_group.expect_close("inputs", embeds)

    def _bucket(self, shape: Shape) -> Shape:
        """Rounds a shape up to one of a few, so that mixed lengths share recordings."""
        if not self.asynchronous:
            return shape
        tokens = min(_round_up(shape.tokens), self._max_recorded)
        sequences, max_rows = _round_up(shape.sequences), shape.max_rows
        if max_rows > 1:
            max_rows = min(max(_power_of_two(max_rows), _MIN_ROWS), tokens)
            # With a cache, idle sequences would take the place of splits of the keys.
            fewest = 1 if shape.cached else _MIN_UNCACHED_SEQUENCES
            sequences = max(_power_of_two(shape.sequences), fewest)
        return shape._replace(tokens=tokens, sequences=sequences, max_rows=max_rows)

    def _unrecorded(self, shape: Shape, head: Linear | None, *, idle_rows: bool = False) -> _Lent:
        forward_pass = ForwardPass(self.stack, self.tp_group, shape, head, reused=idle_rows)
        return forward_pass, partial(forward_pass.launch, Kernels(self.device))

    @torch.inference_mode(False)
    def _record(self, key: Hashable, shape: Shape, head: Linear | None) -> Recording:
        forward_pass = ForwardPass(self.stack, self.tp_group, shape, head, reused=True)
        nbytes = 0

        def launch(kernels: Kernels) -> None:
            nonlocal nbytes
            forward_pass.launch(kernels)  # which allocates most of the buffers
            nbytes = forward_pass.nbytes + kernels.scratch_bytes

        replay = record(self.device, launch)
        return Recording(key, forward_pass, replay, nbytes)


def _identity(head: Linear) -> Hashable:
    weight = head.weight.codes if isinstance(head.weight, QuantizedMatrix) else head.weight
    return weight.data_ptr(), weight.shape, None if head.bias is None else head.bias.data_ptr()


def _power_of_two(count: int) -> int:
    """Rounds up to a power of two."""
    return 1 << (count - 1).bit_length()


def _round_up(count: int) -> int:
    """Rounds up to 1, 2, 4, 8, a multiple of 16 or, past 128, to the tiled GEMM's 64."""
    step = 16 if count <= 128 else 64
    return _power_of_two(count) if count <= 16 else -(-count // step) * step
