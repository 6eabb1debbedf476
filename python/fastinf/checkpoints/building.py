"""A stock transformers model from a checkpoint alone."""

import copy
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from fastinf.checkpoints import limits
from fastinf.checkpoints.coded import Coded
from fastinf.checkpoints.files import read_json
from fastinf.checkpoints.filling import prepare
from fastinf.checkpoints.stored import Checkpoint
from fastinf.ops._kernels import DTYPES

Config = PreTrainedConfig | str | os.PathLike[str]


def build(
    checkpoint: Checkpoint, config: Config | None, device: torch.device, dtype: torch.dtype | None
) -> PreTrainedModel:
    """Whole, and in floats."""
    if checkpoint.encoding:
        raise ValueError(
            f"{checkpoint.name} holds {checkpoint.encoding} weights, which have no Hugging Face "
            "form: use the float checkpoint that it was made from"
        )
    model = build_weightless(checkpoint, config, dtype)
    prepare(checkpoint, model).apply(device)
    return model


def build_weightless(
    checkpoint: Checkpoint, config: Config | None, dtype: torch.dtype | None
) -> PreTrainedModel:
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype is {dtype!r}, expected torch.float32, float16 or bfloat16")
    if not isinstance(config, PreTrainedConfig | str | os.PathLike | None):
        raise TypeError(f"config is {config!r:.60}, expected a transformers config, path or name")
    with limits.reading(checkpoint.name):
        found, folder = _find_config(checkpoint, config)
    if getattr(found, "quantization_config", None):
        raise ValueError(
            f"{checkpoint.name} is quantised, and another tool's quantised weights do not load: "
            "load the float checkpoint with quantize="
        )
    dtype = dtype or (found.dtype if isinstance(found.dtype, torch.dtype) else None)
    with limits.reading(f"the config of {checkpoint.name}"):
        model = _weightless(found, dtype or torch.float32)
        _check_buffers(model)
    with limits.reading(checkpoint.name):
        if dtype is None and (stored := _commonest_dtype(checkpoint, model)) != torch.float32:
            model = _weightless(found, stored)
    if folder and model.can_generate() and (path := folder / "generation_config.json").exists():
        with limits.reading(path):
            model.generation_config = GenerationConfig.from_dict(read_json(path))
    return model


def _find_config(checkpoint: Checkpoint, given: Config | None) -> tuple[Any, Path | None]:
    if isinstance(given, PreTrainedConfig):
        config = copy.deepcopy(given)
        config.name_or_path = given.name_or_path or str(checkpoint.folder or "")
        return config, checkpoint.folder
    if given is not None:
        path = Path(given).expanduser()
        if not path.exists():
            return AutoConfig.from_pretrained(given, trust_remote_code=False), checkpoint.folder
        return _read_config(path if path.is_file() else path / "config.json")
    folder = checkpoint.folder
    if folder and (folder / "config.json").exists():
        config, _ = _read_config(folder / "config.json")
        config.name_or_path = checkpoint.repository or config.name_or_path
        return config, folder
    if derived := checkpoint.derive_config():
        derived.name_or_path = str(folder or "")
        return derived, folder
    # A trainer's config.json stands beside the tag's folder, or beside the folder of tags.
    for parent in folder.parents[:2] if folder else ():
        if (path := parent / "config.json").is_file() and b'"model_type"' in path.read_bytes():
            return _read_config(path)
    raise FileNotFoundError(
        f"found no config.json for {checkpoint.name}: name the model's config, folder or hub name "
        "with config= (--config in a command)"
    )


def _read_config(path: Path) -> tuple[Any, Path]:
    content = read_json(path)
    kind = content.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path} has the model_type {kind!r}, which transformers does not know: build the "
            "model yourself, and call fastinf.replace(model, checkpoint=...)"
        )
    with limits.reading(path):
        limits.check_counts(content)
        config = transformers.CONFIG_MAPPING[kind].from_dict(
            PreTrainedConfig._decode_special_floats(content)
        )
    config.name_or_path = str(path.parent.absolute())
    return config, path.parent


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, PreTrainedModel):
            return named
    # Encoders such as BERT have a causal head too, which their checkpoints were not trained for.
    kind, decoders = type(config), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if kind in decoders and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return decoders[kind]
    return transformers.MODEL_MAPPING[kind]


def _weightless(config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        model = _model_class(config)._from_config(config, dtype=dtype)
    for pattern, kept in model._get_dtype_plan(dtype).items():  # modules that overflow in 16 bits
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern, name):
                tensor.data = tensor.data.to(kept)
    return model


def _check_buffers(model: PreTrainedModel) -> None:
    """No tensor of the checkpoint vouches for the size of those that are computed."""
    saved = model.state_dict().keys()
    size = sum(buffer.nbytes for name, buffer in model.named_buffers() if name not in saved)
    if size > limits.BUFFER_BYTES:
        raise ValueError(f"its buffers take {size} bytes, and the limit is {limits.BUFFER_BYTES}")


def _commonest_dtype(checkpoint: Checkpoint, model: PreTrainedModel) -> torch.dtype:
    counts = Counter({torch.float32: 0})
    for tensor in checkpoint.tensors(model).values():
        if tensor.like.dtype in DTYPES and not isinstance(tensor, Coded):
            counts[tensor.like.dtype] += tensor.like.numel()
    return counts.most_common(1)[0][0]
