"""Which of a model's parameters the kernels read as one tensor, according to its policies."""

from collections.abc import Iterator

from torch import nn
from transformers.pytorch_utils import Conv1D

from fastinf.policies.base import Policy, policy_for


def layers_of(model: nn.Module) -> Iterator[tuple[Policy, str]]:
    """Each layer of each supported backbone, as the prefix of its parameters' names."""
    for path, module in model.named_modules():
        if hasattr(module, "config") and (policy_class := policy_for(module)):
            policy = policy_class(module)
            for index, _ in module.get_submodule(policy.layers).named_children():
                yield policy, f"{path}.{policy.layers}.{index}.".lstrip(".")


def is_transposed(model: nn.Module, name: str) -> bool:
    """Whether a parameter is an [in, out] matrix."""
    path, _, kind = name.rpartition(".")
    return kind == "weight" and isinstance(model.get_submodule(path), Conv1D)


def fused_groups(model: nn.Module) -> Iterator[list[str]]:
    """The parameters of each linear op, in the order of its rows."""
    present = dict(model.named_parameters())
    for policy, layer in layers_of(model):
        for paths in (policy.qkv, (policy.attention_out,), policy.mlp_in, (policy.mlp_out,)):
            for kind in ("weight", "bias"):
                names = [f"{layer}{path}.{kind}" for path in paths]
                if all(name in present for name in names):
                    yield names
