"""The CUDA kernels on the host, as `emulator._emulator`."""

import ctypes
from contextlib import contextmanager
from pathlib import Path

SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")
if SANITIZED:
    __path__ = [str(Path(__file__).parent / "asan")]


@contextmanager
def trace(gpu, watch=()):
    """Gives a list that holds, once the block has ended, a record of each launch made in it.

    A record's `watched_bytes[i]` is what the launch read from the memory that `watch[i]` spans.
    """
    launches = []
    gpu.start_trace([_span(tensor) for tensor in watch])
    try:
        yield launches
    finally:
        launches += gpu.stop_trace()


def _span(tensor):
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
