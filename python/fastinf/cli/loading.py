"""Loads and describes a model, from the options that the commands share."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import torch
import torch.distributed as dist
import transformers
from transformers import PreTrainedModel

from fastinf.checkpoints.dtypes import read_dtype
from fastinf.cli.auto_dtype import Load, describe_dtype, load_for_tensor_cores
from fastinf.cli.options import Source
from fastinf.compat.launch import join_group, local_gpu
from fastinf.errors import printable
from fastinf.hf import loading, surgery
from fastinf.hf.weight_plan import encoding_of, tp_group_of
from fastinf.kernels.weight import Quantization
from fastinf.parallel.group import TPGroup

Group: TypeAlias = "dist.ProcessGroup | None"


def load_stock(source: Source, dtype: str | None, device: str) -> PreTrainedModel:
    place = _prepare(device)
    name, config, revision, variant = source

    def load(precision: torch.dtype | None) -> PreTrainedModel:
        return loading.load_stock(name, config, place, precision, revision, variant)

    return _load_in(dtype, load, source, place, None)


def load_fused(
    source: Source,
    dtype: str | None,
    device: str,
    quantize: Quantization | None,
    group: Group,
    *,
    generates: bool,
    skip_padding: bool = False,
) -> PreTrainedModel:
    """Loads a replaced model. With `generates` it has its head, and never runs stock code."""
    place = _prepare(device)
    if not leads(group):
        transformers.logging.disable_progress_bar()
    place = local_gpu() if group and place.type == "cuda" else place
    name, config, revision, variant = source

    def load(precision: torch.dtype | None) -> PreTrainedModel:
        return loading.load_model(
            name, config, place, precision, quantize, group, revision, variant, causal=generates
        )

    model = _load_in(dtype, load, source, place, group)
    return surgery.activate(model, strict=generates, skip_padding=skip_padding)


def _load_in(
    dtype: str | None, load: Load, source: Source, device: torch.device, group: Group
) -> PreTrainedModel:
    """Loads as `--dtype` says, or with None in the checkpoint's dtype on any device."""
    if dtype == "auto" and device.type == "cuda":
        model, notice = load_for_tensor_cores(load, source, device, TPGroup(group, device))
        if notice and leads(group):
            print(printable(notice), file=sys.stderr)
        return model
    return load(read_dtype(dtype))


@contextmanager
def tensor_parallel(size: int, device: str) -> Iterator[Group]:
    """Yields the group of the processes that torchrun has started, or None for a size of 1."""
    if size == 1:
        yield None
        return
    place = _choose_device(device)
    if place.index is not None:
        raise ValueError(f"--device is {device}, but each rank takes its own GPU: use cuda")
    joined = dist.is_available() and dist.is_initialized()
    yield join_group(size, gpu=place.type == "cuda")
    # Not after an error, when the other ranks may never get here.
    if not joined:
        dist.destroy_process_group()


def leads(group: Group) -> bool:
    """Tells whether this process is rank 0, the only one that prints."""
    return group is None or group.rank() == 0


def check_length(model: PreTrainedModel, tokens: int, remedy: str) -> None:
    limit = position_limit(model)
    if tokens > limit:
        raise ValueError(f"{tokens} tokens do not fit the model's {limit} positions: {remedy}")


def position_limit(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def describe_model(model: PreTrainedModel) -> str:
    tp_group = tp_group_of(model)
    ranks = f", on each of {tp_group.size} ranks" if tp_group else ""
    return f"{describe_weights(model)}, {describe_device(model.device)}{ranks}"


def describe_weights(model: PreTrainedModel) -> str:
    encoding = encoding_of(model)
    return describe_dtype(model.dtype) + (f" with {encoding} weights" if encoding else "")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU, {threads} thread{'s' if threads > 1 else ''}"


def _prepare(device: str) -> torch.device:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return _choose_device(device)


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(f"--device is {name!r}, expected auto, cpu, cuda or cuda:N")
    if name != "cpu" and int(name.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"--device is {name}, but torch sees {torch.cuda.device_count()} GPUs: "
            "fastinf-report shows what it finds"
        )
    return torch.device(name)
