"""The lazy tensor for a weight that another tool has quantised, and the choice of its encoding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fastinf.checkpoints.lazy import LazyTensor
from fastinf.kernels.weight import GROUP, Encoding, QuantizedMatrix, is_same_order, swapped
from fastinf.parallel.sharding import ShardSpec
from fastinf.quant.blocks import Blocks, encode

_STEP_ELEMENTS = 1 << 20  # which bounds any copy, and keeps it in cache


class CodedMatrix(NamedTuple):
    """A matrix in a file. `read` takes indices of rows, and gives blocks or float32 values."""

    shape: tuple[int, int]
    read: Callable[[Tensor], Blocks | Tensor]
    encoding: Encoding  # the smallest that holds it
    order: Tensor | None = None  # of the blocks' columns, as in `QuantizedMatrix`


@dataclass(eq=False)
class ImportedTensor(LazyTensor):
    """Some rows and columns of coded matrices: as floats by `read`, as codes by `encode_into`.

    `rows` returns an index into all the matrices' rows for each of its own, as [out] or
    [experts, out]. Its shape is the parameter's, which is [in, out] if `transposed`.
    """

    matrices: Sequence[CodedMatrix]
    rows: Callable[[], Tensor]
    columns: range
    widened: bool = False  # to 8 bits, in the columns' own order
    transposed: bool = False

    def __post_init__(self) -> None:
        first, *others = self.matrices
        depth = first.shape[1]
        if any(other.shape[1] != depth for other in others):
            raise ValueError("matrices of different widths are not of one weight")
        is_cut = len(self.columns) < depth
        self._keeps_groups = not is_cut or not (
            self.columns.start % GROUP or len(self.columns) % GROUP
        )
        # The experts' kernels take no order.
        sizes = self.rows().shape
        keeps_order = not (is_cut or self.widened or len(sizes) > 1)
        self.order = first.order if keeps_order else None
        is_exact = self._keeps_groups and not self.widened
        is_exact &= all(own.encoding == first.encoding for own in others)
        is_exact &= all(own.order is self.order for own in self.matrices)
        self.encoding = first.encoding if is_exact else "int8_grouped"
        shape = swapped((*sizes, len(self.columns)), transposed=self.transposed)
        meta = torch.empty(shape, dtype=torch.float32, device="meta")
        super().__init__(
            meta, lambda: self.materialize(torch.device("cpu"), meta.dtype), mapped=False
        )

    @classmethod
    def of(cls, matrix: CodedMatrix, experts: Sequence[int] = ()) -> "ImportedTensor":
        """Returns a whole matrix, whose rows are divided among `experts` if that has a number."""
        count, depth = matrix.shape
        return cls([matrix], lambda: torch.arange(count).view(*experts, -1), range(depth))

    @classmethod
    def join(
        cls, parts: Sequence["ImportedTensor"], arrange: Callable[[list[Tensor]], Tensor]
    ) -> "ImportedTensor":
        """Returns the rows of whole tensors, as `arrange` puts their indices together."""
        sizes = (sum(matrix.shape[0] for matrix in part.matrices) for part in parts)
        starts = list(accumulate(sizes, initial=0))

        def rows() -> Tensor:
            return arrange([part.rows() + at for part, at in zip(parts, starts, strict=False)])

        return cls([matrix for part in parts for matrix in part.matrices], rows, parts[0].columns)

    def take(self, spec: ShardSpec) -> LazyTensor:
        dim = swapped(range(len(self.shape)), transposed=self.transposed)[spec.dim]
        if dim == len(self.shape) - 1:
            (span,) = spec.spans
            return replace(self, columns=span)
        own = torch.cat([torch.arange(span.start, span.stop) for span in spec.spans])
        return replace(self, rows=lambda: self.rows().index_select(dim, own))

    def copy_to(self, target: Tensor) -> None:
        target = target.mT if self.transposed else target
        for places, matrix, rows in self._pieces():
            where = torch.unravel_index(places, target.shape[:-1])
            target[where] = self._values(matrix, rows).to(target)

    def encode_into(self, out: QuantizedMatrix) -> None:
        for places, matrix, rows in self._pieces():
            if isinstance(rows, Blocks) and self._keeps_groups and matrix.order is self.order:
                piece = encode(rows.cut(self.columns), out.depth, out.encoding)
            else:
                piece = encode(self._values(matrix, rows), out.depth, out.encoding)
            places = places.to(out.device)
            out.codes.index_copy_(0, places, piece.codes.to(out.device))
            out.scales.index_copy_(0, places, piece.scales.to(out.device))

    def _pieces(self) -> Iterator[tuple[Tensor, CodedMatrix, Blocks | Tensor]]:
        """Yields a few rows at a time: their places among its own, their matrix, and the rows."""
        indices, places = self.rows().flatten().sort()
        start = 0
        for matrix in self.matrices:
            count, depth = matrix.shape
            first, end = torch.searchsorted(indices, torch.tensor([start, start + count])).tolist()
            step = max(_STEP_ELEMENTS // max(depth, 1), 1)
            for at in range(first, end, step):
                own = slice(at, min(at + step, end))
                yield places[own], matrix, matrix.read(indices[own] - start)
            start += count

    def _values(self, matrix: CodedMatrix, rows: Blocks | Tensor) -> Tensor:
        values = rows.values() if isinstance(rows, Blocks) else rows
        if matrix.order is not None:
            values = values[:, matrix.order.argsort()]
        return values[:, self.columns.start : self.columns.stop]


def encoded_alike(tensors: Sequence[LazyTensor]) -> list[LazyTensor] | None:
    """Returns the parts of a fused matrix in one encoding, or None if one of them is floats.

    Parts that differ, as a Q4_K_M file's Q, K and V may, are all widened to 8 bits.
    """
    first = tensors[0]
    if not all(own.encoding for own in tensors):
        return None
    if all(
        own.encoding == first.encoding and is_same_order(own.order, first.order) for own in tensors
    ):
        return list(tensors)
    imported = [own for own in tensors if isinstance(own, ImportedTensor)]
    if len(imported) < len(tensors):
        raise ValueError("the parts of a fused matrix are not quantised alike")
    return [replace(own, widened=True) for own in imported]
