"""Writes a model in the flat format, or as a Hugging Face folder."""

import copy
import json
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from fastinf.checkpoints import flat
from fastinf.checkpoints.huggingface import preprocessing_files
from fastinf.checkpoints.staging import locked, staged
from fastinf.model.weights import fuse
from fastinf.policies.layout import fused_groups, is_transposed

_FILE_BYTES = 1 << 30  # a file's tensors are all in host memory while it is written


def save_flat(model: Any, folder: Path, receipts: dict[str, Any]) -> None:
    _check_saveable(model)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder), staged(folder, files_to_replace(folder)) as stage:
        weights = _write_weights(model, stage)
        _write_configs(model, stage)
        _copy_preprocessing(model, stage)
        manifest = {
            "format": "fastinf",
            "version": flat.VERSION,
            "files": sorted(path.name for path in stage.iterdir()),
            "ranks": [{"weights": weights}],
            "receipts": receipts,
        }
        (stage / flat.MANIFEST).write_text(json.dumps(manifest) + "\n", encoding="utf-8")


def save_huggingface(model: PreTrainedModel, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder), staged(folder, []) as stage:
        check_holds_no_model(folder)
        model.save_pretrained(stage)
        _copy_preprocessing(model, stage)


def files_to_replace(folder: Path) -> list[str]:
    if (folder / flat.MANIFEST).exists():
        return flat.read_manifest(folder).get("files", [])
    check_holds_no_model(folder)
    return []


def check_holds_no_model(folder: Path) -> None:
    if (folder / "config.json").exists():
        raise FileExistsError(
            f"{folder} already holds a model's config.json: choose another folder"
        )


def _check_saveable(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"expected a transformers model, found {type(model).__name__}")
    if getattr(model, "is_quantized", False):
        raise ValueError("a quantised model cannot be saved in the flat format")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device, so there is nothing to save")
        if ".base_layer." in name:
            raise ValueError(f"{name} has an adapter: call merge_and_unload() first")


def _write_weights(model: PreTrainedModel, stage: Path) -> list[dict[str, Any]]:
    # A reader of the previous save must find its files gone, not other bytes under their names.
    stamp, count = secrets.token_hex(4), 0
    weights: list[dict[str, Any]] = []
    pending: dict[str, Tensor] = {}
    size = 0
    for tensor, parts in _kernel_tensors(model):
        if pending and size + tensor.nbytes > _FILE_BYTES:
            save_file(pending, stage / weights[-1]["file"])
            pending, size, count = {}, 0, count + 1
        name, file = "+".join(part["names"][0] for part in parts), f"weights-{stamp}-{count}"
        pending[name], size = tensor.contiguous().cpu(), size + tensor.nbytes
        weights.append(
            {"file": f"{file}.safetensors", "tensor": name, "encoding": "plain", "parts": parts}
        )
    save_file(pending, stage / weights[-1]["file"])
    return weights


def _kernel_tensors(model: PreTrainedModel) -> Iterator[tuple[Tensor, list[dict[str, Any]]]]:
    state = model.state_dict(keep_vars=True)
    aliases: dict[int, list[str]] = {}
    for name, tensor in state.items():
        aliases.setdefault(id(tensor), []).append(name)
    for names in fused_groups(model):
        transposed, start, parts = is_transposed(model, names[0]), 0, []
        for name in names:
            stop = start + state[name].shape[-1 if transposed else 0]
            own = aliases.pop(id(state[name]))
            parts.append({"names": own, "rows": [start, stop], "transposed": transposed})
            start = stop
        # Detached, so that the model's own parameters stay where they are.
        yield fuse([state[name].detach() for name in names], transposed=transposed), parts
    for names in aliases.values():
        yield state[names[0]].detach(), [{"names": names}]


def _write_configs(model: Any, stage: Path) -> None:
    config = copy.deepcopy(model.config)
    known = (
        cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")
    )
    config.architectures, config.dtype = [next(known, type(model)).__name__], model.dtype
    config.to_json_file(stage / "config.json")
    if model.can_generate():
        model.generation_config.to_json_file(stage / "generation_config.json")


def _copy_preprocessing(model: PreTrainedModel, stage: Path) -> None:
    for path in preprocessing_files(model.name_or_path or ""):
        shutil.copyfile(path, stage / path.name)
