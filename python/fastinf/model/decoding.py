"""Token-by-token decoding whose state stays on the device."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastinf.kernels.launch import Kernels
from fastinf.kernels.operands import sequence_table
from fastinf.kernels.transfer import upload
from fastinf.model.adapters import AdapterSet
from fastinf.model.batch import Batch, Integers
from fastinf.model.cross_kv import CrossKvCache
from fastinf.model.kv_cache import DenseKvCache
from fastinf.model.runner import Runner, Step
from fastinf.model.weights import Linear

# The cache grows by this many steps at a time, so that a generous length limit costs no memory.
STEPS_AHEAD = 256
# Beams' tables are a power of two wide, so that most calls share a recording.
_MIN_BEAM_TOKENS = 1024


class Prompt(NamedTuple):
    """Left-padded sequences that are already in the cache."""

    ids: Tensor  # [batch, any]: what the new tokens are appended to
    cache: DenseKvCache
    padding: Integers  # [batch]
    last_positions: Integers  # [batch]
    cross: CrossKvCache | None = None  # an encoder-decoder's sources
    adapters: AdapterSet | None = None  # of which the first applies


class Decoder:
    """The state of a generation. Callers alternate `advance`, which picks tokens, and `step`.

    Neither reads anything back from the device.
    """

    def __init__(
        self,
        step: Step,
        prompt: Prompt,
        max_steps: int,
        stop_ids: Sequence[int],
        pad_id: int,
    ) -> None:
        (batch, self._start), device = prompt.ids.shape, prompt.ids.device
        forward_pass = step.forward_pass
        self._pass, self._run, self._cache = forward_pass, step.launch, prompt.cache
        self._max_steps, self._pad_id = max_steps, pad_id
        self._max_position = int(prompt.last_positions.max())
        self._kernels = Kernels(device)
        self._ids = prompt.ids.long()
        self._history = self._ids[:, self._start :]
        self._stop_ids = upload(np.array(stop_ids, np.int64), device)
        self._positions = forward_pass.inputs.positions[:batch]
        self._sequences = forward_pass.inputs.sequences[:batch]
        self._logits = forward_pass.output[:batch]
        self.tokens = forward_pass.inputs.ids[:batch]
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)  # 0 until a row stops
        self.steps = 0

    def ids(self, steps: int) -> Tensor:
        """Returns the prompt and the first `steps` new tokens."""
        return self._ids[:, : self._start + steps].contiguous()

    def advance(self, scores: Tensor | None) -> None:
        """Appends the best-scoring tokens or, without scores, what the caller put in `tokens`."""
        if self.steps == self._history.shape[1]:
            room = min(max(self.steps, STEPS_AHEAD), self._max_steps - self.steps)
            self._ids = torch.nn.functional.pad(self._ids, (0, room))
            self._history = self._ids[:, self._start :]
        self._kernels.advance(
            scores,
            tokens=self.tokens,
            positions=self._positions,
            sequences=self._sequences,
            lengths=self.lengths,
            history=self._history,
            step=self.steps,
            stop_ids=self._stop_ids,
            pad_id=self._pad_id,
        )
        self.steps += 1

    def step(self) -> Tensor:
        """Runs the model, and returns the logits in a buffer that the next step overwrites."""
        cache = self._cache
        if cache.length == cache.capacity:
            cache.reserve(cache.length + min(STEPS_AHEAD, self._max_steps - self.steps))
            self._pass.inputs.follow(cache)
        self._pass.stretch(self._max_position + self.steps)
        self._run()
        cache.length += 1
        return self._logits


class BeamDecoder(Decoder):
    """A decoder whose rows may continue one another. A table follows that, and no key is copied."""

    def __init__(self, step: Step, prompt: Prompt, max_steps: int) -> None:
        super().__init__(step, prompt, max_steps, (), 0)
        batch, device = len(prompt.ids), prompt.ids.device
        self._origins = step.forward_pass.inputs.origins[:batch]
        self._rows = torch.arange(batch, dtype=torch.int32, device=device)[:, None]
        self._padding = upload(prompt.padding, device)[:, None]
        self._origins.copy_(self._rows)

    def reorder(self, sources: Tensor) -> None:
        """Makes row b continue row ``sources[b]``, which has the same padding."""
        length = self._cache.length
        self._origins[:, :length] = self._origins[sources, :length]
        self._origins.scatter_(1, length - self._padding, self._rows)  # where the next token goes
        for state in self._cache.states.tensors if self._cache.states else ():
            state.copy_(state[sources])

    def settle(self) -> None:
        """Moves each row's keys and values into that row, as any other reader expects them."""
        slots = torch.arange(self._cache.length, device=self._rows.device)
        self._cache.gather(self._origins.gather(1, (slots - self._padding).clamp_min(0)).long())


@contextmanager
def decoding(
    runner: Runner,
    head: Linear,
    prompt: Prompt,
    max_steps: int,
    stop_ids: Sequence[int],
    pad_id: int,
) -> Iterator[Decoder]:
    """Yields a `Decoder` on a recorded step, which it has to itself until the block ends."""
    with _decode_step(runner, head, prompt) as step:
        yield Decoder(step, prompt, max_steps, stop_ids, pad_id)


@contextmanager
def beam_decoding(
    runner: Runner, head: Linear, prompt: Prompt, max_steps: int
) -> Iterator[BeamDecoder]:
    """As `decoding`, for beams."""
    width = max(1 << (prompt.cache.length + max_steps).bit_length(), _MIN_BEAM_TOKENS)
    with _decode_step(runner, head, prompt, width) as step:
        yield BeamDecoder(step, prompt, max_steps)


def _decode_step(
    runner: Runner, head: Linear, prompt: Prompt, beam_tokens: int = 0
) -> AbstractContextManager[Step]:
    """Lends a step whose tables describe the prompt's last token. `advance` moves them on."""
    cache, positions = prompt.cache, prompt.last_positions
    # Steps overwrite a recurrent state, and the caller's must last if they end in an error.
    cache.states = cache.states and cache.states.clone()
    cached = cache.length - prompt.padding - 1
    sequences = sequence_table(np.ones(len(prompt.ids)), cached, prompt.padding)
    batch = Batch(sequences, 1, int(positions.max()), positions, beam_tokens=beam_tokens)
    batch.cross, batch.adapters = prompt.cross, prompt.adapters
    return runner.step(batch, cache, head, repeats=True)


class LateReader:
    """Reads device tensors `lag` steps late, so that the device has work while the host waits."""

    def __init__(self, device: torch.device, lag: int) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._lag = lag
        self._pending: deque[tuple[list[Tensor], torch.cuda.Event | None]] = deque()

    def request(self, *tensors: Tensor) -> None:
        # A non-blocking copy from CUDA lands in pinned memory, and is complete at the event.
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        event = None if self._stream is None else self._stream.record_event()
        self._pending.append((copies, event))

    def collect(self, *, drain: bool) -> Iterator[list[Tensor]]:
        """Yields the copies that are due, or with `drain` all of them, oldest first."""
        while len(self._pending) > (0 if drain else self._lag):
            copies, event = self._pending.popleft()
            if event is not None:
                event.synchronize()
            yield copies
