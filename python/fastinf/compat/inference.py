"""`init_inference`, and the engine that it returns."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fastinf import api
from fastinf.checkpoints.filling import prepare
from fastinf.checkpoints.sources import open_checkpoint
from fastinf.compat.config import parse
from fastinf.hf import surgery


class InferenceEngine(nn.Module):
    """Holds the model as `module`. Calls, `generate` and other attributes are the model's."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # copy and pickle look for special methods, which must not be the model's.
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """`engine.generation_config = ...` must reach the model that generates."""
        module = vars(self).get("_modules", {}).get("module")
        if module is not None and name not in vars(self) and name in vars(module):
            setattr(module, name, value)
        else:
            super().__setattr__(name, value)


def init_inference(
    model: nn.Module,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> InferenceEngine:
    """Takes the arguments of `deepspeed.init_inference`, and changes `model` in place.

    It loads `checkpoint`, converts to `dtype` (float16 unless given), moves the model to the GPU if
    there is one, and runs it on the fused kernels unless `replace_with_kernel_inject` is False.
    """
    api.check_is_module(model)
    settings = parse(config, kwargs)
    filling = None
    if settings.checkpoint is not None:
        filling = prepare(open_checkpoint(settings.checkpoint, settings.base_dir), model)
    elif weightless := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise ValueError(f"{weightless[0]} is on the meta device: pass checkpoint= for its values")

    device = None if settings.on_host else _accelerator(model)
    if settings.dtype is not None:
        surgery.convert(model, settings.dtype)
    if filling:
        filling.apply(device)
    if device:
        model.to(device)
    model.eval()
    if settings.fused:
        api.replace(model.requires_grad_(False))
    return InferenceEngine(model)


def _accelerator(model: nn.Module) -> torch.device | None:
    if not torch.cuda.is_available():
        return None
    local = int(os.environ.get("LOCAL_RANK", -1))
    default = torch.device("cuda", local if local >= 0 else torch.cuda.current_device())
    return next((weight.device for weight in model.parameters() if weight.is_cuda), default)
