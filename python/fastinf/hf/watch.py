"""Notices, in microseconds, what a user has done to a model since the last call."""

from collections.abc import Iterable, Mapping
from itertools import chain, repeat
from operator import contains, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fastinf.model.parameters import QuantizedWeight
from fastinf.model.spec import Unsupported


class Watch:
    """Flat lists of a backbone's parts, which `map` checks without running any Python."""

    def __init__(self, backbone: nn.Module) -> None:
        modules = list(backbone.modules())
        self._parameters: list[Tensor] = [
            weight.codes if isinstance(weight, QuantizedWeight) else weight
            for weight in backbone.parameters()
        ]
        self._addresses = self._read_addresses()
        # A module with neither children nor parameters is not one that gets any later.
        tables = (table for module in modules for table in (module._modules, module._parameters))
        self._values = [table.values() for table in tables if table]
        self._parts = list(chain.from_iterable(self._values))
        self._config: dict[str, Any] = vars(backbone.config)
        self._options = dict(self._config)

        # The backbone's own hooks and wrappers run around the fused forward as around any other.
        self._backbone = backbone
        self._attributes = [vars(module) for module in modules[1:]]
        self._hooks = hook_tables(modules[1:])

    def changed(self) -> bool:
        """Whether a module, a parameter, its memory or a config option is not what it was."""
        parts = list(chain.from_iterable(self._values))
        return (
            len(parts) != len(self._parts)
            or not all(map(is_, parts, self._parts))
            or self._read_addresses() != self._addresses
            or self._config != self._options
        )

    def check(self) -> None:
        """Raises if, for now, the stock modules would do more than the kernels."""
        if self._backbone.training or any(map(itemgetter("training"), self._attributes)):
            raise Unsupported("training mode (call model.eval())")
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in self._parameters):
            raise Unsupported("gradients (call the model under torch.no_grad())")
        if any(map(contains, self._attributes, repeat("forward"))):
            raise Unsupported("a layer with a wrapped forward, as from device_map or offloading")
        if has_hooks(self._hooks):
            raise Unsupported("forward hooks")

    def _read_addresses(self) -> list[int] | None:
        try:
            return list(map(Tensor.data_ptr, self._parameters))
        except RuntimeError:  # a tensor subclass with no memory of its own
            return None


def hook_tables(modules: Iterable[nn.Module]) -> list[Mapping[int, Any]]:
    tables: list[Mapping[int, Any]] = [
        torch_module._global_forward_hooks,
        torch_module._global_forward_pre_hooks,
    ]
    for module in modules:
        tables += (module._forward_hooks, module._forward_pre_hooks)
    return tables


def has_hooks(tables: list[Mapping[int, Any]]) -> bool:
    # One call for hidden states leaves transformers' own hooks behind for good, idle.
    return any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
        for table in filter(None, tables)
        for hook in table.values()
    )


def check_modes(device: torch.device) -> None:
    """Raises under a torch mode that must see, or would change, each op."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        raise Unsupported("autocast")
    if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        raise Unsupported("tracing or a torch.func transform")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise Unsupported("a CUDA graph capture by torch")
