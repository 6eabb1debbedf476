"""The back ends and devices that tests run on."""

import importlib
import os
from functools import cache
from typing import NamedTuple

import pytest
import torch

from fastinf import _C
from fastinf.ops._backends import BACKENDS, backend_for

CPU = torch.device("cpu")
GPUS = ["cuda"] if torch.cuda.is_available() else []
EMULATED_ARCHS = {"emulator-sm75": 75, "emulator-sm80": 80}
BACKEND_NAMES = [*(f"cpu-{isa}" for isa in _C.cpu_instruction_sets()), *EMULATED_ARCHS, *GPUS]


class Backend(NamedTuple):
    name: str
    device: torch.device
    native: _C.Backend
    emulated: bool


def pytest_configure():
    # Workers that each took every core would spend their time spinning at OpenMP barriers.
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


@cache
def _backend(name):
    if name == "cuda":
        device = torch.device("cuda", 0)
        return Backend(name, device, backend_for(device), emulated=False)
    if name in EMULATED_ARCHS:
        try:
            emulator = importlib.import_module("emulator._emulator")
        except ImportError as error:
            pytest.fail(
                f"the emulator does not load ({error}): `make test` builds it, "
                "and -k 'not emulator' leaves it out",
                pytrace=False,
            )
        native = emulator.backend(arch=EMULATED_ARCHS[name], sm_count=4, seed=0)
        return Backend(name, CPU, native, emulated=True)
    return Backend(name, CPU, _C.cpu_backend(name.removeprefix("cpu-")), emulated=False)


@pytest.fixture(params=BACKEND_NAMES)
def backend(request, monkeypatch):
    """Makes each back end in turn the one that serves its device."""
    chosen = _backend(request.param)
    monkeypatch.setitem(BACKENDS, chosen.device, chosen.native)
    return chosen


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else CPU
