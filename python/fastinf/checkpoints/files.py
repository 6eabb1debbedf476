"""Reads JSON and safetensors files within the limits, and writes safetensors files."""

import json
import math
import mmap
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastinf.checkpoints import limits
from fastinf.checkpoints.lazy import LazyTensor, Tensors, extent

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CACHE_LINE = 64
_LISTED = 8


def require(paths: Iterable[Path], reason: str) -> list[Path]:
    """Returns the paths, or raises after a few missing ones, as a file may claim any number."""
    found: list[Path] = []
    missing: list[Path] = []
    for path in paths:
        (found if path.exists() else missing).append(path)
        if len(missing) > _LISTED:
            break
    if missing:
        listed = ", ".join(map(str, missing[:_LISTED])) + ", ..." * (len(missing) > _LISTED)
        raise FileNotFoundError(f"missing {listed}: {reason}")
    return found


def first_bytes(path: Path) -> bytes:
    """Returns the start of a file, or raises if that shows it cannot be a checkpoint's."""
    if path.exists() and not path.is_file():  # a pipe would block, and a device never end
        raise ValueError(f"{path} is not a regular file")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    if not start:
        raise ValueError(f"{path} is empty: copy or download it again")
    return start


def is_gguf(path: Path) -> bool:
    return first_bytes(path).startswith(b"GGUF")


def damaged(path: Path, detail: object) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({detail}): copy or download it again")


def read_json(path: Path) -> dict[str, Any]:
    content = read_json_value(path)
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, expected a JSON object")
    return content


def read_json_value(path: Path) -> Any:
    first_bytes(path)
    return _parse_json(path, 0, path.stat().st_size)


def _parse_json(path: Path, start: int, size: int) -> Any:
    if size > limits.JSON_BYTES:
        raise ValueError(f"{path} has {size} bytes of JSON, and the limit is {limits.JSON_BYTES}")
    with path.open("rb") as file:
        file.seek(start)
        text = file.read(size)
    # Each value becomes an object of some 60 bytes, however short it is in the file.
    if sum(map(text.count, (b",", b"[", b"{"))) > limits.JSON_VALUES:
        raise ValueError(f"{path} has more than {limits.JSON_VALUES} values, which is the limit")
    try:
        content = json.loads(text)
        limits.check_nesting(content)
    except RecursionError:
        raise ValueError(f"{path} nests more than {limits.NESTING} deep") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    return content


def read_safetensors(path: Path, descriptor: int | None = None) -> Tensors:
    """Opens a file's tensors. With an open `descriptor`, they outlive the file's deletion."""
    start = 8 + int.from_bytes(first_bytes(path)[:8], "little")
    try:
        safe_open(path, "np")  # checks the header against the file, but tells no offsets
    except SafetensorError as error:
        raise damaged(path, error) from None
    header = _parse_json(path, 8, start - 8)
    header.pop("__metadata__", None)
    tensors, file = {}, path if descriptor is None else descriptor
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} in {path} is {entry['dtype']}, which fastinf does not read")
        meta = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
        read = partial(map_tensor, file, start + entry["data_offsets"][0], meta)
        tensors[name] = LazyTensor(meta, read, mapped=True)
    return tensors


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Writes tensors, each aligned to the largest power of two, up to 64, that divides its size.

    The format allows no gaps, so that takes an order which safetensors' own writer does not keep.
    """
    names = sorted(tensors, key=lambda name: -math.gcd(tensors[name].nbytes, _CACHE_LINE))
    spellings = {dtype: spelling for spelling, dtype in _DTYPES.items()}
    entries, start = {}, 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in spellings:
            raise ValueError(f"{name} is {tensor.dtype}, which the flat format does not hold")
        entries[name] = {
            "dtype": spellings[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, start + tensor.nbytes],
        }
        start += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % _CACHE_LINE)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(tensors[name].cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def map_tensor(path: Path | int, offset: int, meta: Tensor) -> Tensor:
    """Returns a tensor in a memory mapping of its own, which is unmapped when it is freed."""
    if not meta.numel():
        return torch.empty_like(meta, device="cpu")
    lead = offset % mmap.ALLOCATIONGRANULARITY
    with open(path, "rb", closefd=isinstance(path, Path)) as file:
        pages = mmap.mmap(
            file.fileno(), lead + extent(meta), offset=offset - lead, access=mmap.ACCESS_COPY
        )
    values = torch.frombuffer(pages, dtype=meta.dtype, offset=lead)
    return values.as_strided(meta.shape, meta.stride())
