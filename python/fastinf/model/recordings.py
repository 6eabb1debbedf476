"""Decides which passes are worth recording (as CUDA graphs, on a GPU), and keeps the recordings."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from fastinf.kernels.recording import Replay
from fastinf.kernels.workspace import Workspace
from fastinf.model.forward_pass import ForwardPass

MAX_IDLE_RECORDINGS = 64
# A recording saves the CPU a small part of a pass, and a GPU most of it. This bounds the workspace
# that a model's recordings share, and again what they hold beside it.
MAX_IDLE_BYTES = {"cpu": 32 << 20, "cuda": 256 << 20}

# Use counts are halved after this many passes, so that they follow the workload and stay few.
_HALF_LIFE = 1024
# A new shape evicts a recording only if it has had twice that one's uses, and this many more.
_EVICTION_MARGIN = 4


class Recording(NamedTuple):
    key: Hashable
    forward_pass: ForwardPass
    replay: Replay
    nbytes: int  # of the memory that it shares with no other
    pinned: bool = False  # never evicted


class RecordingCache:
    """An LRU cache of idle recordings that admits by frequency, as TinyLFU does. Thread-safe.

    A recording costs more to make than a plain pass costs to run. Under plain LRU, a workload with
    more shapes than fit would pay that on most calls.

    The recordings of one stream keep their activations in one workspace, which a pass must `claim`.
    An `exclusive` cache serves a single thread. Its workspace has no limit, and serves unrecorded
    passes too.
    """

    def __init__(self, device: torch.device, *, exclusive: bool = False) -> None:
        self.exclusive = exclusive
        self._max_bytes = MAX_IDLE_BYTES[device.type]
        self._pinned: dict[Hashable, Recording] = {}
        self._idle: list[Recording] = []  # the least recently used first
        self._uses: Counter[Hashable] = Counter()
        self._passes = 0
        limit = None if exclusive else self._max_bytes
        self._workspace = Workspace(device, zeroed=True, max_bytes=limit)
        self._stream: int | None = None  # which the workspace serves
        self._is_claimed = False
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._idle) + len(self._pinned)

    @property
    def nbytes(self) -> int:
        """The memory that the idle recordings and the workspace hold."""
        recordings = (*self._idle, *self._pinned.values())
        return self._workspace.nbytes + sum(recording.nbytes for recording in recordings)

    def claim(self, stream: int) -> Workspace | None:
        """Lends the shared workspace until `release`, unless it is in use or another stream's."""
        with self._lock:
            if self._is_claimed or self._stream not in (None, stream):
                return None
            self._is_claimed, self._stream = True, stream
            return self._workspace

    def release(self, workspace: Workspace | None) -> None:
        if workspace:
            self._is_claimed = False

    def take(self, key: Hashable) -> Recording | None:
        """Counts a use of `key`, and lends its recording until `put`, if one is idle."""
        with self._lock:
            if recording := self._pinned.get(key):  # the key has the workspace, so it is claimed
                return recording
            self._passes += 1
            if self._passes % _HALF_LIFE == 0:
                self._uses = Counter({k: uses // 2 for k, uses in self._uses.items() if uses > 1})
            self._uses[key] += 1
            for index in reversed(range(len(self._idle))):
                if self._idle[index].key == key:
                    return self._idle.pop(index)
        return None

    def admits(self, key: Hashable) -> bool:
        """Whether to record `key`: it has recurred and, in a full cache, is worth an eviction."""
        with self._lock:
            sizes = [idle.nbytes for idle in self._idle]
            has_room = sum(sizes) + max(sizes, default=0) <= self._max_bytes
            if has_room and len(sizes) < MAX_IDLE_RECORDINGS:
                return self._uses[key] > 1
            return self._uses[key] >= 2 * self._uses[self._idle[0].key] + _EVICTION_MARGIN

    def put(self, recording: Recording) -> None:
        """Keeps the recording, even if it alone is too large, and evicts others to make room."""
        with self._lock:
            if recording.pinned:
                self._pinned[recording.key] = recording
                return
            self._idle.append(recording)
            while len(self._idle) > 1 and (
                len(self._idle) > MAX_IDLE_RECORDINGS
                or sum([idle.nbytes for idle in self._idle]) > self._max_bytes
            ):
                del self._idle[0]

    def call_when_freed(self, function: Callable[[], object]) -> None:
        """Calls `function` after the pinned recordings have gone: with the cache, or at exit."""

        def free(pinned: dict[Hashable, Recording]) -> None:
            pinned.clear()
            function()

        weakref.finalize(self, free, self._pinned)
