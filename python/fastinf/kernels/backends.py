"""Finds the native back end for a device."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from fastinf import _C

if torch.__version__ < "2.11.0.dev0":  # torch's string compares as a version
    raise ImportError(f"fastinf needs torch 2.11 or later, found {torch.__version__}: upgrade it")

BACKENDS: dict[torch.device, _C.Backend] = {}


def backend_for(device: torch.device) -> _C.Backend:
    """Returns the device's back end, or raises an error that says why it has none."""
    if device in BACKENDS:
        return BACKENDS[device]
    from fastinf import _C  # only now, so that policies can be listed where it does not load

    if device.type == "cuda":
        BACKENDS[device] = _C.cuda_backend(device.index)
    elif device.type == "cpu":
        BACKENDS[device] = cpu_backend()
    else:
        raise ValueError(f"fastinf has no kernels for device {device}: use cpu or cuda")
    return BACKENDS[device]


def cpu_backend() -> _C.Backend:
    """Returns the kernels of the best instruction set here, or of the one that the user chose."""
    from fastinf import _C

    chosen = os.environ.get("FASTINF_CPU_ISA", "").lower()
    return _C.cpu_backend(chosen or _C.cpu_instruction_sets()[0])


def is_gpu(backend: _C.Backend) -> bool:
    """Returns whether the back end runs the CUDA kernels."""
    return "sm_count" in backend.tuning
