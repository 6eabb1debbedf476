"""The lazy tensor for a weight that a checkpoint stores quantised."""

import torch
from torch import Tensor

from fastinf.checkpoints.lazy import Concat, LazyTensor, in_memory
from fastinf.kernels.weight import GROUP, Encoding, QuantizedMatrix, bits_of, swapped
from fastinf.parallel.sharding import ShardSpec, scaled
from fastinf.quant.parameters import QuantizedWeight


class QuantizedTensor(LazyTensor):
    """A quantised matrix, or a stack of experts' matrices, with the float parameter's shape.

    `codes` and `scales` are as in `QuantizedMatrix`, after any leading dimension of experts.
    """

    encoding: Encoding

    def __init__(
        self,
        codes: LazyTensor,
        scales: LazyTensor,
        encoding: Encoding,
        columns: int,
        transposed: bool,
        order: Tensor | None = None,
    ) -> None:
        rows = codes.shape[:-1]
        empty = QuantizedMatrix.empty(rows.numel(), columns, encoding, torch.device("meta"))
        parts = {"codes": (codes, empty.codes), "scales": (scales, empty.scales)}
        for what, (found, wanted) in parts.items():
            if (found.meta.dtype, found.shape) != (wanted.dtype, (*rows, *wanted.shape[1:])):
                raise ValueError(
                    f"{encoding} {what} for {columns} columns are {wanted.dtype} "
                    f"{[*rows, *wanted.shape[1:]]}, found {found.meta.dtype} {list(found.shape)}"
                )
        self.codes, self.scales, self.encoding, self.fused = codes, scales, encoding, codes.fused
        self._columns, self._transposed, self.order = columns, transposed, order
        shape, cpu = swapped((*rows, columns), transposed=transposed), torch.device("cpu")
        meta = torch.empty(shape, dtype=torch.float32, device="meta")
        super().__init__(meta, lambda: self.materialize(cpu, meta.dtype).dequantize(), mapped=False)

    def materialize(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        codes, scales = (
            part.materialize(device, part.meta.dtype).flatten(0, len(self.shape) - 2)
            for part in (self.codes, self.scales)
        )
        matrix = QuantizedMatrix(codes, scales, self._columns, self.encoding, self.order).to(device)
        return QuantizedWeight(matrix, self.shape, dtype, self._transposed)

    def take(self, spec: ShardSpec) -> LazyTensor:
        dim = swapped(range(len(self.shape)), transposed=self._transposed)[spec.dim]
        if dim == len(self.shape) - 1:  # row-parallel: the rank takes some of each row's columns
            (span,) = spec.spans
            codes, scales, columns = *self._take_columns(dim, span), len(span)
        else:
            rows = ShardSpec(dim, spec.spans, spec.length)
            codes, scales, columns = self.codes.take(rows), self.scales.take(rows), self._columns
        return QuantizedTensor(codes, scales, self.encoding, columns, self._transposed, self.order)

    def _take_columns(self, dim: int, span: range) -> tuple[LazyTensor, LazyTensor]:
        if self.order is not None:
            raise ValueError("its columns are in act-order, so they cannot be divided among ranks")
        if self.encoding == "int8":
            shape = (*self.codes.shape[:dim], -len(span) % GROUP)
            padding = in_memory(torch.zeros((), dtype=torch.int8).expand(shape))
            return Concat([self.codes.narrow(dim, span), padding], dim), self.scales
        if span.start % GROUP:
            raise ValueError(f"a rank's columns start at {span.start}, inside a group of {GROUP}")
        first, end = span.start // GROUP, -(-span.stop // GROUP)
        codes = self.codes.narrow(
            dim, scaled(range(first, end), GROUP * bits_of(self.encoding) // 8)
        )
        scales = self.scales.narrow(dim, range(first, end))
        if self.encoding == "int8_grouped" and (end - first) % 2:
            scales = Concat([scales, scales.narrow(dim, range(1))], dim)  # as padding
        return codes, scales
