"""Runs passes of a replaced language model over a paged KV cache."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fastinf.engine import encoder
from fastinf.engine.adapters import Adapters, Sources
from fastinf.engine.pages import Chunk, PagePool
from fastinf.errors import Unsupported
from fastinf.hf.language import LanguageModel, language_model
from fastinf.hf.selfcheck import run_probes
from fastinf.kernels.int8_cache import MAX_HEAD_DIM
from fastinf.kernels.operands import sequence_table
from fastinf.model.batch import Batch, Integers
from fastinf.model.kv_cache import KvCacheSpec, PagedKvCache
from fastinf.model.recurrent_state import RecurrentStates, StateSpec
from fastinf.model.runner import Runner
from fastinf.model.speculation import PassCost
from fastinf.parallel.group import TPGroup
from fastinf.probes.tables import int8_cache_probes

DEFAULT_CACHE_BYTES = 2 << 30

_UNLIMITED = 1 << 60  # positions
_SAMPLES = 64  # values read from each parameter to notice that it has been written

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


class _PassInput(NamedTuple):
    """A pass in plain lists, which the first rank can send to the others."""

    ids: list[int]
    cached: list[int]  # this and the next two have an item for each sequence
    sizes: list[int]
    pages: list[list[int]]
    slots: list[int]  # empty without recurrent states
    sources: list[list[int]]  # these two are empty without an encoder
    source_pages: list[list[int]]
    adapters: list[str | None]
    logits_indices: list[int] | None
    repeats: bool  # passes of this shape will recur, although some sequence has several tokens


class PagedModel:
    """A model, its KV cache and the cache's page pool. Call `changed` before each pass.

    Under tensor parallelism the ranks run in lockstep, each with the same calls, unless the first
    `leads`. It then sends the others each pass to run, and they `follow`.
    """

    def __init__(
        self,
        model: Any,
        cache_bytes: int | None,
        cache_fraction: float | None,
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
        specs = _as_int8(runner) if int8_cache else layout.cache_specs
        groups = len(runner.stack.page_groups)
        block_bytes = groups * PagedKvCache.page_bytes(specs, page_size)
        state_bytes = sum(spec.nbytes for spec in layout.state_specs)
        if cache_bytes is None:
            usable = max_sequences * (
                -(-layout.positions // page_size) * block_bytes + 2 * state_bytes
            )
            cache_bytes = min(default_budget(self.device, cache_fraction), usable)
        # Recurrent states take up to half of the budget.
        slots = state_bytes and min(max(cache_bytes // 2 // state_bytes, 1), max_sequences)
        blocks = max(cache_bytes - slots * state_bytes, 0) // block_bytes
        if self.tp_group:  # ranks may differ in heads and in memory, so take the smallest counts
            blocks, slots = (-n for n in self.tp_group.maximum([-blocks, -slots], self.device))
        if not blocks:
            raise ValueError(
                f"a cache of {cache_bytes:,} bytes holds no page: one takes "
                f"{block_bytes + state_bytes:,} here, so raise cache_bytes"
            )
        self._cache = PagedKvCache(specs, blocks * groups, page_size.bit_length() - 1, self.device)
        if slots:
            self._cache.states = RecurrentStates.allocate(layout.state_specs, slots, self.device)
        self.pool = PagePool(blocks, page_size, self._cache.groups, slots)
        self.has_encoder = layout.encoder_positions is not None
        self._positions = layout.positions + (layout.encoder_positions or 0)
        # A prompt of an encoder's has pages of its own, of which the last may be nearly empty.
        self.max_context = min(self._positions, (blocks - self.has_encoder) * page_size)
        # The stream that allocated the cache, on which the loop runs, and the last to have used it.
        self._own_stream = self._stream = self.current_stream()
        # Whether a pass is launched before the last one's tokens are read. Ranks wait for each
        # other's inputs at each pass, so they would gain nothing.
        self.overlaps = runner.asynchronous and not self.tp_group
        self.leads = False
        self._rank_failure: BaseException | None = None
        self._remember(found)

    @property
    def lockstep_group(self) -> TPGroup | None:
        """The tensor-parallel group, if every rank runs its own scheduler."""
        return None if self.leads else self.tp_group

    def together(self) -> AbstractContextManager[None]:
        """Returns a context in which input that one rank refuses is an error on all."""
        group = self.lockstep_group
        return group.together(self.device) if group else nullcontext()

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

        A write through `.data` does not bump a parameter's version. `thorough` catches those too,
        by comparing a sample of the values, which waits for the device.
        """
        found = self._find()
        same = found.runner is self._runner() and len(found.head.weight) == self.outputs
        if not same and _layout_of(found) != self._layout:
            raise Unsupported(
                "the model has another dtype, device or size than when this Engine was made: "
                "make a new Engine"
            )
        same = same and self._read_versions() == self._versions and self.adapters.are_current(found)
        if same and (not thorough or self._read_sample() == self._sample):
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
        `device_ids` replace the first ids. A pass that `repeats` is recorded, if it is short.
        """
        inputs = _PassInput([], [], [], [], [], [], [], [], logits_indices, repeats)
        for sequence, size in chunks:
            inputs.ids.extend(sequence.tokens[sequence.cached : sequence.cached + size])
            inputs.cached.append(sequence.cached)
            inputs.sizes.append(size)
            inputs.adapters.append(sequence.adapter)
            inputs.pages.append(sequence.pages)
            if sequence.slot is not None:
                inputs.slots.append(sequence.slot)
            if sequence.source:
                inputs.sources.append(sequence.source)
                inputs.source_pages.append(sequence.source_pages)
        self._send("run", inputs)
        try:
            return self._run(inputs, read, device_ids)
        except BaseException as error:
            if self.leads:  # the others may be waiting anywhere in the pass
                self._rank_failure = error
            raise

    def copy_pages(self, pairs: list[tuple[int, int]]) -> None:
        """Copies each (source, target) page."""
        if pairs:
            self._send("copy", pairs)
            self._take_cache()
            for source, target in pairs:
                self._cache.buffer[:, target] = self._cache.buffer[:, source]

    def check_alive(self) -> None:
        """Raises if the GPU has faulted, or a rank that follows has died."""
        self._send("ping")
        if self._stream is not None:
            self._stream.synchronize()

    def follow(self) -> None:
        """Does what the first rank sends, until it calls `dismiss_followers`."""
        assert self.tp_group
        while (message := self.tp_group.all_gather(None)[0])[0] != "stop":
            if message[0] == "run":
                self._run(_PassInput(*message[1]), lambda _: None, None)
            elif message[0] == "copy":
                self.copy_pages(message[1])

    def dismiss_followers(self) -> None:
        self._send("stop")

    def _send(self, *message: Any) -> None:
        if self._rank_failure:
            raise self._rank_failure
        if self.leads and self.tp_group:
            try:
                self.tp_group.all_gather(message)
            except RuntimeError as error:
                self._rank_failure = error
                raise

    def _run(
        self, inputs: _PassInput, read: Callable[[Tensor], Result], device_ids: Tensor | None
    ) -> Result:
        runner = self._runner()
        assert runner is not None
        head, finish = self._head_of(runner)
        self._take_cache()
        batch = _pack(inputs, self.pool.groups, device_ids)
        self.adapters.apply(batch, inputs.adapters)
        if inputs.sources:
            pages = _table(inputs.source_pages)
            if new := [row for row, cached in enumerate(inputs.cached) if not cached]:
                module, prompts = self._model.get_encoder(), [inputs.sources[row] for row in new]
                encoder.encode(
                    module, runner.stack, self._cache, prompts, pages[new], batch.adapters
                )
            batch.cross = encoder.paged_cross(self._cache, inputs.sources, pages)
        with runner.logits(batch, self._cache, head, repeats=inputs.repeats) as logits:
            result = read(finish(logits))
        self._backbone.count_fused(1)
        return result

    def _take_cache(self) -> None:
        """Makes the current stream wait for the last one that used the cache."""
        if self._stream is not None and (stream := self.current_stream()) != self._stream:
            assert stream is not None
            stream.wait_stream(self._stream)
            self._cache.buffer.record_stream(stream)
            self._stream = stream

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
        self._head_of, self.cost = found.head_of, PassCost.of(found.runner, found.head)
        self.adapters.follow(found)
        # Parameters of other types are quantised, and cannot be written.
        self._plain = [p for p in found.backbone.module.parameters() if type(p) is nn.Parameter]
        self._counted = [p for p in self._plain if not p.is_inference()]
        self._versions, self._sample = self._read_versions(), self._read_sample()

    def _read_versions(self) -> list[int]:
        return list(map(attrgetter("_version"), self._counted))

    @torch.no_grad()
    def _read_sample(self) -> bytes:
        parts = [torch.empty(0, device=self.device)]
        for parameter in self._plain:
            # An odd step, so as not to stay in one column.
            step = parameter.numel() // _SAMPLES | 1
            parts.append(parameter.as_strided((parameter.numel() // step,), (step,)))
        return torch.cat(parts).cpu().numpy().tobytes()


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


def default_budget(device: torch.device, fraction: float | None) -> int:
    if device.type != "cuda":
        return DEFAULT_CACHE_BYTES
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + spare
    return int(fraction * free) if fraction else min(DEFAULT_CACHE_BYTES, free // 2)


def _table(rows: list[list[int]]) -> Integers:
    table = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for row, pages in enumerate(rows):
        table[row, : len(pages)] = pages
    return table


def _pack(inputs: _PassInput, groups: int, device_ids: Tensor | None) -> Batch:
    table = _table(inputs.pages)
    cached, rows = np.array(inputs.cached), np.array(inputs.sizes)
    sequences = sequence_table(rows, cached)
    return Batch(
        sequences,
        max_rows=int(rows.max()),
        max_position=int((cached + rows).max()) - 1,
        positions=np.arange(len(inputs.ids)) + np.repeat(cached - sequences[:, 0], rows),
        ids=np.array(inputs.ids),
        page_tables=table.clip(0).reshape(len(table), -1, groups).transpose(2, 0, 1),
        state_slots=np.array(inputs.slots),
        logits_indices=np.array(inputs.logits_indices) if inputs.logits_indices else None,
        device_ids=device_ids,
    )
