"""A stock model from the options that the commands share."""

import re
import sys

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedModel


def load_model(source: str, dtype: str, device: str) -> PreTrainedModel:
    """A decoder with its language-model head, or a bare encoder."""
    target = _choose_device(device)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = AutoConfig.from_pretrained(source)
    # Encoders such as BERT have a causal head too, which their checkpoints were not trained for.
    decoder = (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    loader = AutoModelForCausalLM if decoder else AutoModel
    return loader.from_pretrained(source, dtype=dtype).to(target)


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
