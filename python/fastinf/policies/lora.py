"""PEFT's LoRA layers in a backbone: how to see through them, and what they add to its weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from fastinf.errors import Unsupported
from fastinf.kernels.lora import LoraTerm
from fastinf.model.adapters import Adapter

# A layer's attributes that say which of its adapters apply now, and how strongly.
SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")

Layers = Mapping[str, Any]  # LoRA layers, by their paths


def is_lora(module: object) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def base_layer(module: Any) -> Any:
    return module.base_layer if is_lora(module) else module


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if is_lora(module)}


def base_parameters(model: nn.Module, *, remove_duplicate: bool = True) -> dict[str, nn.Parameter]:
    """Returns the model's own parameters, under the names that they had before any adapter."""
    named = model.named_parameters(remove_duplicate=remove_duplicate)
    return {name.replace(".base_layer", ""): own for name, own in named if ".lora_" not in name}


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Puts each LoRA layer's base layer in its place, for a block."""
    layers = lora_layers(model)
    try:
        for path, layer in layers.items():
            model.set_submodule(path, layer.base_layer)
        yield
    finally:
        for path, layer in layers.items():
            model.set_submodule(path, layer)


def check_plain(path: str, layer: Any) -> None:
    """Raises `Unsupported` unless each of the layer's adapters is ``scale * B @ A`` and no more."""
    for variant in getattr(layer, "lora_variant", {}).values():
        raise Unsupported(
            f"an adapter that is not plain LoRA ({path} has {type(variant).__name__})"
        )
    if is_lora(layer.base_layer):
        raise Unsupported(f"an adapter around another ({path})")
    if any(b.bias is not None for b in layer.lora_B.values()):
        raise Unsupported(f"an adapter with lora_bias ({path})")


def active_adapter(layers: Layers) -> Adapter:
    """Returns what the layers' own `forward` would add now."""
    found = {}
    for path, layer in layers.items():
        if layer.merged and layer.disable_adapters:
            raise Unsupported("an adapter that is both merged and disabled")
        names = () if layer.merged or layer.disable_adapters else layer.active_adapters
        if terms := [_term(layer, name) for name in names if name in layer.lora_A]:
            found[f"{path}.weight"] = terms
    return found


def named_adapter(layers: Layers, name: str) -> Adapter:
    """Returns one of the layers' adapters, whether or not it is active."""
    return {
        f"{path}.weight": [_term(own, name)] for path, own in layers.items() if name in own.lora_A
    }


def _term(layer: Any, name: str) -> LoraTerm:
    a, b = layer.lora_A[name].weight.data, layer.lora_B[name].weight.data
    return LoraTerm(a, b, float(layer.scaling[name]))
