"""The public functions on models."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastinf.checkpoints.configs import Config
from fastinf.checkpoints.dtypes import Dtype
from fastinf.checkpoints.sources import Source
from fastinf.hf.explanation import Explanation, explain_model
from fastinf.hf.loading import load_model
from fastinf.hf.saving import save_flat
from fastinf.hf.surgery import Model, activate, check_is_module, uninstall
from fastinf.hf.weight_plan import update_weights
from fastinf.kernels.weight import Quantization


def replace(
    model: Model,
    *,
    dtype: Dtype | None = None,
    quantize: Quantization | None = None,
    checkpoint: Source | None = None,
    tp_group: "torch.distributed.ProcessGroup | None" = None,
    strict: bool = False,
    skip_padding: bool = False,
) -> Model:
    """Makes every supported backbone in `model` run on the fused kernels, in place.

    `dtype` converts the weights first, and `quantize` then keeps them as "int8" or "int4" codes.
    `checkpoint` is anything that `load` takes, and gives every weight of a real or a meta-device
    model. With `tp_group`, every process of that group makes this call and keeps one shard.
    With `skip_padding`, outputs at padded positions are zeros, and padding costs nothing.

    A model or a call that the kernels cannot honour runs on the stock forward, with one warning for
    each reason; with `strict`, or with `tp_group`, it raises a RuntimeError.
    """
    check_is_module(model)
    update_weights(model, dtype, quantize, checkpoint, tp_group)
    return activate(model, strict=strict, skip_padding=skip_padding)


def load(
    source: Source,
    *,
    config: Config | None = None,
    device: torch.device | str | int | None = None,
    dtype: Dtype | None = None,
    quantize: Quantization | None = None,
    tp_group: "torch.distributed.ProcessGroup | None" = None,
    strict: bool = False,
    skip_padding: bool = False,
    revision: str | None = None,
    variant: str | None = None,
    gguf_file: str | None = None,
) -> Any:
    """Loads and replaces a model from a hub name, a path or a dict. See docs/checkpoints.md.

    For a Hugging Face folder or name this is `from_pretrained`, whose `dtype`, `revision`,
    `variant` and `gguf_file` it takes, and then `replace`, whose other options it takes. `config`
    is a transformers config, or its path or hub name, for a source that has none.

    Weights are sharded for `tp_group` and quantised as they are read. The model is on `device`: by
    default the CPU, or the current GPU with a group that works only on GPUs.
    """
    if gguf_file is not None:
        source = f"{source}/{gguf_file}"
    model = load_model(source, config, device, dtype, quantize, tp_group, revision, variant)
    return activate(model, strict=strict, skip_padding=skip_padding)


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the flat format, which `load` maps with no conversion.

    `model` is a transformers or a sentence-transformers model. An earlier save in `folder` stays
    whole until this one is, and no file that fastinf did not write is replaced. Every rank of a
    tensor-parallel model makes this call, with a folder that they share.
    """
    check_is_module(model)
    save_flat(model, Path(folder).expanduser())


def restore(model: Model) -> Model:
    """Undoes `replace`, except for its change of dtype."""
    check_is_module(model)
    uninstall(model)
    return model


def explain(model: nn.Module) -> Explanation:
    """Reports what is replaced, how many calls ran fused, and why anything was declined."""
    check_is_module(model)
    return explain_model(model)
