"""The back ends and devices that tests run on."""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import NamedTuple

import pytest
import simulated
import torch

from fastinf import _C
from fastinf.kernels.backends import BACKENDS, backend_for

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
GPUS = ["cuda"] if torch.cuda.is_available() else []
CPUS = [f"cpu-{isa}" for isa in _C.cpu_instruction_sets()]
# The simulated GPU is an sm_90, and becomes each of these too.
OLDER_GPUS = {"cuda-sm75": 75, "cuda-sm80": 80} if simulated.ACTIVE else {}


class Backend(NamedTuple):
    name: str
    device: torch.device
    native: _C.Backend


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-cases",
        action="store_true",
        help="run only the `cuda` cases, and the tests of the simulated GPU",
    )
    parser.addoption("--heavy", action="store_true", help="also run the tests with big downloads")


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated: needs the simulated GPU's controls")
    # Workers that each took every core would spend their time spinning at OpenMP barriers.
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_collection_modifyitems(config, items):
    if config.option.gpu_cases:
        config.hook.pytest_deselected(items=[item for item in items if not _is_gpu_case(item)])
        items[:] = filter(_is_gpu_case, items)
    for item in items:
        if item.get_closest_marker("heavy") and not config.option.heavy:
            item.add_marker(pytest.mark.skip(reason="needs --heavy"))
        if simulated.ACTIVE and any(map(item.get_closest_marker, ("large", "hub"))):
            item.add_marker(pytest.mark.skip(reason="too slow on the simulated GPU"))
        if not simulated.ACTIVE and item.get_closest_marker("simulated"):
            item.add_marker(pytest.mark.skip(reason="needs tests/simulated/run"))


def _is_gpu_case(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    on_cuda = any(isinstance(value, str) and value in ("cuda", *OLDER_GPUS) for value in values)
    return on_cuda or item.get_closest_marker("simulated") is not None


@pytest.fixture(autouse=simulated.ACTIVE)
def _no_rule_of_cuda_is_broken():
    yield
    if violations := simulated.take_violations():
        simulated.reset()  # or a kernel's fault would fail every later test
        pytest.fail("\n".join(dict.fromkeys(violations)), pytrace=False)


@cache
def _native(name):
    return _C.cuda_backend(0) if name in OLDER_GPUS else _C.cpu_backend(name.removeprefix("cpu-"))


@contextmanager
def _serving(name):
    if name == "cuda":
        yield Backend(name, GPU, backend_for(GPU))
        return
    is_gpu = name in OLDER_GPUS
    with simulated.configured(arch=OLDER_GPUS[name], sm_count=4) if is_gpu else nullcontext():
        chosen = Backend(name, GPU if is_gpu else CPU, _native(name))
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(BACKENDS, chosen.device, chosen.native)
            yield chosen


@pytest.fixture(params=[*CPUS, *OLDER_GPUS, *GPUS])
def backend(request):
    """Makes each back end in turn the one that serves its device."""
    with _serving(request.param) as chosen:
        yield chosen


@pytest.fixture(params=[*CPUS, *GPUS])
def model_backend(request):
    """As `backend`, for tests of whole models, which leave out the older simulated GPUs."""
    with _serving(request.param) as chosen:
        yield chosen


@pytest.fixture
def simulate():
    """Changes the simulated GPU's settings for the rest of the test, and returns its back end."""
    with ExitStack() as stack:

        def configure(**settings):
            stack.close()
            stack.enter_context(simulated.configured(**settings))
            return backend_for(GPU)

        yield configure


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return GPU if request.param == "cuda" else CPU
