"""For the tests that take each instantiation of a CUDA kernel in turn."""

import pytest
import torch

from fastinf.kernels.backends import BACKENDS


def on_a_gpu():
    """Returns a mark that leaves only the `cuda` back end. With no GPU, skips the module."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU", allow_module_level=True)
    return pytest.mark.parametrize("backend", ["cuda"], indirect=True)


def tune(backend, monkeypatch, thresholds):
    """Changes dispatch for the rest of the test, so that a small case takes a large one's path."""
    monkeypatch.setitem(BACKENDS, backend.device, backend.native.tuned(thresholds))
