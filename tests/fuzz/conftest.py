"""Seeded cases. FASTINF_FUZZ_SEEDS=500 runs more of them, and =137:138 the one of that number."""

import ctypes
import os

import pytest
import torch
from ops import conftest as ops_fixtures

from fuzz.draw import Draw

SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")  # by ci/fuzz
SEEDS = range(*map(int, os.environ.get("FASTINF_FUZZ_SEEDS", "6").split(":")))

if not SANITIZED:  # its guard band would hide a read past the end from the sanitizer
    hostile_scratch = ops_fixtures.hostile_scratch


@pytest.fixture(params=SEEDS, ids="seed{}".format)
def draw(request, backend, simulate):
    """Choices that depend on the test's id alone. A simulated GPU is drawn too."""
    draw = Draw(request.node.name)
    torch.manual_seed(draw.getrandbits(32))
    if backend.name.startswith("cuda-"):
        arch = 75 if backend.name.endswith("75") else draw.choice([80, 86, 89, 90, 100, 120])
        simulate(arch=arch, sm_count=draw.choice([1, 4, 13, 132]), seed=draw.getrandbits(16))
    return draw
