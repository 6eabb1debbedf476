"""The PTX interpreter, on CPU tensors. See docs/internals/ptx.md."""

import ctypes
import importlib.util
from types import SimpleNamespace

from simulated import address_range


def is_built():
    return importlib.util.find_spec("ptx._interpreter") is not None


def native():
    """The C++ module, with `Module` and `Fault`."""
    return importlib.import_module("ptx._interpreter")


def launch(
    module,
    name,
    arguments,
    *,
    grid=(1, 1, 1),
    threads=32,
    shared=0,
    tensors=(),
    watch=(),
    dependent=False,
    seed=0,
    rough=False,
):
    """Runs a kernel of a `Module`, and returns its counters.

    An argument is a tensor, an int32 or a ctypes value. The kernel may touch the tensors among its
    arguments, and `tensors`. The counters' `watched_bytes[i]` is what it read from `watch[i]`.
    """
    allocations = [*tensors, *(value for value in arguments if hasattr(value, "data_ptr"))]
    values = [_as_ctypes(value) for value in arguments]
    addresses = [ctypes.addressof(value) for value in values]
    ranges = ([address_range(tensor) for tensor in group] for group in (allocations, watch))
    shape = grid, threads, shared
    counters = module.launch(name, *shape, addresses, *ranges, dependent, seed, rough)
    return SimpleNamespace(**counters)


def _as_ctypes(value):
    if hasattr(value, "data_ptr"):
        return ctypes.c_uint64(value.data_ptr())
    return ctypes.c_int32(value) if isinstance(value, int) else value
