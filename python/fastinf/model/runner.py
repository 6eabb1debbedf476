"""Runs passes: those that recur by replaying a recording, the rest a kernel at a time."""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastinf.kernels.backends import backend_for
from fastinf.kernels.launch import DTYPES, Kernels, prefers_blas, stream_handle
from fastinf.kernels.operands import MAX_KEYS
from fastinf.kernels.recording import record
from fastinf.kernels.weight import QuantizedMatrix, encoding_of
from fastinf.kernels.workspace import Workspace
from fastinf.model.batch import Batch
from fastinf.model.forward_pass import ForwardPass
from fastinf.model.kv_cache import DenseKvCache, KvCache, PagedKvCache
from fastinf.model.layers.attention import Attention
from fastinf.model.recordings import MAX_IDLE_BYTES, Recording, RecordingCache
from fastinf.model.shape import Members, Shape, bucket, group_sequences, shape_of
from fastinf.model.stack import Stack
from fastinf.model.weights import Linear
from fastinf.parallel.group import TPGroup
from fastinf.quant.quantizer import lowest_precision

# Passes of up to so many tokens are recorded whatever memory they take, if the back end allows.
_ALWAYS_RECORDED_TOKENS = 512
_SHARDED_RECORDED_TOKENS = 1024


class Step(NamedTuple):
    """A pass with a batch loaded into it. Its buffers may have more rows than the batch needs."""

    forward_pass: ForwardPass
    launch: Callable[[], None]
    rows: int  # of the output, that belong to the batch

    def run(self) -> Tensor:
        """Launches the pass, and returns its output in a buffer that the next pass overwrites."""
        self.launch()
        return self.forward_pass.output[: self.rows]


class Runner:
    """Runs one model's stack, from any number of threads and streams."""

    def __init__(self, stack: Stack, tp_group: TPGroup | None = None) -> None:
        self.stack, self.spec, self.tp_group = stack, stack.spec, tp_group
        self.device, self.dtype = stack.device, stack.dtype
        self.encodings = {encoding_of(linear.weight) for linear in stack.projections}
        self.encoding = lowest_precision(sorted(filter(None, self.encodings)))
        # A GPU runs behind the host. There idle rows are cheap, and waiting for a result is not.
        self.asynchronous = self.device.type == "cuda"
        self.max_recorded = max_recorded_tokens(stack, sharded=tp_group is not None)
        self._sdpa_rows = _sdpa_rows(stack)
        self.recordings = RecordingCache(self.device)
        self._exclusive: WeakKeyDictionary[object, RecordingCache] = WeakKeyDictionary()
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

    @contextmanager
    def step(
        self,
        batch: Batch,
        cache: KvCache | None,
        head: Linear | None = None,
        *,
        repeats: bool = False,
        recordings: RecordingCache | None = None,
    ) -> Iterator[Step]:
        """Loads a batch into a pass, which the caller has to itself until the block ends.

        Its output has a row for each of `batch.logits_indices`, or else for each token: logits with
        a `head`, and the last hidden states without. A pass is recorded once its shape recurs, or
        at once if the caller `repeats` it. `recordings` replaces those that all callers share.
        """
        recordings = self.recordings if recordings is None else recordings
        shape, members = self._shape_of(batch, cache)
        rows, stream = shape.num_logits or shape.tokens, stream_handle(self.device)
        may_record = shape.tokens <= self.max_recorded and not (batch.multimodal or batch.observe)
        # A CPU records exact shapes, and an engine's mixed ones recur too seldom to pay.
        may_record &= self.asynchronous or repeats or len(shape.groups) == 1
        # Even before it is recorded, so that the first call and later ones agree bit for bit.
        has_idle_rows = may_record and self.asynchronous
        shape = bucket(shape) if has_idle_rows else shape
        shared, recording = recordings.claim(stream), None
        try:
            if may_record:
                key = _key(shape, head, stream, shared)
                recording = recordings.take(key)
                if not recording and (repeats or recordings.admits(key)):
                    recording = self._record(key, shape, head, shared)
            if recording:
                step = Step(recording.forward_pass, recording.replay, rows)
            else:
                memory = shared if recordings.exclusive else None
                workspace = Workspace(self.device, memory, zeroed=has_idle_rows)
                forward_pass = ForwardPass(self.stack, self.tp_group, shape, head, workspace)
                kernels = Kernels(self.device, workspace=workspace)
                step = Step(forward_pass, partial(forward_pass.launch, kernels), rows)
            step.forward_pass.load(batch, cache, members)
            yield step
        finally:
            recordings.release(shared)
        if recording:  # not after an exception, whose traceback may still hold views of its buffers
            recordings.put(recording)

    def forward(
        self,
        batch: Batch,
        size: tuple[int, int],
        cache: DenseKvCache | None,
        states: list[Tensor] | None,
    ) -> Tensor:
        """Returns the last hidden states as a new [*size, width] tensor, with zeros for padding.

        With `batch.logits_indices`, the result is [those tokens, 1, width] instead. `states`, if
        given, receives the hidden states before the first layer and after each.
        """
        tokens = len(batch.positions)
        self.expect_same(batch)

        def unpack(packed: Tensor) -> Tensor:
            if batch.logits_indices is not None:
                return packed[:, None].clone()
            if batch.unpad_indices is None:
                return packed[:tokens].clone().view(*size, -1)
            padded = packed.new_zeros(size[0] * size[1], packed.shape[1])
            real = step.forward_pass.inputs.unpad_indices[:tokens]
            return padded.index_copy_(0, real, packed[:tokens]).view(*size, -1)

        if states is not None:
            batch.observe = lambda hidden: states.append(unpack(hidden))
        with self.step(batch, cache) as step:
            return unpack(step.run())

    def forget(self, owner: object = None) -> None:
        """Frees the exclusive recordings of `owner`, or else those that all callers share."""
        if owner is None:
            self.recordings = RecordingCache(self.device)
        else:
            self._exclusive.pop(owner, None)

    def recordings_for(self, owner: object) -> RecordingCache:
        """Returns an exclusive cache, which lasts as long as both `owner` and these weights do."""
        if owner not in self._exclusive:
            self._exclusive[owner] = RecordingCache(self.device, exclusive=True)
        return self._exclusive[owner]

    def record_ahead(
        self, batch: Batch, cache: KvCache, head: Linear, into: RecordingCache
    ) -> Recording:
        """Returns a pinned recording of the batch's bucket, loaded and ready for capture.

        It shares the workspace of `into`, which serves it to `step` once it has been `put` there.
        """
        shape, members = self._shape_of(batch, cache)
        shape, stream = bucket(shape), stream_handle(self.device)
        shared = into.claim(stream)
        try:
            key = _key(shape, head, stream, shared)
            recording = self._record(key, shape, head, shared, for_capture=True)
        finally:
            into.release(shared)
        recording.forward_pass.load(batch, cache, members)
        return recording._replace(pinned=True)

    def expect_same(self, batch: Batch) -> None:
        """Under tensor parallelism, raises on every rank unless all have this batch."""
        if self.tp_group:
            arrays = (batch.sequences, batch.positions, batch.ids, batch.types)
            given = (array for array in (*arrays, batch.logits_indices) if array is not None)
            self.tp_group.expect_same("inputs", b"".join(a.tobytes() for a in given))
            if batch.embeds is not None:
                self.tp_group.expect_close("inputs", batch.embeds)

    def _shape_of(self, batch: Batch, cache: KvCache | None) -> tuple[Shape, list[Members]]:
        sdpa_rows = self._sdpa_rows
        if isinstance(cache, PagedKvCache) and cache.is_int8:  # SDPA would not see the codes
            sdpa_rows = math.inf
        elif cache is None and self.dtype != torch.float32 and batch.max_rows >= sdpa_rows:
            # Padding needs a mask, which SDPA's fastest kernels do not take.
            sdpa_rows = math.inf if batch.sequences[:, 3].any() else sdpa_rows
        members = group_sequences(batch, sdpa_rows)
        return shape_of(batch, cache, members), members

    @torch.inference_mode(False)
    def _record(
        self,
        key: Hashable,
        shape: Shape,
        head: Linear | None,
        shared: Workspace | None,
        *,
        for_capture: bool = False,
    ) -> Recording:
        workspace = Workspace(self.device, shared, zeroed=True)
        forward_pass = ForwardPass(self.stack, self.tp_group, shape, head, workspace)
        replay = record(
            self.device,
            forward_pass.launch,
            workspace=workspace,
            libraries=True,
            for_capture=for_capture,
        )
        return Recording(key, forward_pass, replay, workspace.nbytes + forward_pass.inputs.nbytes)


def max_recorded_tokens(stack: Stack, *, sharded: bool) -> int:
    """Returns the most tokens in a recorded pass: about as many as the shared workspace holds.

    That is fewer for a wider model, whose longer passes hide the host's time anyway.
    """
    backend, size = backend_for(stack.device), stack.dtype.itemsize
    most, room = backend.max_recorded_tokens, MAX_IDLE_BYTES[stack.device.type]
    if sharded:  # ranks may differ in width, but must round their passes alike
        return min(_SHARDED_RECORDED_TOKENS, most)
    weights = stack.distinct_weights
    dequantized = [
        math.prod(weight.shape)
        for weight in weights
        if (encoding := encoding_of(weight))
        and prefers_blas(backend, stack.dtype, encoding, most, *weight.shape)
    ]
    fitting = (room - size * max(dequantized, default=0)) // stack.activation_bytes
    return min(max(fitting, _ALWAYS_RECORDED_TOKENS), most)


def _sdpa_rows(stack: Stack) -> float:
    """Returns the length from which SDPA is faster for some layer, which may be infinite."""
    backend, dtype = backend_for(stack.device), DTYPES.index(stack.dtype)
    attention = (part for part in stack.cached_sublayers if isinstance(part, Attention))
    head_dims = {part.head_dim for part in attention if part.options.is_plain}

    def is_faster(rows: int) -> bool:
        return any(backend.prefers_sdpa(dtype, rows, head_dim) for head_dim in head_dims)

    return bisect_left(range(MAX_KEYS), True, key=is_faster) if is_faster(MAX_KEYS) else math.inf


def _key(shape: Shape, head: Linear | None, stream: int, shared: Workspace | None) -> Hashable:
    """A returned recording may still be running, so only its own stream may use it next."""
    if head is None:
        return shape, stream, shared
    weight = head.weight.codes if isinstance(head.weight, QuantizedMatrix) else head.weight
    bias = None if head.bias is None else head.bias.data_ptr()
    return shape, stream, shared, weight.data_ptr(), weight.shape, bias
