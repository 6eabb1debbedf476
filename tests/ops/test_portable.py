"""The heart of the op suite on the CPU kernels at the width of AVX-512, which few machines have."""

import inspect
import re

import pytest

from ops import test_attention, test_experts, test_linear, test_norm, test_quantized, test_tokens

pytestmark = pytest.mark.parametrize("backend", ["cpu-portable16"], indirect=True)

# These vary what does not depend on the width, or are cut to fit the CUDA kernels.
REPETITIVE = re.compile("view|alone|emulator|blas|share_out|test_options|idle|fused")


def takes_any_backend(test):
    chooses = any(mark.args[:1] == ("backend",) for mark in getattr(test, "pytestmark", []))
    return "backend" in inspect.signature(test).parameters and not chooses


def suite_of(module):
    """A class of the module's tests that run on every back end."""
    tests = {
        name: staticmethod(test)
        for name, test in vars(module).items()
        if name.startswith("test_") and takes_any_backend(test) and not REPETITIVE.search(name)
    }
    return type("Suite", (), {**tests, "pytestmark": getattr(module, "pytestmark", [])})


TestAttention = suite_of(test_attention)
TestExperts = suite_of(test_experts)
TestLinear = suite_of(test_linear)
TestNorm = suite_of(test_norm)
TestQuantized = suite_of(test_quantized)
TestTokens = suite_of(test_tokens)
