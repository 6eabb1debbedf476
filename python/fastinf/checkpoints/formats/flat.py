"""Reads the flat format, which docs/internals/flat-format.md specifies."""

import os
import weakref
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from fastinf.checkpoints import limits
from fastinf.checkpoints.files import first_bytes, read_json, read_safetensors, require
from fastinf.checkpoints.lazy import Checkpoint, Concat, LazyTensor, Tensors
from fastinf.checkpoints.quantized import QuantizedTensor
from fastinf.checkpoints.staging import settle
from fastinf.kernels.weight import ENCODINGS, QUANTIZATIONS
from fastinf.parallel.sharding import ShardSpec
from fastinf.quant.quantizer import lowest_precision

MANIFEST = "fastinf.json"
VERSION = 2

_CODES_ALIGNMENT, _SCALES_ALIGNMENT = 16, 4  # in bytes, as the kernels need

Entry = dict[str, Any]  # an object of the manifest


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
    with limits.reading(path):
        ranks = [rank["weights"] for rank in manifest["ranks"]]
        encodings = {weight["encoding"] for weights in ranks for weight in weights} - {"plain"}
        paths = sorted({_inside(folder, weight["file"]) for weights in ranks for weight in weights})
        holders = manifest["ranks"] if len(ranks) > 1 else [manifest]
        receipts = [{**holder.get("receipts", {})} for holder in holders]
    if unknown := encodings - {*ENCODINGS}:
        raise _too_new(path, f"weights in the encoding {unknown.pop()!r}")
    require(paths, f"listed in {MANIFEST}")
    files = {file: _File(file) for file in paths}
    with limits.reading(path):
        tensors = _by_name([list(_parts(folder, weights, files)) for weights in ranks])
    encoding = lowest_precision(sorted(encodings - {*QUANTIZATIONS} or encodings))
    wrapper = manifest.get("wrapper")
    return Checkpoint(lambda model: tensors, encoding=encoding, receipts=receipts, wrapper=wrapper)


def listed_files(folder: Path) -> list[str]:
    """Returns the names of the files that the manifest lists."""
    names = read_manifest(folder).get("files", [])
    with limits.reading(folder / MANIFEST):
        if not isinstance(names, list):
            raise TypeError(f"files is a {type(names).__name__}")
        return [_inside(folder, name).name for name in names]


def _inside(folder: Path, name: str) -> Path:
    if name in ("", "..") or Path(name).name != name or not name.isprintable():
        raise ValueError(f"{name!r:.100} is not the name of a file in its folder")
    return folder / name


def _parts(
    folder: Path, weights: list[Entry], files: dict[Path, "_File"]
) -> Iterator[tuple[Entry, LazyTensor]]:
    for weight in weights:
        file, name, encoding = files[folder / weight["file"]], weight["tensor"], weight["encoding"]
        for part in weight["parts"]:
            rows, transposed = part.get("rows"), part.get("transposed", False)
            if not isinstance(transposed, bool):
                raise TypeError(f"transposed is {transposed!r}")
            if encoding == "plain":
                yield part, _Part(file, name, rows, transposed=transposed)
                continue
            codes = _Part(file, name, rows, alignment=_CODES_ALIGNMENT)
            scales = _Part(file, weight["scales"], rows, alignment=_SCALES_ALIGNMENT)
            if len(codes.shape) not in (2, 3):
                raise ValueError(f"the codes {name} have the shape {list(codes.shape)}")
            order = _order(file, weight, stacked=len(codes.shape) == 3)
            yield (
                part,
                QuantizedTensor(codes, scales, encoding, weight["columns"], transposed, order),
            )


def _order(file: "_File", weight: Entry, *, stacked: bool) -> Tensor | None:
    """Reads the order of a matrix's columns, if it has one. The kernels trust it."""
    if "order" not in weight:
        return None
    order = file.tensors[weight["order"]].read().clone()
    fits = not stacked and (order.dtype, order.shape) == (torch.int32, (weight["columns"],))
    if not (fits and order.sort().values.equal(torch.arange(len(order), dtype=torch.int32))):
        raise ValueError(f"{weight['order']} is not an order of one matrix's columns")
    return order


def _by_name(ranks: list[list[tuple[Entry, LazyTensor]]]) -> Tensors:
    held: dict[str, list[tuple[ShardSpec | None, LazyTensor]]] = {}
    for part, tensor in chain(*ranks):
        spec = None
        if (cut := part.get("cut")) is not None:
            spec = ShardSpec(cut["dim"], tuple(range(a, b) for a, b in cut["spans"]), cut["length"])
        for name in part["names"]:
            limits.check_name(name)
            held.setdefault(name, []).append((spec, tensor))
    tensors: Tensors = {}
    for name, found in held.items():
        shards = [(spec, tensor) for spec, tensor in found if spec]
        if len(found) != (len(ranks) if shards else 1) or len(shards) not in (0, len(found)):
            raise ValueError(f"{name} is neither whole once, nor cut in each of {len(ranks)} ranks")
        tensors[name] = _Shards(shards) if shards else found[0][1]
    return tensors


def _too_new(path: Path, found: str) -> ValueError:
    return ValueError(f"{path} was written by a newer fastinf, so upgrade: it has {found}")


class _File:
    """An open weight file. On the CPU, its tensors are used straight from the mapping."""

    def __init__(self, path: Path) -> None:
        first_bytes(path)
        # Both stay open, as the next save may delete the file while a load is still reading it.
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self.tensors = read_safetensors(path, descriptor)
        self._mapping = safe_open(path, "pt")
        self._loaded: dict[tuple[str, torch.device, torch.dtype], Tensor] = {}

    def load(self, name: str, device: torch.device, dtype: torch.dtype, alignment: int) -> Tensor:
        """Returns the same tensor to each of its parts, so that they stay fused."""
        key, lazy = (name, device, dtype), self.tensors[name]
        if key not in self._loaded:
            as_saved = device.type == "cpu" and dtype == lazy.meta.dtype
            tensor = self._mapping.get_tensor(name) if as_saved else lazy.materialize(device, dtype)
            aligned = tensor.data_ptr() % alignment == 0
            self._loaded[key] = tensor if aligned else lazy.materialize(device, dtype)
        return self._loaded[key]


class _Part(LazyTensor):
    """One parameter's rows of a fused tensor."""

    fused = True

    def __init__(
        self, file: _File, tensor: str, rows: Any, *, transposed: bool = False, alignment: int = 1
    ) -> None:
        self._alignment = alignment
        self._file, self._tensor, self._rows, self._transposed = file, tensor, rows, transposed
        if rows and not (
            len(rows) == 2 and 0 <= rows[0] <= rows[1] <= len(file.tensors[tensor].meta)
        ):
            raise ValueError(f"{tensor} has no rows {rows}")
        part = file.tensors[tensor].view(self._select)
        super().__init__(part.meta, part.read, mapped=True)

    def materialize(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._select(self._file.load(self._tensor, device, dtype, self._alignment))

    def _select(self, whole: Tensor) -> Tensor:
        rows = whole[slice(*self._rows)] if self._rows else whole
        return rows.mT if self._transposed else rows


class _Shards(Concat):
    """A parameter of which each rank has saved a shard. Raises unless they make one tensor."""

    def __init__(self, shards: list[tuple[ShardSpec, LazyTensor]]) -> None:
        pieces: dict[range, LazyTensor] = {}  # each span once: several ranks may hold a KV head
        for spec, part in shards:
            sizes = [len(span) for span in spec.spans]
            inside = all(0 <= span.start < span.stop <= spec.length for span in spec.spans)
            if not inside or spec.dim < 0 or part.shape[spec.dim] != sum(sizes):
                raise ValueError(f"a slice of shape {list(part.shape)} is not its {spec}")
            pieces = dict(zip(spec.spans, part.split(sizes, spec.dim), strict=True)) | pieces
        if len({(s.dim, s.whole_shape(part.shape), not part.encoding) for s, part in shards}) > 1:
            raise ValueError("the ranks' slices are not of one tensor")
        spans = sorted(pieces, key=lambda span: span.start)
        if [0, *(span.stop for span in spans)] != [*(span.start for span in spans), spec.length]:
            raise ValueError("the ranks' slices overlap or leave a gap")
        self._shards, self.encoding = shards, part.encoding
        super().__init__([pieces[span] for span in spans], spec.dim)

    def shard(self, spec: ShardSpec | None, rank: int) -> LazyTensor:
        size = len(self._shards)
        if rank < size and self._shards[rank][0] == spec:
            return self._shards[rank][1]
        if self.encoding:  # each rank chose scales for its own columns, so they cannot be joined
            raise ValueError(f"it was quantised for {size} ranks, and loads only on {size}")
        return super().shard(spec, rank)
