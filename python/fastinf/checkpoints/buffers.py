"""Recomputes the buffers that no checkpoint holds, such as RoPE's, for a meta-device model."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


def compute_buffers(model: nn.Module, loaded: Collection[str]) -> dict[str, Tensor]:
    """Values for the meta buffers that are not `loaded`. The model is not changed."""
    wanted: dict[str, list[str]] = {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if buffer.is_meta and name not in loaded:
            path, _, leaf = name.rpartition(".")
            wanted.setdefault(path, []).append(leaf)
    values = {}
    for path, leaves in wanted.items():
        # A buffer that the initialiser leaves alone shows by keeping what it started as.
        zeros, ones = (_initialised(model, path, leaves, start) for start in (0, 1))
        for leaf in leaves:
            name = f"{path}.{leaf}".lstrip(".")
            if not torch.equal(zeros[leaf], ones[leaf]):
                raise ValueError(
                    f"the buffer {name} is on the meta device, and neither the checkpoint nor the "
                    "model's _init_weights gives its value: build the model with real buffers, as "
                    "under accelerate.init_empty_weights(include_buffers=False)"
                )
            values[name] = zeros[leaf]
    return values


@contextmanager
def lent_buffers(model: nn.Module) -> Iterator[None]:
    """Gives a meta-device model its computed buffers for a while, as a policy may read them."""
    values = compute_buffers(model, model.state_dict().keys())
    before = {name: model.get_buffer(name) for name in values}
    try:
        set_buffers(model, values)
        yield
    finally:
        set_buffers(model, before)


def set_buffers(model: nn.Module, values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, value)


@torch.no_grad()
def _initialised(model: nn.Module, path: str, leaves: list[str], start: int) -> dict[str, Any]:
    module, parts = model.get_submodule(path), path.split(".")
    memo: dict[int, Any] = {id(own): own.detach().to("meta") for own in module.parameters()}
    twin = copy.deepcopy(module, memo)
    for leaf in leaves:
        like = module.get_buffer(leaf)
        dtype = torch.float32 if leaf.endswith("inv_freq") else like.dtype
        setattr(twin, leaf, torch.full(like.shape, start, dtype=dtype, device="cpu"))
    around = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
    if owner := next((found for found in around if isinstance(found, PreTrainedModel)), None):
        with torch.device("cpu"):
            owner._init_weights(twin)
    return twin._buffers
