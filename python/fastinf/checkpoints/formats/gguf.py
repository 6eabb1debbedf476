"""Reads GGUF, llama.cpp's format: one file or a split model, with its config and tokenizer."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn

from fastinf.checkpoints import limits
from fastinf.checkpoints.files import require
from fastinf.checkpoints.formats.gguf_blocks import lazy_tensor
from fastinf.checkpoints.formats.gguf_config import ROPE_TENSORS, architecture_of, build_config
from fastinf.checkpoints.formats.gguf_header import read_header
from fastinf.checkpoints.hub_names import gguf_parts
from fastinf.checkpoints.imported import ImportedTensor
from fastinf.checkpoints.lazy import Checkpoint, LazyTensor, Tensors
from fastinf.quant.quantizer import lowest_precision

_EXPERTS = re.compile(r"layers\.(\d+)\.mlp\.experts\.(gate_up|down)_proj(_bias)?$")


def read(path: Path) -> Checkpoint:
    paths = require(map(path.with_name, gguf_parts(path.name)), "a GGUF model needs all its files")
    headers = list(map(read_header, paths))
    metadata = headers[0].metadata
    if (count := metadata.get("split.count") or 1) != len(paths):
        raise ValueError(
            f"it is one of {count} files, whose names must end in "
            f"-00001-of-{count:05}.gguf and so on"
        )
    name = architecture_of(metadata)
    tensors = {n: lazy_tensor(n, info) for own in headers for n, info in own.tensors.items()}
    if "token_embd.weight" not in tensors:
        raise ValueError("it has no token_embd.weight")
    encoding = lowest_precision(own.encoding for own in tensors.values() if own.encoding)
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        sizes[torch.bfloat16 if tensor.encoding else tensor.meta.dtype] += tensor.meta.numel()
    # Codes take bfloat16 activations, in which no model overflows.
    derive = partial(build_config, metadata, tensors, sizes.most_common(1)[0][0])
    return Checkpoint(partial(_weights, name, tensors), derive, encoding=encoding, file=paths[0])


def read_tokenizer(path: Path) -> Any:
    """Returns the tokenizer in a model's first file, or None if it has no vocabulary."""
    from transformers import PreTrainedTokenizerFast

    with limits.reading(path):
        if "tokenizer.ggml.tokens" not in read_header(path).metadata:
            return None
        # AutoTokenizer would first take seconds to read a config that it does not need.
        return PreTrainedTokenizerFast.from_pretrained(path.parent, gguf_file=path.name)


def _weights(architecture: str, stored: Tensors, model: nn.Module) -> Tensors:
    """Returns the tensors under the model's names, with what llama.cpp's converter did undone."""
    config: Any = model.config
    kind = next(own for own, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    left = {name: tensor for name, tensor in stored.items() if name not in ROPE_TENSORS}
    found: Tensors = {}
    for name, target in model.state_dict().items():
        if experts := _EXPERTS.search(name):
            tensor = _experts(left, *experts.groups(), interleaved=architecture == "gpt-oss")
        else:
            full = f"{name}.weight" if name.endswith(".sinks") else name
            spellings = (table.get_name(at + full, (".weight", ".bias")) for at in ("", "model."))
            key = next(filter(None, spellings), "")
            tensor = left.pop(key, None)
            if tensor and architecture == "llama" and re.search(r"\.attn_[qk]\.", key):
                tensor = _arranged([tensor], partial(_rotary_halves, config.head_dim))
            elif tensor and architecture.startswith("gemma") and key.endswith("norm.weight"):
                tensor = tensor.map(lambda weight: weight.float() - 1)
            elif tensor and (1, *tensor.shape) == target.shape:  # a shared expert's gate
                tensor = tensor.view(lambda row: row[None])
        if tensor:
            found[name] = tensor
    if unknown := [name for name in left if name != "output.weight"]:
        raise ValueError(f"a {type(model).__name__} has no place for {', '.join(unknown[:8])}")
    return found


def _experts(
    left: Tensors, layer: str, part: str, bias: str | None, *, interleaved: bool
) -> LazyTensor | None:
    """Takes out a layer's stack of experts. gpt-oss's gate and up rows are `interleaved`."""
    leaf = "bias" if bias else "weight"
    names = [f"blk.{layer}.ffn_{own}_exps.{leaf}" for own in part.split("_")]
    if not all(name in left for name in names):
        return left.pop(f"blk.{layer}.ffn_{part}_exps.{leaf}", None)
    dim = 2 if interleaved else 1
    joined = _arranged(
        [left.pop(name) for name in names], lambda parts: torch.stack(parts, dim).flatten(1, 2)
    )
    # gpt-oss's parameters are [in, out]. The loader sees to that for codes.
    is_flipped = interleaved and not bias and not joined.encoding
    return joined.view(lambda stack: stack.mT) if is_flipped else joined


def _rotary_halves(head_dim: int, parts: list[Tensor]) -> Tensor:
    """Returns the rows with each head's rotary pairs half a head apart, and not side by side."""
    return parts[0].unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _arranged(parts: list[LazyTensor], arrange: Callable[[list[Tensor]], Tensor]) -> LazyTensor:
    """Applies a function that only moves whole rows, to codes or to floats."""
    imported = [part for part in parts if isinstance(part, ImportedTensor)]
    if len(imported) == len(parts):
        return ImportedTensor.join(imported, arrange)
    meta = arrange([part.meta for part in parts])
    return LazyTensor(meta, lambda: arrange([part.read() for part in parts]), mapped=False)
