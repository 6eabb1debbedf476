"""Copies from the host to a GPU that never wait for it.

A copy from pageable memory may wait for the stream. Torch keeps a cache of pinned memory, and
reuses a block only once the copies that read it have ended.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Returns the host's values on `device`.

    A tensor that is pinned already goes as it is, and must not be written afterwards.
    """
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def staging_for(target: Tensor) -> Tensor:
    """Returns an unfilled CPU tensor like `target`, from which a non-blocking copy can fill it."""
    return torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=target.is_cuda)
