"""Matrices as the kernels read them. They alias the user's parameters, so none can go stale."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastinf.kernels.weight import Weight, is_same_order
from fastinf.quant.parameters import QuantizedWeight


class Linear(NamedTuple):
    """A projection, which may be several of the model's linear modules in one."""

    weight: Weight  # [out, in]
    bias: Tensor | None = None
    names: tuple[str, ...] = ()  # the backbone's names for the parameters that make up `weight`
    sizes: tuple[int, ...] = ()  # the rows of each


def fuse(parameters: Sequence[Tensor], *, transposed: bool = False) -> Tensor:
    """Returns the parameters' rows (columns, if `transposed`) as one contiguous tensor.

    Unless they already lie that way, the parameters become views of it, which frees their memory.
    """
    parts = [parameter.data.mT if transposed else parameter.data for parameter in parameters]
    sizes = [len(part) for part in parts]
    if _adjacent(parts):
        return parts[0].as_strided((sum(sizes), *parts[0].shape[1:]), parts[0].stride())
    with torch.inference_mode(parameters[0].is_inference()):
        whole = _shared_like(parts[0], torch.cat(parts).contiguous())
        for parameter, view in zip(parameters, whole.split(sizes), strict=True):
            parameter.data = view.mT if transposed else view
    return whole


def fuse_weights(parameters: Sequence[Tensor], *, transposed: bool = False) -> Weight:
    """Fuses matrices, or stacks of them, that are all floats, or alike in encoding and order."""
    quantized = [weight for weight in parameters if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return fuse(parameters, transposed=transposed).flatten(0, -2)
    codes, scales = fuse([w.codes for w in quantized]), fuse([w.scales for w in quantized])
    return replace(quantized[0].matrix, codes=codes, scales=scales)


def are_encoded_alike(parameters: Sequence[Tensor]) -> bool:
    """Whether `fuse_weights` can make one matrix of them."""
    encodings = {own.encoding if isinstance(own, QuantizedWeight) else None for own in parameters}
    first, *others = (getattr(own, "order", None) for own in parameters)
    return len(encodings) == 1 and all(is_same_order(first, other) for other in others)


def separate(parameter: Tensor) -> None:
    """Gives a parameter contiguous memory of its own again."""
    if isinstance(parameter, QuantizedWeight):
        return
    if not parameter.is_contiguous() or parameter.untyped_storage().nbytes() != parameter.nbytes:
        with torch.inference_mode(parameter.is_inference()):
            own = parameter.data.clone(memory_format=torch.contiguous_format)
            parameter.data = _shared_like(parameter, own)


def _shared_like(old: Tensor, new: Tensor) -> Tensor:
    """Returns `new`, in shared memory if `old` is."""
    return new.share_memory_() if old.is_shared() else new


def _adjacent(parts: list[Tensor]) -> bool:
    storage, address = parts[0].untyped_storage().data_ptr(), parts[0].data_ptr()
    for part in parts:
        place = (part.untyped_storage().data_ptr(), part.data_ptr())
        if place != (storage, address) or not part.is_contiguous():
            return False
        address += part.nbytes
    return True
