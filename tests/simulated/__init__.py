"""Two simulated GPUs for CPU-only torch, and the controls that tests have over them.

`tests/simulated/run COMMAND...` runs a command with them on, and `ACTIVE` says whether they are. A
test that uses the controls takes `@pytest.mark.simulated`, which skips it elsewhere. Each control
is a context manager, for all threads of this process. See docs/internals/simulated-gpu.md.
"""

import importlib.util
from collections import Counter
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from types import SimpleNamespace

ACTIVE = False
# Where the build leaves the kernels' PTX, as NAME.sm_GENERATION.ptx.
PTX_FOLDER = Path(__file__).resolve().parents[2] / "build" / "ptx"


class Error(IntEnum):
    """Values of cudaError_t."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INVALID_CONFIGURATION = 9
    NEEDS_NEWER_DRIVER = 36
    INVALID_DEVICE = 101
    INVALID_HANDLE = 400
    ILLEGAL_ADDRESS = 700
    OUT_OF_RESOURCES = 701
    LAUNCH_FAILURE = 719
    NOT_SUPPORTED = 801
    UNKNOWN = 999


_interceptors = []
_plants = []


def native():
    """The C++ module, which needs torch's libraries to be loaded."""
    if not ACTIVE:
        raise RuntimeError("the simulated GPU is off: start the command with tests/simulated/run")
    return importlib.import_module("simulated._simulated")


def _controls():
    importlib.import_module("torch")
    return native()


@contextmanager
def configured(**values):
    """Changes both GPUs, and has fastinf make its back ends anew.

    docs/internals/simulated-gpu.md lists the settings. The test is skipped if the build has no PTX
    for that `arch`.
    """
    from unittest import SkipTest, mock

    from fastinf.kernels.backends import BACKENDS

    settings = _controls().settings
    arch = values.get("arch", settings.arch)
    if arch >= 75 and not native().generation_for(arch):
        raise SkipTest(f"the build has no PTX for sm_{arch}: add it to CUDAARCHS")
    before = {name: getattr(settings, name) for name in values}
    others = {device: backend for device, backend in BACKENDS.items() if device.type != "cuda"}
    try:
        for name, value in values.items():
            setattr(settings, name, value)
        native().forget_shared_memory_allowances()
        with mock.patch.dict(BACKENDS, others, clear=True):
            yield
    finally:
        for name, value in before.items():
            setattr(settings, name, value)


@contextmanager
def intercepting(function, action):
    """Calls `action()` as each call of a runtime function starts. It may return an `Error`."""
    if not hasattr(runtime_library(), function):
        raise ValueError(f"the simulated runtime has no {function}")
    entry = (function, action)
    _interceptors.append(entry)
    native().set_interceptor(_intercept)
    try:
        yield
    finally:
        _interceptors.remove(entry)
        native().set_interceptor(_intercept if _interceptors else None)


def _intercept(called):
    errors = [action() for function, action in _interceptors if function == called]
    return next(filter(None, errors), 0)


@contextmanager
def failing(function, error=Error.UNKNOWN, *, nth=1):
    """Makes the nth call of a runtime function return `error`, or every call if `nth` is None."""
    calls = 0

    def fail():
        nonlocal calls
        calls += 1
        return error if nth in (None, calls) else None

    with intercepting(function, fail):
        yield


def plant_for_good(kernel, fault="spoil", where="anywhere"):
    """As `planted`, for the rest of the process."""
    faults, places = native().Fault.__members__, ("anywhere", "graph", "dependent")
    if fault not in faults or where not in places:
        raise ValueError(f"expected a fault of {list(faults)} and a place of {list(places)}")
    plant = (kernel, faults[fault], where)
    _plants.append(plant)
    native().set_fault_chooser(_choose_fault)
    return plant


@contextmanager
def planted(kernel, fault="spoil", where="anywhere"):
    """Makes the kernel of that name go wrong: anywhere, in a "graph", or as a "dependent" launch.

    "spoil" changes the values that it writes, "skip_block" leaves out its first block, and "trap"
    is an illegal address, after which every use of that GPU fails until the `with` block ends.
    """
    controls = _controls()
    plant = plant_for_good(kernel, fault, where)
    try:
        yield
    finally:
        _plants.remove(plant)
        controls.set_fault_chooser(_choose_fault if _plants else None)
        controls.clear_sticky_errors()


def _choose_fault(launched, in_graph, dependent):
    applies = {"anywhere": True, "graph": in_graph, "dependent": dependent}
    faults = (fault for kernel, fault, where in _plants if kernel == launched and applies[where])
    return next(faults, native().Fault.none)


@contextmanager
def counting():
    """Gives a Counter that holds, once the block has ended, what happened in it.

    Its keys are "kernels", "kernel NAME", "dependent kernels", "graphs" (made), "graph launches",
    "programmatic edges", "syncs", "stream waits", "record_stream" and the runtime's functions.
    """
    counts, before = Counter(), Counter(_controls().counts())
    try:
        yield counts
    finally:
        counts.update(Counter(native().counts()) - before)


@contextmanager
def tracing(watch=()):
    """Gives a list that holds, once the block has ended, a record of each launch made in it.

    A record's `watched_bytes[i]` is what the launch read from the memory that `watch[i]` spans.
    """
    launches = []
    _controls().start_trace([address_range(tensor) for tensor in watch])
    try:
        yield launches
    finally:
        launches += [SimpleNamespace(**launch) for launch in native().stop_trace()]


def address_range(tensor):
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def live_handles():
    """How many graphs and executable graphs exist."""
    return _controls().live_handles()


def contexts():
    """The indices of the GPUs that have a context."""
    return {index for index in range(_controls().settings.devices) if native().has_context(index)}


def reset():
    """Forgets contexts and sticky errors, as a new process would. Tensors and graphs stay valid."""
    _controls().reset_contexts()


def take_violations():
    """The rules broken since the last call, whether or not the caller heeded the error."""
    return _controls().take_violations()


def runtime_library():
    """The simulated runtime's C functions."""
    import ctypes

    return ctypes.CDLL(_controls().__file__)
