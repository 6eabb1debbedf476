"""Checks a file, and maps or writes its tensors one at a time."""

import json
import math
import mmap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastinf.checkpoints import limits
from fastinf.checkpoints.stored import Stored, Tensors, extent

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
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
    """Stops after a few that are missing, as `paths` may run to a count that a file claims."""
    found: list[Path] = []
    missing: list[str] = []
    for path in paths:
        if path.exists():
            found.append(path)
        elif len(missing) < _LISTED:
            missing.append(str(path))
        else:
            missing.append("...")
            break
    if missing:
        raise FileNotFoundError(f"missing {', '.join(missing)}: {reason}")
    return found


def first_bytes(path: Path) -> bytes:
    if path.exists() and not path.is_file():  # a pipe would block, and a device never end
        raise ValueError(f"{path} is not a regular file")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    if not start:
        raise ValueError(f"{path} is empty: copy or download it again")
    return start


def damaged(path: Path, detail: object) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({detail}): copy or download it again")


def read_json(path: Path) -> dict[str, Any]:
    first_bytes(path)
    if (size := path.stat().st_size) > limits.HEADER_BYTES:
        raise ValueError(f"{path} has {size} bytes, and the limit is {limits.HEADER_BYTES}")
    try:
        content = json.loads(path.read_bytes())
        limits.check_nesting(content)
    except RecursionError:
        raise ValueError(f"{path} nests more than {limits.NESTING} deep") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, expected a JSON object")
    return content


def read_safetensors(path: Path) -> Tensors:
    start = 8 + int.from_bytes(first_bytes(path)[:8], "little")
    try:
        safe_open(path, "np")  # checks the header against the file, but tells no offsets
    except SafetensorError as error:
        raise damaged(path, error) from None
    with path.open("rb") as file:
        header = json.loads(file.read(start)[8:])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} in {path} is {entry['dtype']}: quantised weights do not load")
        like = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
        tensors[name] = _at(path, start + entry["data_offsets"][0], like)
    return tensors


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Each tensor starts on the largest power of two, up to a cache line, that divides its size.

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


def map_tensor(path: Path, offset: int, like: Tensor) -> Tensor:
    """A mapping of its own, which ends with the tensor."""
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    lead = offset % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        pages = mmap.mmap(
            file.fileno(), lead + extent(like), offset=offset - lead, access=mmap.ACCESS_COPY
        )
    values = torch.frombuffer(pages, dtype=like.dtype, offset=lead)
    return values.as_strided(like.shape, like.stride())


def _at(path: Path, offset: int, like: Tensor) -> Stored:
    return Stored(like, lambda: map_tensor(path, offset, like), mapped=True)
