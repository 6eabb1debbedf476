"""The seam with PEFT: follows the adapters in a backbone, and reads others from their folders."""

import copy
import os
from collections import deque
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformers.utils import is_peft_available

from fastinf.checkpoints import limits
from fastinf.errors import Unsupported
from fastinf.kernels.lora import LoraTerm
from fastinf.model.adapters import Adapter, AdapterSet
from fastinf.model.stack import Stack
from fastinf.parallel.sharding import ShardSpec
from fastinf.policies import lora
from fastinf.policies.base import Policy
from fastinf.policies.binding import check_modules, is_transposed

_KEPT_STATES = 4  # whose tables, and so whose recordings, last while a program switches among them
# Other ways to start an adapter, such as PiSSA's, also change the base weights as it loads.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# Options with which an adapter is more than updates of its layers.
_EXTRAS = ("modules_to_save", "trainable_token_indices", "layer_replication", "target_parameters")

_switches_of = attrgetter(*lora.SWITCHES)


class LiveAdapters:
    """The LoRA layers of a backbone, whose adapters may be switched between any two calls."""

    def __init__(self, policy: Policy, stack: Stack) -> None:
        stock = tuple(f"{path}." for path in policy.stock_modules)
        found = lora.lora_layers(policy.model).items()
        self.layers = {path: own for path, own in found if not f"{path}.".startswith(stock)}
        self._stack = stack
        self._known: deque[tuple[list[Any], AdapterSet | None]] = deque(maxlen=_KEPT_STATES)

    def switches(self) -> list[Any]:
        """Returns the live state that setting, scaling, merging or disabling an adapter changes."""
        return list(map(_switches_of, self.layers.values()))

    def active(self) -> AdapterSet | None:
        """Returns the set whose one adapter is what the layers would now add, if anything."""
        if not (switches := self.switches()):
            return None
        for state, adapters in list(self._known):
            if state == switches:
                return adapters
        adapters = self._stack.adapter_set([lora.active_adapter(self.layers)])
        self._known.append((copy.deepcopy(switches), adapters))
        return adapters


def require_peft(source: object) -> None:
    if not is_peft_available():
        raise ValueError(f"{source} is of an adapter, which needs `pip install peft`")


def unwrapped(model: Any) -> Any:
    """Returns the transformers model in a `PeftModel` of LoRA, whose layers hold the adapters."""
    tuner: Any = getattr(model, "base_model", None)
    return tuner.model if type(tuner).__module__ == "peft.tuners.lora.model" else model


def read_adapter(
    source: str | os.PathLike[str], model: Any, backbone: Any, specs: Mapping[str, ShardSpec]
) -> Adapter:
    """Reads a LoRA adapter's folder or hub name, and leaves `model` as it is.

    PEFT loads it into a twin with no weights, and so decides each layer's rank and scale. `specs`
    say which of the backbone's weights are one rank's shards.
    """
    require_peft(source)
    import peft

    name = os.path.expanduser(source)
    with limits.reading(f"the adapter {name}"):
        config = peft.PeftConfig.from_pretrained(name)
        _check_options(config)
        with torch.device("meta"):
            twin = type(model)(copy.deepcopy(model.config))
        # PEFT puts an adapter where its base is. These weights are on the CPU, and take no memory.
        twin._apply(lambda weight: weight.new_zeros((), device="cpu").expand(weight.shape))
        peft.inject_adapter_in_model(config, twin, low_cpu_mem_usage=True)
        weights = peft.load_peft_weights(name, device="cpu")
        report: Any = peft.set_peft_model_state_dict(twin, weights, low_cpu_mem_usage=True)
        prefix = next(path for path, module in model.named_modules() if module is backbone)
        layers = lora.lora_layers(twin.get_submodule(prefix))
        try:
            check_modules(twin.get_submodule(prefix))
        except Unsupported as obstacle:
            raise ValueError(f"it makes {obstacle}") from None
        inside = set(layers.values())
        outside = [path for path, own in lora.lora_layers(twin).items() if own not in inside]
        for extra in (*outside, *report.unexpected_keys):
            raise ValueError(f"it has {extra}, which is in none of the language model's layers")

        def placed(weight: str, term: LoraTerm) -> LoraTerm:
            parts = [term.a, term.b]
            if term.a.is_meta or term.b.is_meta:
                raise ValueError(f"it has no matrices for {weight}")
            if spec := specs.get(weight):
                dim = spec.dim ^ is_transposed(backbone, weight)  # B has the rows, A the columns
                parts[1 - dim] = _spans(parts[1 - dim], dim, spec)
            a, b = (part.to(backbone.device, backbone.dtype).contiguous() for part in parts)
            return LoraTerm(a, b, term.scale)

        found = lora.named_adapter(layers, "default")
        return {weight: [placed(weight, term) for term in own] for weight, own in found.items()}


def _check_options(config: Any) -> None:
    if config.peft_type != "LORA":
        raise ValueError(f"it is {config.peft_type.value}, and only LoRA runs on the kernels")
    changes = [option for option in _EXTRAS if getattr(config, option, None)]
    changes += ["bias"] * (config.bias != "none")
    changes += ["init_lora_weights"] * (config.init_lora_weights not in _PLAIN_STARTS)
    if changes:
        raise ValueError(
            f"its {changes[0]}={getattr(config, changes[0])!r:.100} changes the base model, which "
            "requests share: load the adapter's folder as the model instead"
        )


def _spans(matrix: Tensor, dim: int, spec: ShardSpec) -> Tensor:
    return torch.cat([matrix.narrow(dim, span.start, len(span)) for span in spec.spans], dim)
