"""Reads the flat format, which docs/checkpoints.md specifies: weights as the kernels use them."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from fastinf.checkpoints.files import read_json, read_safetensors, require
from fastinf.checkpoints.staging import settle
from fastinf.checkpoints.stored import Checkpoint, Stored, Tensors

MANIFEST = "fastinf.json"
VERSION = 1


def is_flat(folder: Path) -> bool:
    settle(folder)
    return (folder / MANIFEST).exists()


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = read_json(path)
    version = manifest.get("version")
    if manifest.get("format") != "fastinf" or type(version) is not int or version < 1:
        raise ValueError(f'{path} is not a manifest: expected "format": "fastinf" and a version')
    if version > VERSION:
        raise _too_new(path, f"version {version} of the flat format, where this reads {VERSION}")
    return manifest


def read(folder: Path) -> Checkpoint:
    path, manifest = folder / MANIFEST, read_manifest(folder)
    try:
        if len(manifest["ranks"]) > 1:
            raise _too_new(path, f"the weights of {len(manifest['ranks'])} tensor-parallel ranks")
        tensors = _read_rank(folder, manifest["ranks"][0]["weights"])
        receipts = {**manifest.get("receipts", {})}
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error})") from None
    return Checkpoint(lambda model: tensors, receipts=receipts)


def _read_rank(folder: Path, weights: list[dict[str, Any]]) -> Tensors:
    names = sorted({weight["file"] for weight in weights})
    require([folder / name for name in names], f"listed in {MANIFEST}")
    files = {name: _File(folder / name) for name in names}
    tensors: Tensors = {}
    for weight in weights:
        if weight["encoding"] != "plain":
            raise _too_new(folder / MANIFEST, f"weights in the encoding {weight['encoding']!r}")
        for part in weight["parts"]:
            stored = _Part(files[weight["file"]], weight["tensor"], part)
            tensors |= dict.fromkeys(part["names"], stored)
    return tensors


def _too_new(path: Path, found: str) -> ValueError:
    return ValueError(f"{path} was written by a newer fastinf, so upgrade: it has {found}")


class _File:
    def __init__(self, path: Path) -> None:
        self.tensors = read_safetensors(path)
        self._mapping = cache(lambda: safe_open(path, "pt"))
        self._placed: dict[tuple[str, torch.device, torch.dtype], Tensor] = {}

    def place(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Once for all its parts, which so stay side by side."""
        key, stored = (name, device, dtype), self.tensors[name]
        if key not in self._placed:
            as_saved = device.type == "cpu" and dtype == stored.like.dtype
            self._placed[key] = (
                self._mapping().get_tensor(name) if as_saved else stored.place(device, dtype)
            )
        return self._placed[key]


class _Part(Stored):
    def __init__(self, file: _File, tensor: str, entry: dict[str, Any]) -> None:
        self._file, self._tensor = file, tensor
        self._rows, self._transposed = entry.get("rows"), entry.get("transposed", False)
        if not isinstance(self._transposed, bool):
            raise TypeError(f"transposed is {self._transposed!r}")
        part = file.tensors[tensor].view(self._select)
        super().__init__(part.like, part.read, mapped=True)

    def place(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._select(self._file.place(self._tensor, device, dtype))

    def _select(self, whole: Tensor) -> Tensor:
        rows = whole[slice(*self._rows)] if self._rows else whole
        return rows.T if self._transposed else rows
