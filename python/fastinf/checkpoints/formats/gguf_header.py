"""Parses a GGUF file's header, and checks every size in it against the limits and the file.

The readers of the gguf package and of transformers trust a header's counts, and the former takes
seconds over a vocabulary.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from fastinf.checkpoints import limits
from fastinf.checkpoints.files import damaged, is_gguf

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_DIMS, _DEFAULT_ALIGNMENT = 4, 32


class TensorInfo(NamedTuple):
    path: Path
    shape: tuple[int, ...]  # in torch's order
    kind: GGMLQuantizationType
    offset: int  # in the file

    @property
    def row_bytes(self) -> int:
        columns, size = GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // columns * size


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(path: Path) -> Header:
    if not is_gguf(path):
        raise ValueError(f"{path} is not a GGUF file: it does not start with GGUF")
    parser = _Parser(path)
    _, version, tensors, entries = parser.numbers("IIQQ")
    if version not in (2, 3):
        kind = "big-endian" if version % (1 << 16) == 0 else f"of version {version}"
        raise ValueError(f"{path} is {kind}, and fastinf reads little-endian GGUF 2 and 3")
    if max(tensors, entries) > limits.GGUF_ENTRIES:
        raise ValueError(
            f"{path} claims {tensors} tensors and {entries} keys, and the limit is "
            f"{limits.GGUF_ENTRIES}"
        )
    metadata = {parser.name(): parser.value(*parser.numbers("I")) for _ in range(entries)}
    infos = {(name := parser.name()): parser.tensor(name) for _ in range(tensors)}
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or len(infos) < tensors:
        raise damaged(path, "its alignment is not positive, or it names a tensor twice")
    start, size = parser.at + -parser.at % alignment, path.stat().st_size
    for name, info in infos.items():
        if start + info.offset + math.prod(info.shape[:-1]) * info.row_bytes > size:
            raise damaged(path, f"{name!r} ends past the file's {size} bytes")
    placed = {name: info._replace(offset=start + info.offset) for name, info in infos.items()}
    return Header(metadata, placed)


class _Parser:
    def __init__(self, path: Path) -> None:
        self._path, self.at, self._values = path, 0, 0
        with path.open("rb") as file:
            self._bytes = file.read(limits.GGUF_HEADER_BYTES)

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def name(self) -> str:
        limits.check_name(name := self._string())
        return name

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._several(kind, 1)[0]
        return self._several(*self.numbers("IQ"))

    def tensor(self, name: str) -> TensorInfo:
        (dims,) = self.numbers("I")
        if not 1 <= dims <= _MAX_DIMS:
            raise damaged(self._path, f"{name!r} has {dims} dimensions")
        *sizes, number, offset = self.numbers(f"{dims}QIQ")
        if number not in GGML_QUANT_SIZES:
            raise ValueError(
                f"{name!r} in {self._path} has the type {number}, which this release of the gguf "
                "package does not know"
            )
        kind = GGMLQuantizationType(number)
        if 0 in sizes or sizes[0] % GGML_QUANT_SIZES[kind][0]:
            raise damaged(self._path, f"{name!r} has the sizes {sizes}, in blocks of {kind.name}")
        return TensorInfo(self._path, tuple(reversed(sizes)), kind, offset)

    def _several(self, kind: int, count: int) -> list[Any]:
        self._values += count
        if self._values > limits.JSON_VALUES:
            raise ValueError(f"{self._path} has more than {limits.JSON_VALUES} values: the limit")
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise damaged(self._path, f"it has a value of type {kind}")
        return list(self.numbers(f"{count}{_NUMBERS[kind]}"))

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self._bytes):
            limit = f"the file, or the limit of {limits.GGUF_HEADER_BYTES} bytes"
            raise damaged(self._path, f"its header runs past {limit}")
        return self._bytes[start : self.at]
