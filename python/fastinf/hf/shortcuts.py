"""Spares a model that has just been loaded on the CPU most of the cost of `replace`.

That cost, the self-check's passes and the copy that fuses weights, is several times the load's.
"""

import copy
import ctypes
import mmap
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fastinf.hf.forward import FusedForward
from fastinf.hf.receipt import receipt_for
from fastinf.hf.selfcheck import checked_forward
from fastinf.model.runner import Runner
from fastinf.model.weights import fuse
from fastinf.policies.base import Policy
from fastinf.policies.binding import bind, check_modules, is_transposed
from fastinf.policies.layout import backbones_of, fused_groups
from fastinf.policies.lora import lora_layers

_FEWEST_LAYERS = 2  # as some options depend on a layer's number


@torch.no_grad()
def prepare_backbones(model: nn.Module) -> dict[str, Any]:
    """Fuses and checks each backbone on the CPU. Returns receipts of the checks, by backbone.

    One that gets no receipt has the whole self-check later, which gives the reason for any failure.
    """
    receipts = {}
    for policy, at in backbones_of(model):
        with suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            if policy.model.device.type == "cpu" and not lora_layers(policy.model):
                check_modules(policy.model)
                policy.spec()  # as a model that is declined should stay as it is
                _fuse_mapped(policy.model)
                if fused := _check_first_layers(policy):
                    receipts[at.removesuffix(".")] = receipt_for(fused)
    return receipts


def _check_first_layers(policy: Policy) -> FusedForward | None:
    """Runs the self-check on as few layers as include every kind, if that is half or fewer.

    Straight from its config, a model's other layers differ from those only in their values.
    """
    kinds = _layer_kinds(policy)
    count = max(_FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds))
    if 2 * count > len(kinds):
        return None
    short = type(policy)(_first_layers(policy, count))
    fused = checked_forward(short, Runner(bind(short, short.spec(), set())))
    return FusedForward(policy, fused.runner, fused.output_class, fused.cached_heads)


def _fuse_mapped(backbone: nn.Module) -> None:
    """Fuses the weights that a file's mapping holds, so that none is in memory twice.

    safetensors sorts by name, so a gate's rows and the up projection's are fused as they lie.
    """
    for names in fused_groups(backbone):
        weights: list[Tensor] = [backbone.get_parameter(name) for name in names]
        if not all(map(_is_mapped, weights)):
            continue
        mapped = [weight.data for weight in weights]
        if len(mapped) > 1 and all(_end(a) == b.data_ptr() for a, b in pairwise(mapped)):
            _join(weights)
            continue
        fuse(weights, transposed=is_transposed(backbone, names[0]))
        if weights[0].data_ptr() != mapped[0].data_ptr():
            for tensor in mapped:
                _release_pages(tensor)


def _is_mapped(weight: Tensor) -> bool:
    """Whether it is alone in memory that torch did not allocate."""
    if type(weight) is not nn.Parameter or not weight.is_contiguous():
        return False
    storage = weight.untyped_storage()
    return not storage.resizable() and storage.nbytes() == weight.nbytes


def _end(tensor: Tensor) -> int:
    return tensor.data_ptr() + tensor.nbytes


def _join(weights: list[Tensor]) -> None:
    """Makes weights that lie end to end views of one tensor."""
    start = weights[0].data_ptr()
    memory: Any = (ctypes.c_byte * (_end(weights[-1]) - start)).from_address(start)
    memory.owners = [weight.data for weight in weights]  # which keep it mapped
    parts = torch.frombuffer(memory, dtype=weights[0].dtype).split([w.numel() for w in weights])
    for weight, part in zip(weights, parts, strict=True):
        weight.data = part.view(weight.shape)


def _release_pages(tensor: Tensor) -> None:
    """Gives back the pages that lie wholly within a tensor, unless another shares its storage.

    Pages that no file backs would read as zeros afterwards.
    """
    storage = tensor.untyped_storage()
    if torch._C._storage_Use_Count(storage._cdata) > 2:  # `tensor` and `storage` themselves
        return
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    if (size := _end(tensor) - _end(tensor) % mmap.PAGESIZE - start) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _layer_kinds(policy: Policy) -> list[object]:
    """Describes each layer by its modules, options and shapes, but not its number or values."""
    layers = policy.model.get_submodule(policy.layers)
    lists = _per_layer_options(policy.config, len(layers)).values()
    return [
        (
            [options[index] for options in lists],
            [(type(module), _plain_attributes(module)) for module in layer.modules()],
            [weight.shape for weight in layer.parameters()],
        )
        for index, layer in enumerate(layers)
    ]


def _plain_attributes(module: nn.Module) -> dict[str, object]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | None) and name not in ("layer_idx", "layer_id")
    }


def _per_layer_options(config: Any, layers: int) -> dict[str, list[Any]]:
    return {k: v for k, v in vars(config).items() if isinstance(v, list) and len(v) == layers}


def _first_layers(policy: Policy, count: int) -> nn.Module:
    """Returns a backbone that shares the model's modules, but has only the first layers."""
    layers, config = policy.model.get_submodule(policy.layers), copy.copy(policy.config)
    for name, options in _per_layer_options(config, len(layers)).items():
        setattr(config, name, options[:count])
    config.num_hidden_layers = count
    shortened, path = layers[:count].eval(), policy.layers.split(".")
    while path:
        name, parent = path.pop(), copy.copy(policy.model.get_submodule(".".join(path)))
        parent._modules = parent._modules | {name: shortened}
        if hasattr(parent, "config"):
            parent.config = config
        shortened = parent
    return shortened
