"""Recordings: a pass's launches, kept so that they can be replayed with little or no Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from fastinf.kernels.launch import Kernels, stream_handle
from fastinf.kernels.workspace import Workspace

if TYPE_CHECKING:
    from fastinf import _C


class Replay:
    """A recording. Calling it runs its kernels on the current stream; it keeps their tensors.

    It is a list of parts: runs of our kernels, each a CUDA graph or a native loop, and between them
    calls of libraries such as cuBLAS and NCCL.
    """

    def __init__(
        self,
        device: torch.device,
        parts: Sequence[_C.Recording | Callable[[], object]],
        kept: Sequence[object],
    ) -> None:
        self._device, self._parts, self._kept = device, parts, kept
        self._graph: torch.cuda.CUDAGraph | None = None
        self._launches = [(p, False) if callable(p) else (p.replay, True) for p in parts]

    def __call__(self) -> None:
        if self._graph:
            self._graph.replay()
            return
        stream = stream_handle(self._device)
        for launch, takes_stream in self._launches:
            launch(stream) if takes_stream else launch()  # type: ignore[call-arg]

    @property
    def calls_libraries(self) -> bool:
        return any(map(callable, self._parts))

    @property
    def kernels(self) -> list[tuple[str, int]]:
        """The name of each recorded GPU kernel, and a number that identifies its instantiation."""
        return [kernel for part in self._parts if not callable(part) for kernel in part.kernels]

    def capture(self) -> None:
        """Makes one CUDA graph of all the parts, which must have been recorded `for_capture`.

        The current stream must not be the default one, and the libraries must have run on it. Until
        this returns, another thread's `torch.cuda.synchronize()` is an error that fails both.
        """
        try:
            self._graph = _captured(self)
        except RuntimeError:
            # A failed capture can leave torch's generator in capture mode, which a good one ends.
            with suppress(RuntimeError):
                _captured(torch.empty(1, device=self._device).zero_)
            raise


def record(
    device: torch.device,
    launch: Callable[[Kernels], object],
    backend: _C.Backend | None = None,
    *,
    workspace: Workspace | None = None,
    libraries: bool = False,
    for_capture: bool = False,
) -> Replay:
    """Records the kernels that `launch` asks for, without running them.

    Torch ops run at once and are not recorded, so `launch` may only allocate, take views, fill in
    constants and use `Kernels.call`. With `libraries`, ops go to BLAS and SDPA wherever they would
    outside a recording, and without it all run on our own kernels.
    """
    kernels = Kernels(
        device, recording=True, backend=backend, workspace=workspace, libraries=libraries
    )
    kernels.makes_partial_graphs = not for_capture  # a capture cannot hold a graph's launch
    launch(kernels)
    return Replay(device, *kernels.finish())


def _captured(launch: Callable[[], object]) -> torch.cuda.CUDAGraph:
    # Not `torch.cuda.graph`, which synchronises and empties torch's cache for each graph.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        launch()
    finally:
        graph.capture_end()
    return graph
