"""Tensors whose shape is known at once and whose values are read on demand."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from fastinf.kernels.weight import Encoding
from fastinf.parallel.sharding import ShardSpec

# A mapped page counts as the process's memory until it is unmapped, so copies go in steps.
_STEP_BYTES = 16 << 20


class LazyTensor:
    """A tensor that `read` returns on demand. `meta` has its shape, dtype and strides.

    With `mapped`, `read` returns a view, as of a memory-mapped file, so only the values that are
    then touched cost anything.
    """

    encoding: Encoding | None = None  # None for floats
    order: Tensor | None = None  # of the codes' columns, as in `QuantizedMatrix`
    fused = False  # whether `materialize` already returns it in the kernels' fused layout

    def __init__(self, meta: Tensor, read: Callable[[], Tensor], *, mapped: bool) -> None:
        self.meta, self.shape, self.read, self._mapped = meta, meta.shape, read, mapped
        self.piecewise = mapped  # whether a slice can be read without reading the rest

    def view(self, select: Callable[[Tensor], Tensor]) -> "LazyTensor":
        """Applies `select` lazily. It must return a view, not a copy."""
        return LazyTensor(select(self.meta), lambda: select(self.read()), mapped=self._mapped)

    def map(self, function: Callable[[Tensor], Tensor]) -> "LazyTensor":
        """Applies any function lazily. The result can only be read whole."""
        return LazyTensor(function(self.meta), lambda: function(self.read()), mapped=False)

    def narrow(self, dim: int, span: range) -> "LazyTensor":
        return self.view(lambda tensor: tensor.narrow(dim, span.start, len(span)))

    def split(self, sizes: Iterable[int], dim: int = 0) -> list["LazyTensor"]:
        return [self.narrow(dim, range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]

    def take(self, spec: ShardSpec) -> "LazyTensor":
        return Concat([self.narrow(spec.dim, span) for span in spec.spans], spec.dim)

    def shard(self, spec: ShardSpec | None, rank: int) -> "LazyTensor":
        """Returns what `rank` holds: the slice that `spec` names, or with None the whole tensor."""
        return self.take(spec) if spec else self

    def row_blocks(self, dim: int = 0) -> Iterator["LazyTensor"]:
        """Yields the tensor in order, a few megabytes of whole rows at a time."""
        for span in _steps(self.shape[dim], self.meta.nbytes // max(self.shape[dim], 1)):
            block = self.narrow(dim, span)
            if len(span) == 1 and dim + 2 < len(self.shape):
                yield from block.row_blocks(dim + 1)
            else:
                yield block

    def copy_to(self, target: Tensor) -> None:
        meta = self.meta
        if not self._mapped or extent(meta) <= _STEP_BYTES:
            target.copy_(self.read())
            return
        dim = max(range(meta.dim()), key=lambda d: meta.stride(d) * (meta.shape[d] > 1))
        for span in _steps(meta.shape[dim], meta.stride(dim) * meta.element_size(), at_least=2):
            self.narrow(dim, span).copy_to(target.narrow(dim, span.start, len(span)))

    def equals(self, other: "LazyTensor") -> bool:
        if self is other or not self.meta.dim():
            return self is other or torch.equal(self.read(), other.read())
        first, second = (own if own._mapped else in_memory(own.read()) for own in (self, other))
        steps = _steps(self.shape[0], self.meta.nbytes // max(self.shape[0], 1))
        return all(
            torch.equal(first.narrow(0, s).read(), second.narrow(0, s).read()) for s in steps
        )

    def materialize(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Returns the values as a tensor that a model can keep."""
        target = torch.empty(self.shape, dtype=dtype, device=device)
        self.copy_to(target)
        return target


class Concat(LazyTensor):
    """A lazy `torch.cat(parts, dim)`. With `shape`, the parts are vectors, viewed in that shape.

    `copy_to` writes each part straight into the target, with no intermediate tensor.
    """

    def __init__(
        self, parts: Sequence[LazyTensor], dim: int = 0, shape: Sequence[int] | None = None
    ) -> None:
        self._parts, self._dim, first = parts, dim, parts[0].meta
        if len({(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}) > 1:
            shapes = ", ".join(str(list(part.shape)) for part in parts)
            raise ValueError(f"parts of shapes {shapes} are not of one checkpoint")
        self._sizes = [part.shape[dim] for part in parts]
        self._starts = list(accumulate(self._sizes, initial=0))
        self._cat_shape = (*first.shape[:dim], self._starts[-1], *first.shape[dim + 1 :])
        meta = first.new_empty(self._cat_shape if shape is None else tuple(shape))
        if meta.numel() != math.prod(self._cat_shape):
            raise ValueError(f"{math.prod(self._cat_shape)} values do not fill {list(meta.shape)}")
        cpu = torch.device("cpu")
        super().__init__(meta, lambda: self.materialize(cpu, meta.dtype), mapped=False)
        self.piecewise = all(part.piecewise for part in parts)

    def narrow(self, dim: int, span: range) -> LazyTensor:
        if self.shape == self._cat_shape:
            if dim == self._dim:
                return Concat(self._between(span.start, span.stop), dim)
            return Concat([part.narrow(dim, span) for part in self._parts], self._dim)
        # Of reshaped vectors, only whole rows are contiguous ranges of the parts.
        if dim == 0:
            row = math.prod(self.shape[1:])
            values = self._between(span.start * row, span.stop * row)
            return Concat(values, shape=(len(span), *self.shape[1:]))
        steps = _steps(self.shape[0], self.meta[0].nbytes)
        return Concat([LazyTensor.narrow(self.narrow(0, rows), dim, span) for rows in steps])

    def _between(self, start: int, stop: int) -> list[LazyTensor]:
        """Returns the slices of the parts that lie in a range: at least one, which may be empty."""
        first = bisect_right(self._starts, start, hi=len(self._parts)) - 1
        end = bisect_left(self._starts, stop, first + 1, len(self._parts))
        return [
            part.narrow(self._dim, range(max(start - at, 0), min(stop - at, part.shape[self._dim])))
            for part, at in zip(self._parts[first:end], self._starts[first:end], strict=True)
        ]

    def copy_to(self, target: Tensor) -> None:
        if self.shape != self._cat_shape and not target.is_contiguous():
            target.copy_(self.read())
            return
        views = target.view(self._cat_shape).split(self._sizes, self._dim)
        for part, view in zip(self._parts, views, strict=True):
            part.copy_to(view)


Tensors = dict[str, LazyTensor]


@dataclass(frozen=True)
class Pretrained:
    """The arguments with which `from_pretrained` loads a Hugging Face folder or repository."""

    name: str
    revision: str | None
    variant: str | None
    files: Sequence[Path] = ()  # the weight files that it would read
    adapter: Path | None = None  # the config file of a PEFT adapter


@dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint of any format. No weights have been read yet."""

    # Takes the model because some formats need its shapes to join ranks or to split flat vectors.
    tensors: Callable[[nn.Module], Tensors]
    derive_config: Callable[[], PreTrainedConfig | None] = lambda: None
    name: str = "the checkpoint"
    folder: Path | None = None  # where to start looking for config.json
    file: Path | None = None  # the GGUF file that holds its config and tokenizer
    repository: str | None = None  # its name on the Hub
    # That of the layers' matrices, if they are quantised. With another tool's, each may differ.
    encoding: Encoding | None = None
    refusal: str | None = None  # why only transformers can read its quantised weights
    base: "Callable[[], Checkpoint] | None" = None  # opens the model under an adapter
    receipts: Sequence[dict[str, Any]] = ()  # for each rank, self-check receipts by backbone path
    pretrained: Pretrained | None = None  # set if transformers can load it
    wrapper: str | None = None  # the sentence-transformers class that was saved


def extent(meta: Tensor) -> int:
    """Returns the bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(meta.shape, meta.stride(), strict=True))
    return (last + 1) * meta.element_size() if meta.numel() else 0


def _steps(count: int, bytes_each: int, at_least: int = 1) -> Iterator[range]:
    step = max(min(_STEP_BYTES // max(bytes_each, 1), count // at_least), 1)
    return (range(start, min(start + step, count)) for start in range(0, count, step))


def in_memory(tensor: Tensor) -> LazyTensor:
    return LazyTensor(torch.empty_like(tensor, device="meta"), tensor.detach, mapped=False)
