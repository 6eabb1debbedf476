"""Notices, in microseconds, what a user has done to a model since the last call.

Everything is kept in flat lists, which `map` checks without running any Python.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, repeat
from operator import attrgetter, contains, getitem, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig

from fastinf.errors import Unsupported
from fastinf.policies.blueprint import settings_of, shadows_of
from fastinf.policies.lora import SWITCHES, is_lora
from fastinf.policies.rope import rewritten_by_stock
from fastinf.quant.parameters import QuantizedWeight

_CONTAINERS = (list, tuple, set, dict)
_PLAIN = (int, float, str, type(None), *_CONTAINERS)
_LAYOUT: list[Callable[[Tensor], object]] = [Tensor.size, Tensor.stride, attrgetter("dtype")]
_HOOK_TABLES = [itemgetter("_forward_hooks"), itemgetter("_forward_pre_hooks")]

# A mode such as `torch.set_default_device` would run Python for every read of a tensor's layout.
_without_modes = torch._C.DisableTorchFunction

# Larger buffers are tables, which would take too long to compare at every call.
_MAX_COMPARED_BYTES = 1 << 16


class _Entries:
    """Entries of several dicts, and the values that they had."""

    def __init__(self) -> None:
        self._tables: list[Mapping[str, Any]] = []
        self._keys: list[str] = []
        self.values: list[Any] = []

    def add(self, table: Mapping[str, Any], keys: Iterable[str]) -> None:
        for key in keys:
            self._tables.append(table)
            self._keys.append(key)
            self.values.append(table[key])

    def read(self) -> Iterator[Any]:
        return map(getitem, self._tables, self._keys)


class ModelGuard:
    """A snapshot of a backbone: its modules, their classes and settings, tensors and configs."""

    def __init__(self, backbone: nn.Module) -> None:
        self._modules = list(backbone.modules())
        self._classes = list(map(type, self._modules))
        self._attributes = list(map(vars, self._modules))
        self._attribute_counts = list(map(len, self._attributes))
        self._shadows = list(map(shadows_of, self._modules))

        self._objects, self._plain = _Entries(), _Entries()  # by identity, and by equality
        self._tables: list[Mapping[str, Any]] = []
        for module in self._modules:
            self._note_module(module)
        for base in {base for cls in set(self._classes) for base in cls.__mro__}:
            self._objects.add(vars(base), vars(base).keys() & {"forward"})
        self._table_sizes = list(map(len, self._tables))
        self._plain.values = _copied(self._plain.values)

        objects = list({id(value): value for value in self._objects.values}.values())
        self._configs = [vars(value) for value in objects if isinstance(value, PreTrainedConfig)]
        self._options = _copied(self._configs)
        self._note_tensors([value for value in objects if isinstance(value, Tensor)])

    def _note_module(self, module: nn.Module) -> None:
        attributes, ignored = vars(module), rewritten_by_stock(module)
        if is_lora(module):  # `LiveAdapters` follows these, with no new self-check
            ignored = {*ignored, *SWITCHES}
        for name, value in settings_of(module).items():
            if name not in ignored:
                entries = self._plain if isinstance(value, _PLAIN) else self._objects
                entries.add(attributes, [name])
        for name in ("_modules", "_parameters", "_buffers"):
            if table := attributes[name]:  # stock would not use what an empty one gets later
                self._tables.append(table)
                self._objects.add(attributes, [name])
                self._objects.add(table, table.keys() - ignored)

    def _note_tensors(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._quantized = [tensor for tensor in tensors if isinstance(tensor, QuantizedWeight)]
        self._dense = [tensor for tensor in tensors if not isinstance(tensor, QuantizedWeight)]
        self._weights = [tensor for tensor in self._dense if isinstance(tensor, nn.Parameter)]
        self._addresses = self._read_addresses()
        self._layouts = self._read_layouts()
        # Kernels read weights in place, but only a copy of a buffer, if anything. A write through
        # `.data` is not counted, so values are compared too where that waits for no GPU.
        owned = {id(buffer) for module in self._modules for buffer in module._buffers.values()}
        buffers = [tensor for tensor in self._tensors if id(tensor) in owned and not tensor.is_meta]
        self._counted = [buffer for buffer in buffers if not buffer.is_inference()]
        self._versions = [buffer._version for buffer in self._counted]
        self._compared = list(filter(_is_comparable, buffers))
        self._contents = [buffer.detach().clone() for buffer in self._compared]

    def changed(self) -> bool:
        """Whether the model differs from the snapshot in anything but its weights' values."""
        try:
            return not (
                all(map(is_, self._objects.read(), self._objects.values))
                and list(self._plain.read()) == self._plain.values
                and list(map(len, self._tables)) == self._table_sizes
                and list(map(type, self._modules)) == self._classes
                and self._configs == self._options
                and self._has_same_shadows()
                and not self.has_moved()
                and self._read_layouts() == self._layouts
                and [buffer._version for buffer in self._counted] == self._versions
                and all(map(Tensor.equal, self._compared, self._contents))
            )
        except (KeyError, RuntimeError, ValueError):  # an entry is gone, or has become an array
            return True

    def has_moved(self) -> bool:
        """Whether a tensor's memory is elsewhere, so that a kernel might read freed memory."""
        return self._read_addresses() != self._addresses

    def check(self) -> None:
        """Raises if training, gradients, hooks or wrappers would make stock do more than this."""
        if any(map(itemgetter("training"), self._attributes)):
            raise Unsupported("training mode (call model.eval())")
        if torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), self._weights)):
            raise Unsupported("gradients (call the model under torch.no_grad())")
        # The backbone's own hooks and wrappers run around the fused forward as around any other.
        inner = self._attributes[1:]
        if any(map(contains, inner, repeat("forward"))):
            raise Unsupported("a layer with a wrapped forward, as from device_map or offloading")
        check_hooks(inner)

    def _has_same_shadows(self) -> bool:
        counts = list(map(len, self._attributes))
        if counts != self._attribute_counts:
            if list(map(shadows_of, self._modules)) != self._shadows:
                return False
            self._attribute_counts = counts
        return True

    def _read_addresses(self) -> list[int] | None:
        try:
            codes = map(attrgetter("codes"), self._quantized)
            with _without_modes():
                return list(map(Tensor.data_ptr, chain(self._dense, codes)))
        except (AttributeError, RuntimeError):  # a tensor subclass with no memory of its own
            return None

    def _read_layouts(self) -> list[list[object]]:
        with _without_modes():
            return [list(map(read, self._tensors)) for read in _LAYOUT]


def _is_comparable(buffer: Tensor) -> bool:
    is_small = type(buffer) is Tensor and buffer.is_cpu and buffer.nbytes <= _MAX_COMPARED_BYTES
    return is_small and not buffer.isnan().any()


def _copied(value: Any) -> Any:
    """Copies nested containers, and shares what they hold."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in _CONTAINERS else value


def check_hooks(attributes: list[dict[str, Any]]) -> None:
    """Raises if a forward hook would act on one of the modules whose `vars` these are."""
    tables = chain(
        (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks),
        *(map(table, attributes) for table in _HOOK_TABLES),
    )
    for table in filter(None, tables):
        for hook in table.values():
            source = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
            if source == ("transformers.modeling_utils", "make_inputs_require_grads"):
                if torch.is_grad_enabled():  # gradient checkpointing leaves this hook
                    raise Unsupported("gradients (call the model under torch.no_grad())")
            # One call for hidden states leaves transformers' own hooks behind for good, idle.
            elif source[0] != "transformers.utils.output_capturing":
                raise Unsupported("forward hooks")


def check_modes(device: torch.device) -> None:
    """Raises under a torch mode that must see, or would change, each op."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        raise Unsupported("autocast")
    check_tracing()
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise Unsupported("a CUDA graph capture by torch")


def check_tracing() -> None:
    """Raises under a tracer, which would record even the guard's reads."""
    in_make_fx = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    if torch.jit.is_tracing() or in_make_fx or torch._C._are_functorch_transforms_active():
        raise Unsupported("tracing or a torch.func transform")
