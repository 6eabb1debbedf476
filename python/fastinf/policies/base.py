"""`Policy`, which describes a model family, and the registry of all policies."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fastinf.errors import Unsupported
from fastinf.model.spec import ModelSpec, Rope
from fastinf.policies.common_layer import attention, feed_forward
from fastinf.policies.rope import read_rope

if TYPE_CHECKING:
    from fastinf.kernels.operands import Activation
    from fastinf.model.batch import Integers
    from fastinf.model.layers.base import Sublayer
    from fastinf.policies.binding import Binder

_REGISTRY: list[type[Policy]] = []
_LIBRARIES = ("torch.", "transformers.", "kernels.")  # transformers' decorators are in `kernels`

_ACTIVATIONS: dict[str, Activation | None] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "linear": None,
}


class Policy:
    """Describes one family. A subclass that names a `backbone` is registered by being defined.

    The attributes below are paths of submodules. None, or a path that leads to None, means that
    the model has no such part. Every parameter of the backbone must be accounted for.
    """

    family: ClassVar[str]
    backbone: ClassVar[str | type[nn.Module]]  # a class, or the name of one in transformers
    # The class whose logits are just its head's, scaled and capped. It gets the native `generate`.
    causal_lm: ClassVar[str | type[nn.Module] | None] = None
    encoder: ClassVar[bool] = False  # it has no cache, and its heads may read the first position
    suits_float16: ClassVar[bool] = True  # False where activations are known to outgrow float16

    # From the backbone.
    words: str | None = None
    types: str | None = None
    positions: str | None = None
    project_in: str | None = None
    embedding_norm: str | None = None
    project_embeddings: str | None = None  # after that norm, where embeddings are narrower
    layers: str
    final_norm: str | None = None
    project_out: str | None = None
    other_tables: tuple[str, ...] = ()  # embeddings that sublayers read; for use within fastinf
    stock_modules: tuple[str, ...] = ()  # modules that `embed` and `outputs` call, unfused

    # From each layer. Where there are several paths, their rows are fused in that order.
    attention_norm: str | None = None
    qkv: tuple[str, ...]
    q_norm: str | None = None
    k_norm: str | None = None
    attention_out: str
    attention_out_norm: str | None = None
    attention_out_scale: str | None = None  # a parameter, [hidden]: a layer scale
    mlp_norm: str | None = None
    mlp_in: tuple[str, ...]
    mlp_out: str
    mlp_out_norm: str | None = None
    mlp_out_scale: str | None = None
    float32_outputs: tuple[str, ...] = ()  # of a float16 model; for use within fastinf

    # A layer that has the `router` is a mixture of experts, in place of `mlp_in` and `mlp_out`.
    router: str | None = None
    experts_in: str | None = None  # a parameter, [experts, 2 * inner, hidden], gate rows first
    experts_out: str | None = None  # a parameter, [experts, hidden, inner]
    shared_in: tuple[str, ...] = ()  # an expert for every token, weighed by a sigmoid of the gate
    shared_out: str | None = None
    shared_gate: str | None = None

    embed_arguments: tuple[str, ...] = ()  # arguments of `forward` that `embed` takes care of
    ignored_arguments: tuple[str, ...] = ()  # those that stock's `forward` takes and never reads
    pools_padding = False  # `outputs` reads a position that may be padding
    final_norm_in_states = True  # whether the last of `hidden_states` has had the final norm
    restart_length: int | None = None  # past this many tokens, stock generation starts a new cache
    rotary_paths: tuple[str, ...] = ()  # the modules that `rope` has read

    def __init_subclass__(cls) -> None:
        if "backbone" in vars(cls):
            cls.family = vars(cls).get("family", cls.__name__)
            cls.causal_lm = vars(cls).get("causal_lm")
            _REGISTRY.append(cls)

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self.config: Any = model.config

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        """Whether the policy is for this instance of `backbone`, where a class has several."""
        return True

    def spec(self) -> ModelSpec:
        """Returns the model's options. Use no defaults, so that a renamed config field fails."""
        raise NotImplementedError(f"{type(self).__name__} must define spec()")

    def sublayers(self, bind: Binder) -> list[Sublayer]:
        """Returns the sublayers of layer `bind.layer`, in order. For use within fastinf."""
        return [attention(self, bind), feed_forward(self, bind)]

    def default_positions(
        self, ids: Integers | None, mask: Integers | None, past: int, columns: int
    ) -> Integers:
        """Returns the [1 or batch, columns] positions for a call without `position_ids`."""
        return np.arange(past, past + columns)[None]

    def embed(self, arguments: dict[str, Any]) -> Tensor | None:
        """Returns a call's [batch, tokens, width] embeddings, or None if it has token ids."""
        return arguments.get("inputs_embeds")

    def layer_inputs(self, arguments: dict[str, Any]) -> Tensor | None:
        """Returns any [batch, tokens, width] input of single layers. For use within fastinf."""
        return None

    def example(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Returns float arguments for the self-check of a model without `words`: one image."""
        side = self.config.image_size
        size = (1, self.config.num_channels, *((side, side) if isinstance(side, int) else side))
        return {"pixel_values": torch.randn(size, generator=generator, device="cpu")}

    def outputs(self, hidden: Tensor, arguments: dict[str, Any]) -> dict[str, Tensor | None]:
        """Returns the fields of the backbone's output besides its hidden states and cache."""
        return {}

    def activation(self, option: str) -> Activation | None:
        """Returns the kernels' name for the activation that a config field names."""
        name = getattr(self.config, option)
        if not isinstance(name, str) or name not in _ACTIVATIONS:
            raise Unsupported(f"the config option {option}={name!r}")
        return _ACTIVATIONS[name]

    def rope(
        self, path: str = "rotary_emb", layer_type: str | None = None, *, interleaved: bool = False
    ) -> Rope:
        """Returns the rotary embedding that a transformers module computes, with any scaling.

        With `interleaved`, a pair is two adjacent elements, and not one from each half.
        """
        self.rotary_paths += (path,)
        rope = read_rope(self.model.get_submodule(path), layer_type)
        return replace(rope, interleaved=interleaved)

    def ropes_by_layer_type(self) -> tuple[Rope, ...]:
        """Returns each layer's `rope`, where each of the config's `layer_types` has its own."""
        ropes = {kind: self.rope(layer_type=kind) for kind in set(self.config.layer_types)}
        return tuple(ropes[kind] for kind in self.config.layer_types)

    def require(self, **options: object) -> None:
        """Declines the model unless each config field has the given value; None counts as False."""
        for option, expected in options.items():
            found = getattr(self.config, option)
            if (False if found is None else found) != expected:
                raise Unsupported(f"the config option {option}={found!r}")


def policies() -> list[type[Policy]]:
    return list(_REGISTRY)


def families() -> list[str]:
    """Returns the names of the supported model families."""
    return sorted({policy.family for policy in _REGISTRY}, key=str.lower)


def policy_for(module: nn.Module) -> type[Policy] | None:
    """Returns the most recently defined policy for this backbone, or None."""
    for policy in reversed(_REGISTRY):
        if runs_as(module, policy.backbone) and policy.accepts(module):
            return policy
    return None


def why_no_policy(model: nn.Module) -> str:
    """Returns the reason for declining a model in which no backbone has a policy."""
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if not kind:
        return "it holds no transformers model that has a policy"
    if not forward_owner(model).__module__.startswith("transformers."):
        return f"its model type, {kind!r}, runs code from outside transformers, with no policy"
    return f"its model type, {kind!r}, has no policy (fastinf-report lists those that have)"


def runs_as(module: nn.Module, wanted: str | type[nn.Module] | None) -> bool:
    """Whether the module's `forward` is that class's. Remote code of the same name is not."""
    owner = forward_owner(module)
    if isinstance(wanted, str):
        return owner.__name__ == wanted and owner.__module__.startswith("transformers.models.")
    return owner is wanted


def forward_owner(module: nn.Module) -> type[nn.Module]:
    """Returns the class that defines the module's `forward`."""
    return next(cls for cls in type(module).__mro__ if "forward" in vars(cls))


def is_patched(module: nn.Module) -> bool:
    """Whether other code has replaced the `forward` of a class of torch's or transformers'."""
    owner = forward_owner(module)
    source = getattr(owner.forward, "__globals__", {}).get("__name__", "")
    return owner.__module__.startswith(_LIBRARIES) and not source.startswith(_LIBRARIES)
