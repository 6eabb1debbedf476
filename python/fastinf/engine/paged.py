"""Runs passes of a replaced language model over a paged KV cache."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fastinf.engine import encoder
from fastinf.engine.adapters import Adapters, Sources
from fastinf.engine.followers import Command, Followers, Message, receive
from fastinf.engine.pages import Chunk, PagePool
from fastinf.engine.pass_input import PassInput
from fastinf.engine.weight_guard import WeightGuard
from fastinf.errors import Unsupported
from fastinf.hf.language import LanguageModel, ShellGuard, language_model
from fastinf.hf.selfcheck import run_probes
from fastinf.kernels.int8_cache import MAX_HEAD_DIM
from fastinf.model.batch import Batch
from fastinf.model.kv_cache import KvCacheSpec, PagedKvCache
from fastinf.model.recordings import Recording, RecordingCache
from fastinf.model.recurrent_state import RecurrentStates, StateSpec
from fastinf.model.runner import Runner
from fastinf.model.speculation import PassCost
from fastinf.model.weights import Linear
from fastinf.parallel.group import TPGroup
from fastinf.policies.composites import Finish
from fastinf.probes.tables import int8_cache_probes

_UNLIMITED = 1 << 60  # positions

_START_TOKENS = 2  # the most that come before an encoder-decoder's answer


Result = TypeVar("Result")


class _Layout(NamedTuple):
    """The properties of the model that the cache and the request checks depend on."""

    dtype: torch.dtype
    device: torch.device
    cache_specs: list[KvCacheSpec]
    state_specs: list[StateSpec]
    vocabulary: int
    outputs: int
    positions: int
    encoder_positions: int | None  # None without an encoder


@dataclass
class _Weights:
    """All that an engine has of the model's weights. It lasts only as long as their runner."""

    guard: WeightGuard
    shell: ShellGuard
    head: Linear
    finish: Finish


class PagedModel:
    """A model, its KV cache and the cache's page pool. Call `changed` before each pass.

    It has neither cache nor pool until `allocate`, so that passes can first be measured.

    Under tensor parallelism the ranks run in lockstep, each with the same calls, unless the first
    calls `lead`. It then sends the others each pass to run, and they `follow`.
    """

    _weights: "weakref.WeakKeyDictionary[Runner, _Weights]"

    def __init__(
        self,
        model: Any,
        page_size: int,
        max_sequences: int,
        int8_cache: bool,
        adapters: Sources | None = None,
    ) -> None:
        self._model = model
        found = self._find()
        runner = found.runner
        self._layout = layout = _layout_of(found)
        self.device, self.dtype, self.tp_group = layout.device, layout.dtype, runner.tp_group
        self.vocabulary, self.outputs = layout.vocabulary, layout.outputs
        if self.outputs > self.vocabulary:
            raise Unsupported("fastinf.Engine cannot run a head with more tokens than embeddings")

        self.adapters = Adapters(model, found, adapters or {})
        self._specs = _as_int8(runner) if int8_cache else layout.cache_specs
        self.page_size, self.max_sequences = page_size, max_sequences
        self.groups, self.positions = len(runner.stack.page_groups), layout.positions
        self._block_bytes = self.groups * PagedKvCache.page_bytes(self._specs, page_size)
        self._state_bytes = sum(spec.nbytes for spec in layout.state_specs)
        self.kv_token_bytes = self._block_bytes // page_size
        self.token_bytes = self.kv_token_bytes + runner.stack.activation_bytes  # in a pass
        self.has_encoder = layout.encoder_positions is not None
        self._positions = layout.positions + (layout.encoder_positions or 0)
        # The stream that allocates the cache, on which the loop runs, and the last to have used it.
        self._own_stream = self._stream = self.current_stream()
        # Whether a pass is launched before the last one's tokens are read.
        self.overlaps, self.max_recorded = runner.asynchronous, runner.max_recorded
        self.followers: Followers | None = None
        self._remember(found)

    @property
    def usable_bytes(self) -> int:
        """The size of a cache that holds the most sequences at their longest."""
        blocks = -(-self.positions // self.page_size)
        return self.max_sequences * (blocks * self._block_bytes + 2 * self._state_bytes)

    @property
    def recordings(self) -> RecordingCache:
        return self._live_runner().recordings_for(self)

    def allocate(self, cache_bytes: int) -> None:
        """Makes the cache and its pool. Recurrent states take up to half of the bytes."""
        state_bytes = self._state_bytes
        slots = state_bytes and min(max(cache_bytes // 2 // state_bytes, 1), self.max_sequences)
        blocks = max(cache_bytes - slots * state_bytes, 0) // self._block_bytes
        if self.tp_group:  # ranks may differ in heads and in memory, so take the smallest counts
            blocks, slots = self.tp_group.minimum([blocks, slots])
        if not blocks:
            raise ValueError(
                f"a cache of {cache_bytes:,} bytes holds no page: one takes "
                f"{self._block_bytes + state_bytes:,} here, so raise cache_bytes"
            )
        self._cache = self.new_cache(blocks, slots)
        self.pool = PagePool(blocks, self.page_size, self._cache.groups, slots)
        # A prompt of an encoder's has pages of its own, of which the last may be nearly empty.
        self.max_context = min(self._positions, (blocks - self.has_encoder) * self.page_size)

    def release(self) -> None:
        """Frees the cache and the recordings. No pass may run afterwards."""
        vars(self).pop("_cache", None)
        if runner := self._runner():
            runner.forget(self)

    def new_cache(self, blocks: int, slots: int) -> PagedKvCache:
        """Returns a cache of so many blocks and, if the model has recurrent states, slots."""
        shift = self.page_size.bit_length() - 1
        cache = PagedKvCache(self._specs, blocks * self.groups, shift, self.device)
        if specs := self._layout.state_specs:
            cache.states = RecurrentStates.allocate(specs, slots, self.device)
        return cache

    def record_ahead(self, inputs: PassInput, cache: PagedKvCache) -> Recording:
        """Returns a recording of the pass's bucket, as `Runner.record_ahead` does."""
        runner = self._live_runner()
        head = self._weights[runner].head
        return runner.record_ahead(self._batch(inputs, cache), cache, head, self.recordings)

    @property
    def lockstep_group(self) -> TPGroup | None:
        """The tensor-parallel group, if every rank runs its own scheduler."""
        return None if self.followers else self.tp_group

    def together(self) -> AbstractContextManager[None]:
        """Returns a context in which input that one rank refuses is an error on all."""
        group = self.lockstep_group
        return group.together() if group else nullcontext()

    def current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

    def adopt_thread(self) -> None:
        """Makes the model's GPU, and the stream that it was made on, this thread's current ones."""
        if self._own_stream is not None:
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(self._own_stream)

    def follow_caller(self) -> None:
        """Orders the loop's next passes after what this thread has queued on its own stream."""
        own, stream = self._own_stream, self.current_stream()
        if own is not None and stream is not None and stream != own:
            own.wait_stream(stream)

    def room_after(self, prompt: int) -> int:
        """Returns the most tokens of an answer to a prompt of this length."""
        room, most = self.max_context - prompt, self._layout.encoder_positions
        if most is None:
            return room
        return min(room, self._layout.positions) - _START_TOKENS if prompt <= most else 0

    def describe_context(self) -> str:
        if self.max_context < self._positions:
            return f"the cache, which holds {self.max_context} (see cache_bytes)"
        prompts, answers = self._layout.encoder_positions, self._layout.positions
        if prompts is None:
            return f"the model's {answers} positions"
        return f"the model's {prompts} positions for a prompt, and {answers} for an answer"

    def changed(self, *, thorough: bool) -> bool:
        """Tells whether the weights have changed since the last call, so the cache is stale.

        `thorough` is as in `WeightGuard.changed`. Gradients must be off.
        """
        if self._is_as_it_was(thorough=thorough):
            return False
        found = self._find()
        weights = self._weights.get(found.runner)
        if not weights or len(found.head.weight) != self.outputs:
            if _layout_of(found) != self._layout:
                raise Unsupported(
                    "the model has another dtype, device or size than when this Engine was made: "
                    "make a new Engine"
                )
        elif self.adapters.are_current(found.adapters) and not weights.guard.changed(
            thorough=thorough
        ):
            # A new head leaves the cache as good as it was.
            weights.head, weights.finish = found.head, found.finish
            weights.shell, self._encoder = ShellGuard(self._model), found.encoder
            return False
        self._remember(found)
        return True

    def run(
        self,
        chunks: list[Chunk],
        read: Callable[[Tensor], Result],
        logits_indices: list[int] | None = None,
        device_ids: Tensor | None = None,
        *,
        repeats: bool = False,
    ) -> Result:
        """Runs a pass, and returns `read` of its logits, which it must not keep.

        They are those of each chunk's last token, or of the tokens at `logits_indices`.
        `device_ids` replace the first ids. A decode step, or a pass that `repeats`, is recorded at
        once, and any other when its shape recurs.
        """
        inputs = PassInput.of(chunks, logits_indices)
        if self.adapters.set:
            names = [sequence.adapter for sequence, _ in chunks]
            inputs = inputs._replace(adapters=self.adapters.indices(names))
        repeats = repeats or len(inputs.ids) == len(chunks)
        self._send(Message(Command.RUN, [repeats], inputs, device_ids))
        try:
            return self._run(inputs, read, device_ids, repeats, compare=not self.followers)
        except BaseException as error:
            if self.followers:  # which may be waiting anywhere in the pass
                self.followers.failure = error
            raise

    def copy_pages(self, pairs: list[tuple[int, int]]) -> None:
        """Copies each (source, target) page."""
        if pairs:
            self._send(Message(Command.COPY, [page for pair in pairs for page in pair]))
            self._take_cache()
            for source, target in pairs:
                self._cache.buffer[:, target] = self._cache.buffer[:, source]

    def check_alive(self) -> None:
        """Raises if the GPU has faulted, or a rank that follows has died."""
        self._send(Message(Command.PING))
        if self._stream is not None:
            self._stream.synchronize()

    def lead(self) -> None:
        """Makes this rank, which must be rank 0, send its passes to the others."""
        assert self.tp_group
        self.followers = self.followers or Followers(self.tp_group)

    def follow(self) -> None:
        """Does what the first rank sends, until it calls `finish`."""
        assert self.tp_group
        while (message := receive(self.tp_group, self.device)).command != Command.STOP:
            command, values, inputs, device_ids = message
            if command == Command.RUN:
                self._run(inputs, lambda _: None, device_ids, bool(values[0]), compare=False)
            elif command == Command.COPY:
                self.copy_pages(list(zip(values[::2], values[1::2], strict=True)))
        self.finish()

    def finish(self) -> None:
        """Dismisses any followers, and waits for the last pass, in which they need this rank."""
        self._send(Message(Command.STOP))
        if self._stream is not None and self.tp_group:
            self._stream.synchronize()

    def _send(self, message: Message) -> None:
        if self.followers:
            self.followers.send(message)

    def _run(
        self,
        inputs: PassInput,
        read: Callable[[Tensor], Result],
        device_ids: Tensor | None,
        repeats: bool,
        *,
        compare: bool,
    ) -> Result:
        """With `compare`, tensor-parallel ranks first check that they have planned alike."""
        runner, cache = self._live_runner(), self._cache
        weights = self._weights[runner]
        self._take_cache()
        batch = self._batch(inputs, cache)
        batch.device_ids = device_ids
        with runner.turn:
            if compare:
                runner.expect_same(batch)
            if len(inputs.source_ids):
                module = self._model.get_encoder()
                encoder.encode(module, runner.stack, cache, inputs, batch.adapters)
            recordings = runner.recordings_for(self)
            with runner.step(
                batch, cache, weights.head, repeats=repeats, recordings=recordings
            ) as step:
                result = read(weights.finish(step.run()))
        self._backbone.count_fused(1)
        return result

    def _batch(self, inputs: PassInput, cache: PagedKvCache) -> Batch:
        batch = inputs.batch(self.groups)
        if len(inputs.adapters):
            batch.adapters, batch.adapter_indices = self.adapters.set, inputs.adapters
        if self.has_encoder:
            batch.cross = encoder.paged_cross(cache, inputs)
        return batch

    def _live_runner(self) -> Runner:
        runner = self._runner()
        assert runner is not None
        return runner

    def _take_cache(self) -> None:
        """Makes the current stream wait for the last one that used the cache."""
        if self._stream is not None and (stream := self.current_stream()) != self._stream:
            assert stream is not None
            stream.wait_stream(self._stream)
            self._cache.buffer.record_stream(stream)
            self._stream = stream

    def _is_as_it_was(self, *, thorough: bool) -> bool:
        """The quick part of `changed`, which is enough while nothing has been touched."""
        with suppress(Unsupported):  # which `_find` will explain
            fused = self._backbone.fused_forward()
            if self._encoder:
                self._encoder.fused_forward()  # for its own guard
            weights = self._weights.get(fused.runner)
            return (
                weights is not None
                and weights.shell.is_untouched()
                and self.adapters.are_current(fused.adapters)
                and not weights.guard.changed(thorough=thorough)
            )
        return False

    def _find(self) -> LanguageModel:
        try:
            with torch.no_grad():
                return language_model(self._model)
        except Unsupported as obstacle:
            name = type(self._model).__name__
            raise Unsupported(
                f"fastinf.Engine cannot run this {name}. Reason: {obstacle}"
            ) from None

    def _remember(self, found: LanguageModel) -> None:
        # A strong reference to the runner would keep the old weights of a model that has moved.
        self._backbone, self._runner = found.backbone, weakref.ref(found.runner)
        self._encoder = found.encoder
        guards = WeightGuard(found.backbone.module, self.device), ShellGuard(self._model)
        weights = _Weights(*guards, found.head, found.finish)
        self._weights = weakref.WeakKeyDictionary({found.runner: weights})
        self.cost = PassCost.of(found.runner, found.head)
        self.adapters.follow(found)


def _as_int8(runner: Runner) -> list[KvCacheSpec]:
    """Returns the specs of an int8 cache, once any GPU kernels that it needs have been probed."""
    specs = runner.stack.cache_specs
    head_dims = {spec.head_dim for spec in specs}
    if max(head_dims) > MAX_HEAD_DIM:
        raise Unsupported(
            f"an int8 KV cache takes heads of up to {MAX_HEAD_DIM} elements, "
            f"and this model has {max(head_dims)}"
        )
    if runner.device.type == "cuda":
        run_probes(int8_cache_probes(head_dims), runner.device, [runner.dtype])
    return [spec._replace(dtype=torch.int8) for spec in specs]


def _layout_of(found: LanguageModel) -> _Layout:
    runner, stack = found.runner, found.runner.stack
    assert stack.words is not None
    limits = [getattr(found.backbone.module.config, "max_position_embeddings", None)]
    limits.append(stack.max_positions)
    # Past its limit, dynamic or long RoPE would depend on the longest sequence of each pass.
    limits += [rope.limit for rope in stack.ropes if rope.stretch]
    return _Layout(
        runner.dtype,
        runner.device,
        stack.cache_specs,
        stack.state_specs,
        len(stack.words),
        len(found.head.weight),
        min(filter(None, limits), default=_UNLIMITED),
        found.encoder and (found.encoder.fused_forward().runner.stack.max_positions or _UNLIMITED),
    )
