"""Which of a model's parameters the kernels read as one matrix, according to its policies."""

from collections.abc import Iterator
from typing import Literal

from torch import nn
from transformers.pytorch_utils import Conv1D

from fastinf.policies.base import Policy, policy_for

Role = Literal["qkv", "attention_out", "mlp_in", "mlp_out", "experts_in", "experts_out"]


def backbones_of(model: nn.Module) -> Iterator[tuple[Policy, str]]:
    """Each supported backbone, with the prefix of its parameters' names."""
    for path, module in model.named_modules():
        if hasattr(module, "config") and (policy_class := policy_for(module)):
            yield policy_class(module), f"{path}.".lstrip(".")


def layers_of(model: nn.Module) -> Iterator[tuple[Policy, str]]:
    """Each layer of each supported backbone, with the prefix of its parameters' names."""
    for policy, at in backbones_of(model):
        for index, _ in policy.model.get_submodule(policy.layers).named_children():
            yield policy, f"{at}{policy.layers}.{index}."


def is_transposed(model: nn.Module, name: str) -> bool:
    """Whether a parameter is an [in, out] matrix."""
    path, _, kind = name.rpartition(".")
    return kind == "weight" and isinstance(model.get_submodule(path), Conv1D)


def products_of(model: nn.Module) -> Iterator[tuple[Policy, Role, list[str]]]:
    """The weights, and then any biases, of each product in a layer, in the order of its rows.

    A router and a shared expert's gate are not among them: they stay whole, and in floats.
    """
    present = dict(model.named_parameters(remove_duplicate=False))
    for policy, layer in layers_of(model):
        linears: list[tuple[Role, tuple[str | None, ...]]] = [
            ("qkv", policy.qkv),
            ("attention_out", (policy.attention_out,)),
            ("mlp_in", policy.mlp_in),
            ("mlp_out", (policy.mlp_out,)),
            ("mlp_in", policy.shared_in),
            ("mlp_out", (policy.shared_out,)),
        ]
        groups: list[tuple[Role, list[str]]] = [
            (role, [f"{layer}{path}.{kind}" for path in paths])
            for role, paths in linears
            for kind in ("weight", "bias")
        ]
        groups.append(("experts_in", [f"{layer}{policy.experts_in}"]))
        groups.append(("experts_out", [f"{layer}{policy.experts_out}"]))
        for role, names in groups:
            if names and all(name in present for name in names):
                yield policy, role, names


def fused_groups(model: nn.Module) -> Iterator[list[str]]:
    return (names for _, _, names in products_of(model))
