"""Containers for a model's tensors. They alias the user's parameters, so none can go stale."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastinf.model.spec import Rope
from fastinf.ops._operands import Norm


class Linear(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None


@dataclass(frozen=True)
class Branch:
    """Attention or the MLP, as the residual stream sees it."""

    norm: Norm | None
    into: Linear  # to queries, keys and values, or to the MLP's inner width, gate first
    out: Linear
    out_norm: Norm | None  # applied before the residual is added


@dataclass(frozen=True)
class Layer:
    attention: Branch
    mlp: Branch
    q_norm: Norm | None
    k_norm: Norm | None
    scale: float
    window: int | None
    rope: Rope | None


@dataclass(frozen=True)
class Weights:
    words: Tensor | None  # None where every input arrives embedded
    types: Tensor | None
    positions: Tensor | None
    project_in: Linear | None
    embedding_norm: Norm | None
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    project_out: Linear | None
    slopes: Tensor | None

    @property
    def device(self) -> torch.device:
        return self.layers[0].mlp.out.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.layers[0].mlp.out.weight.dtype


def fuse(parameters: Sequence[Tensor], *, transposed: bool = False) -> Tensor:
    """The parameters' rows (columns, if `transposed`) as one contiguous tensor.

    Unless they already lie that way, the parameters become views of it and their old memory goes.
    """
    parts = [parameter.data.T if transposed else parameter.data for parameter in parameters]
    sizes = [len(part) for part in parts]
    if _adjacent(parts):
        return parts[0].as_strided((sum(sizes), *parts[0].shape[1:]), parts[0].stride())
    with torch.inference_mode(parameters[0].is_inference()):
        whole = torch.cat(parts).contiguous()
        for parameter, view in zip(parameters, whole.split(sizes), strict=True):
            parameter.data = view.T if transposed else view
    return whole


def separate(parameter: Tensor) -> None:
    """Gives a parameter contiguous memory of its own again."""
    if not parameter.is_contiguous() or parameter.untyped_storage().nbytes() != parameter.nbytes:
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)


def alibi_slopes(heads: int) -> Tensor:
    """Slopes for the largest power of two of heads; further heads take the gaps between them."""
    most = 1 << (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(most) + 1.0, torch.arange(heads - most) + 0.5])
    return torch.exp2(steps.double() * (-8 / most)).float()


def _adjacent(parts: list[Tensor]) -> bool:
    storage, address = parts[0].untyped_storage().data_ptr(), parts[0].data_ptr()
    for part in parts:
        place = (part.untyped_storage().data_ptr(), part.data_ptr())
        if place != (storage, address) or not part.is_contiguous():
            return False
        address += part.nbytes
    return True
