"""Says which parameters to shard and quantise, and builds them in the kernels' fused layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from torch import Tensor, nn

from fastinf.checkpoints.imported import ImportedTensor, encoded_alike
from fastinf.checkpoints.lazy import LazyTensor, Tensors, in_memory
from fastinf.checkpoints.quantized import QuantizedTensor
from fastinf.kernels.weight import Encoding, QuantizedMatrix, Weight, as_rows, from_rows, swapped
from fastinf.parallel.sharding import ShardSpec
from fastinf.policies.binding import is_transposed
from fastinf.policies.layout import fused_groups
from fastinf.quant.parameters import QuantizedWeight
from fastinf.quant.quantizer import quantize


@dataclass(frozen=True)
class WeightPlan:
    """The shard that `rank` keeps of each parameter, and its encoding, under all tied names."""

    rank: int = 0
    shard_specs: dict[str, ShardSpec] = field(default_factory=dict)
    encodings: dict[str, Encoding] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.shard_specs or name in self.encodings


def adopt_encodings(
    model: nn.Module, plan: WeightPlan, weights: list[tuple[list[str], LazyTensor]]
) -> list[tuple[list[str], LazyTensor]]:
    """Gives the plan's quantised parameters the encodings that suit another tool's codes.

    `weights` are a `Loader`'s, and are returned with any that must be widened. Codes of a parameter
    that the kernels read only as floats, such as a router, are dequantised as they load.
    """
    tensors = {names[0]: tensor for names, tensor in weights if names[0] in plan.encodings}
    groups = [names for names in fused_groups(model) if tensors.keys() >= set(names)]
    groups += ([name] for name in tensors.keys() - set(chain(*groups)))
    chosen: Tensors = {}
    for names in groups:
        chosen |= zip(names, encoded_alike([tensors[name] for name in names]) or (), strict=False)
    plan.encodings.clear()
    for names, _ in weights:
        if (tensor := chosen.get(names[0])) and tensor.encoding:
            plan.encodings.update(dict.fromkeys(names, tensor.encoding))
    return [(names, chosen.get(names[0], tensor)) for names, tensor in weights]


class WeightBuilder:
    """Builds a plan's parameters from `tensors`, which are already sharded.

    Parameters that the kernels read as one matrix, such as Q, K and V, are built as views of one
    buffer. Fusing them later would leave holes of the same size, which malloc seldom reuses.
    """

    def __init__(
        self, model: nn.Module, plan: WeightPlan, tensors: Tensors, device: torch.device
    ) -> None:
        self._model, self._plan, self._tensors, self._device = model, plan, tensors, device
        # A flat save's tensors are used in place if their layout and encoding are right already.
        copied = [
            n for n, t in tensors.items() if not t.fused or t.encoding != plan.encodings.get(n)
        ]
        self._groups = {name: [name] for name in copied}
        for names in fused_groups(model) if copied else ():
            if all(name in self._groups for name in names):
                self._groups |= dict.fromkeys(names, names)
        self._views: dict[str, Weight] = {}
        # A meta model gets all its buffers now, so that no temporary fragments the heap among them.
        for name in copied:
            if model.get_parameter(name).is_meta:
                self._allocate(name)

    def build(self, name: str) -> Tensor:
        tensor, (device, dtype) = self._tensors[name], self._target(name)
        if name not in self._groups:
            return tensor.materialize(device, dtype)
        self._allocate(name)
        view, transposed = self._views.pop(name), is_transposed(self._model, name)
        if not isinstance(view, QuantizedMatrix):
            values = from_rows(view, tensor.shape, transposed=transposed)
            tensor.copy_to(values)
            return values
        if isinstance(tensor, QuantizedTensor):
            tensor.codes.copy_to(view.codes.view(tensor.codes.shape))
            tensor.scales.copy_to(view.scales.view(tensor.scales.shape))
        elif isinstance(tensor, ImportedTensor):
            with quantizing(name):
                tensor.encode_into(view)
        else:
            with quantizing(name):
                _quantize_into(view, tensor, dtype, transposed=transposed)
        return QuantizedWeight(view, tensor.shape, dtype, transposed)

    def _target(self, name: str) -> tuple[torch.device, torch.dtype]:
        parameter = self._model.get_parameter(name)
        return self._device if parameter.is_meta else parameter.device, parameter.dtype

    def _allocate(self, name: str) -> None:
        """Allocates the buffer of the parameter's fused group, unless that is done."""
        if name in self._views:
            return
        names, (device, dtype) = self._groups[name], self._target(name)
        transposed = is_transposed(self._model, name)
        shapes = [swapped(self._tensors[own].shape, transposed=transposed) for own in names]
        row = shapes[0][1:][-1:]  # empty for a bias
        counts = [shape.numel() // row.numel() for shape in shapes]
        buffer: Weight
        if encoding := self._plan.encodings.get(name):
            buffer = QuantizedMatrix.empty(sum(counts), row.numel(), encoding, device)
            buffer = replace(buffer, order=self._tensors[name].order).to(device)
        else:
            buffer = torch.empty(sum(counts), *row, dtype=dtype, device=device)
        start = 0
        for member, count in zip(names, counts, strict=True):
            self._views[member], start = buffer[start : start + count], start + count


@contextmanager
def quantizing(name: str) -> Iterator[None]:
    """Adds the parameter's name to the quantiser's errors."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name} cannot be quantised: {error}") from None


def _quantize_into(
    out: QuantizedMatrix, tensor: LazyTensor, dtype: torch.dtype, *, transposed: bool
) -> None:
    """Quantises a few rows at a time, after rounding them to the model's `dtype`."""
    tensor, start = tensor if tensor.piecewise else in_memory(tensor.read()), 0
    for block in [tensor] if transposed and len(tensor.shape) == 2 else tensor.row_blocks():
        # Not `block.materialize`, with which a flat save would keep the floats.
        values = LazyTensor.materialize(block, out.device, dtype)
        rows = quantize(as_rows(values, transposed=transposed), out.encoding)
        out.codes[start : start + len(rows)] = rows.codes
        out.scales[start : start + len(rows)] = rows.scales
        start += len(rows)
        del values, rows  # before the next block is read
