"""A model from the options that the commands share."""

import re
import sys

import torch
import transformers
from transformers import PreTrainedModel

import fastinf
from fastinf.checkpoints.building import build
from fastinf.checkpoints.sources import open_checkpoint


def load_stock(source: str, config: str | None, dtype: str, device: str) -> PreTrainedModel:
    place, precision = _prepare(source, dtype, device)
    return build(open_checkpoint(source), config, place, precision)


def load_fused(
    source: str, config: str | None, dtype: str, device: str, *, strict: bool
) -> PreTrainedModel:
    place, precision = _prepare(source, dtype, device)
    return fastinf.load(source, config=config, device=place, dtype=precision, strict=strict)


def check_length(model: PreTrainedModel, tokens: int, remedy: str) -> None:
    limit = position_limit(model)
    if tokens > limit:
        raise ValueError(f"{tokens} tokens do not fit the model's {limit} positions: {remedy}")


def position_limit(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU, {threads} thread{'s' if threads > 1 else ''}"


def describe_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _prepare(source: str, dtype: str, device: str) -> tuple[torch.device, torch.dtype | None]:
    if not source:
        raise ValueError("the model's name is empty")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return _choose_device(device), None if dtype == "auto" else getattr(torch, dtype)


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
