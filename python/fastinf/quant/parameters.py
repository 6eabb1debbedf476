"""Parameters that are not dense tensors, but that torch's ops can read as if they were.

So a module keeps its class and its parameters' names, and its stock forward still runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fastinf.kernels.launch import DTYPES, Kernels
from fastinf.kernels.weight import Encoding, QuantizedMatrix, as_rows, from_rows
from fastinf.quant.quantizer import quantize

aten = torch.ops.aten
_DATA: Any = Tensor.data  # the property that a subclass overrides


class ReadOnly(Tensor):
    """A tensor whose values are computed for each op. A write would be lost, so it raises."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def dense(self) -> Tensor:
        raise NotImplementedError

    def shortcut(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Returns an op's result if that can be had without calling `dense`, or else None."""
        return None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if op._schema.is_mutable and _writes_read_only(op, args, kwargs):
            raise RuntimeError(f"a quantised weight cannot be changed in place (by {op.__name__})")
        if not isinstance(first, ReadOnly):
            return _on_dense(op, args, kwargs)
        inferring = torch.is_inference_mode_enabled()
        # A view shares its base's version counter, which inference tensors lack.
        with torch.inference_mode(first.is_inference() if op.is_view else inferring):
            if (result := first.shortcut(op, args[1:], kwargs)) is None:
                result = _on_dense(op, args, kwargs)
            return tree_map_only(_is_dense, Computed.of, result) if op.is_view else result


class Computed(ReadOnly):
    """A read-only tensor whose values come from a function."""

    compute: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: type["Computed"],
        compute: Callable[[], Tensor],
        shape: Sequence[int],
        like: Tensor,
        strides: Sequence[int] | None = None,
    ) -> "Computed":
        tensor = Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=like.dtype, device=like.device
        )
        tensor.compute = compute
        return tensor

    @classmethod
    def of(cls, values: Tensor) -> "Computed":
        return cls(lambda: values, values.shape, values, values.stride())

    def dense(self) -> Tensor:
        return self.compute()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dense())


class QuantizedWeight(ReadOnly):
    """A parameter that holds codes and scales. `dtype` is that of the model's activations.

    The rows of `matrix` run along the last dimension or, if `transposed`, the one before.
    """

    codes: Tensor
    scales: Tensor
    transposed: bool
    order: Tensor | None = None

    @staticmethod
    def __new__(
        cls: type["QuantizedWeight"],
        matrix: QuantizedMatrix,
        shape: Sequence[int],
        dtype: torch.dtype,
        transposed: bool = False,
    ) -> "QuantizedWeight":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=matrix.device)
        # Tensors of its own, so that fusing may re-point them without touching another weight's.
        weight.codes, weight.scales = matrix.codes.detach(), matrix.scales.detach()
        weight.encoding, weight.transposed = matrix.encoding, transposed
        weight.order = matrix.order
        return weight

    @cached_property
    def encoding(self) -> Encoding:
        """Infers the encoding for an earlier release's pickle. The constructor sets any other's."""
        return "int8" if self.codes.dtype == torch.int8 else "int4"

    @property
    def matrix(self) -> QuantizedMatrix:
        depth = self.shape[-2 if self.transposed else -1]
        return QuantizedMatrix(self.codes, self.scales, depth, self.encoding, self.order)

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        """Quantises new values, of any shape, as `quantize` does. Resizing embeddings does it."""
        with torch.inference_mode(self.is_inference()):
            if not isinstance(values, QuantizedWeight) or values.transposed != self.transposed:
                dense = values.dense() if isinstance(values, ReadOnly) else values.detach()
                rows = quantize(as_rows(dense, transposed=self.transposed), self.encoding)
                values = QuantizedWeight(rows, dense.shape, dense.dtype, self.transposed)
            _DATA.__set__(self, values)
            self.codes, self.scales = values.codes.detach(), values.scales.detach()
            self.encoding, self.order = values.encoding, values.order

    def share_memory_(self) -> "QuantizedWeight":
        self.codes.share_memory_()
        self.scales.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    def dense(self) -> Tensor:
        values = _values(self.matrix, self.dtype)
        return from_rows(values, self.shape, transposed=self.transposed).contiguous()

    def shortcut(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        matrix = self.matrix
        alike = partial(QuantizedWeight, shape=self.shape, transposed=self.transposed)
        if op in (aten.detach.default, aten.alias.default):
            return alike(matrix, dtype=self.dtype)
        if op is aten.dequantize.self:
            return self.dense()
        dtype = kwargs.get("dtype") or self.dtype
        if op in (aten.clone.default, aten._to_copy.default) and dtype.is_floating_point:
            device = kwargs.get("device") or self.device
            if op is aten.clone.default:
                matrix = replace(matrix, codes=matrix.codes.clone(), scales=matrix.scales.clone())
            return alike(matrix.to(device), dtype=dtype)
        if op is aten.embedding.default and not self.transposed:
            ids = args[0].flatten()
            codes, scales = (part.index_select(0, ids) for part in (matrix.codes, matrix.scales))
            rows = replace(matrix, codes=codes, scales=scales)
            return _values(rows, dtype).view(*args[0].shape, matrix.depth)
        if op is aten.select.int and self.dim() == 3 and args[0] == 0:  # one expert
            count = len(matrix) // len(self)
            start = range(len(self))[args[1]] * count
            return alike(matrix[start : start + count], shape=self.shape[1:], dtype=dtype)
        return None

    # With these two, `Module.to` swaps the whole tensor, where it would set only its `data`.
    def __tensor_flatten__(self) -> tuple[list[str], tuple[Encoding, torch.dtype, bool]]:
        inner = ["codes", "scales"] if self.order is None else ["codes", "scales", "order"]
        return inner, (self.encoding, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], shape: Sequence[int], _: Any
    ) -> "QuantizedWeight":
        encoding, dtype, transposed = context
        depth = shape[-2 if transposed else -1]
        matrix = QuantizedMatrix(
            inner["codes"], inner["scales"], depth, encoding, inner.get("order")
        )
        return QuantizedWeight(matrix, shape, dtype, transposed)

    def __repr__(self) -> str:  # type: ignore[override]
        facts = f"{self.encoding}, shape={list(self.shape)}, dtype={self.dtype}"
        return f"QuantizedWeight({facts}, device='{self.device}')"


def _values(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    if dtype not in DTYPES or matrix.device.type not in ("cpu", "cuda") or _is_traced(matrix.codes):
        return matrix.values(dtype)
    out = torch.empty(matrix.shape, dtype=dtype, device=matrix.device)
    Kernels(matrix.device).dequantize(out, matrix)
    return out


def _is_traced(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor or torch.jit.is_tracing()


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, ReadOnly)


def _on_dense(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(ReadOnly, lambda tensor: tensor.dense(), (args, kwargs))
    return op(*args, **kwargs)


def _writes_read_only(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    formal = op._schema.arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]
    return any(isinstance(leaf, ReadOnly) for leaf in tree_leaves(written))
