"""Tensors whose shape is known at once and whose values are read on demand."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

# A mapped page counts as the process's memory until it is unmapped, so copies go in steps.
_STEP_BYTES = 16 << 20


class Stored:
    """`like` is a meta tensor. A `mapped` tensor costs nothing to read until it is touched."""

    def __init__(self, like: Tensor, read: Callable[[], Tensor], *, mapped: bool) -> None:
        self.like, self.read, self._mapped = like, read, mapped

    @property
    def shape(self) -> torch.Size:
        return self.like.shape

    def view(self, select: Callable[[Tensor], Tensor]) -> "Stored":
        """`select` must not copy."""
        return Stored(select(self.like), lambda: select(self.read()), mapped=self._mapped)

    def rows(self, start: int, stop: int) -> "Stored":
        return self.view(lambda tensor: tensor[start:stop])

    def split(self, sizes: Iterable[int]) -> list["Stored"]:
        pieces, start = [], 0
        for size in sizes:
            pieces.append(self.rows(start, start + size))
            start += size
        return pieces

    def computed(self, function: Callable[[Tensor], Tensor]) -> "Stored":
        return Stored(function(self.like), lambda: function(self.read()), mapped=False)

    def copy_to(self, target: Tensor) -> None:
        if not self._mapped or self.like.nbytes <= _STEP_BYTES:
            target.copy_(self.read())
            return
        dim = max(range(target.dim()), key=lambda d: self.like.stride(d) * (self.shape[d] > 1))
        step = max(self.shape[dim] * _STEP_BYTES // self.like.nbytes, 1)
        for index, piece in enumerate(target.split(step, dim)):
            piece.copy_(self.read().narrow(dim, index * step, piece.shape[dim]))

    def equals(self, other: "Stored") -> bool:
        if self is other or not self.like.dim():
            return self is other or torch.equal(self.read(), other.read())
        step = max(self.shape[0] * _STEP_BYTES // max(self.like.nbytes, 1), 1)
        first, second = (own if own._mapped else in_memory(own.read()) for own in (self, other))
        return all(
            torch.equal(first.read()[start : start + step], second.read()[start : start + step])
            for start in range(0, self.shape[0], step)
        )

    def place(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The tensor, for a model to keep."""
        target = torch.empty(self.shape, dtype=dtype, device=device)
        self.copy_to(target)
        return target


class Joined(Stored):
    """Parts side by side along `dim`, then seen in `shape`. Each goes straight to its place."""

    def __init__(
        self, parts: Sequence[Stored], dim: int = 0, shape: Sequence[int] | None = None
    ) -> None:
        self._parts, self._dim, first = parts, dim, parts[0].like
        if len({(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}) > 1:
            shapes = ", ".join(str(list(part.shape)) for part in parts)
            raise ValueError(f"parts of shapes {shapes} are not of one checkpoint")
        self._sizes = [part.shape[dim] for part in parts]
        self._joined_shape = (*first.shape[:dim], sum(self._sizes), *first.shape[dim + 1 :])
        like = first.new_empty(self._joined_shape if shape is None else tuple(shape))
        super().__init__(like, lambda: self.place(torch.device("cpu"), like.dtype), mapped=False)

    def copy_to(self, target: Tensor) -> None:
        if self.shape != self._joined_shape and not target.is_contiguous():
            target.copy_(self.read())
            return
        places = target.view(self._joined_shape).split(self._sizes, self._dim)
        for part, place in zip(self._parts, places, strict=True):
            part.copy_to(place)


class Tape:
    """Vectors end to end, from which tensors are cut in turn."""

    def __init__(self, vectors: Iterable[Stored]) -> None:
        self._vectors = deque(vectors)
        self._used = 0  # of the first vector
        self.left = sum(vector.shape[0] for vector in self._vectors)

    def take(self, count: int) -> list[Stored]:
        """The next `count` values, or as many as there are."""
        pieces: list[Stored] = []
        while self._vectors and (count or not pieces):
            vector = self._vectors[0]
            size = min(count, vector.shape[0] - self._used)
            pieces.append(vector.rows(self._used, self._used + size))
            count, self._used, self.left = count - size, self._used + size, self.left - size
            if self._used == vector.shape[0] and len(self._vectors) > 1:
                self._vectors.popleft()
                self._used = 0
            elif count:
                break
        return pieces


Tensors = dict[str, Stored]


@dataclass(frozen=True)
class Checkpoint:
    # Takes the model because some formats need its shapes to join ranks or to cut flat vectors.
    tensors: Callable[[nn.Module], Tensors]
    derive_config: Callable[[], PreTrainedConfig | None] = lambda: None
    name: str = "the checkpoint"
    folder: Path | None = None  # where to start looking for config.json
    repository: str | None = None  # on the Hub
    receipts: dict[str, Any] = field(default_factory=dict)  # of self-checks, by backbone


def in_memory(tensor: Tensor) -> Stored:
    return Stored(torch.empty_like(tensor, device="meta"), tensor.detach, mapped=False)


def join_sections(parts: list[Stored], sizes: list[int]) -> list[Stored]:
    """Each rank holds its share of the rows of every section. Gives the whole sections."""
    total = sum(sizes)
    cut = [part.split(size * part.shape[0] // total for size in sizes) for part in parts]
    return [Joined(pieces) for pieces in zip(*cut, strict=True)]


def check_alike(ranks: list[Tensors]) -> None:
    for index, rank in enumerate(ranks):
        if odd := sorted(rank.keys() ^ ranks[0].keys()):
            raise ValueError(
                f"ranks 0 and {index} hold different tensors, such as {odd[0]}: "
                "a file is missing, or is of another checkpoint"
            )
