"""Notices, in microseconds, what a user has done to a model since the last call.

Most calls end at a native fingerprint, which says that nothing has been touched. Only after a touch
does the guard ask whether it matters, on flat lists that `map` checks without running any Python.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter, getitem, is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig

from fastinf.errors import Unsupported
from fastinf.hf.fingerprint import Fingerprint, has_fingerprint, nested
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


class _Survey(NamedTuple):
    """What holds of a backbone for as long as the fingerprint matches."""

    fingerprint: Fingerprint
    is_training: bool
    # The backbone's own hooks and wrappers run around the fused forward as around any other.
    has_wrapped_layer: bool
    hooked_layers: list[dict[str, Any]]  # their `vars`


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
        self._forwards = _Entries()
        for base in {base for cls in set(self._classes) for base in cls.__mro__}:
            self._forwards.add(vars(base), vars(base).keys() & {"forward"})
        self._table_sizes = list(map(len, self._tables))
        self._plain.values = _copied(self._plain.values)

        objects = list({id(value): value for value in self._objects.values}.values())
        self._configs = [vars(value) for value in objects if isinstance(value, PreTrainedConfig)]
        self._options = _copied(self._configs)
        self._note_tensors([value for value in objects if isinstance(value, Tensor)])
        self._survey = self._take_survey()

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
        self._opaque = [tensor for tensor in tensors if not has_fingerprint(tensor)]
        self._addresses = self._read_addresses()
        self._layouts, self._opaque_layouts = _read_layouts(tensors), _read_layouts(self._opaque)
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
            if not self._survey.fingerprint.matches():
                survey = self._take_survey()  # first, so that it hides no other thread's change
                if not self._has_same_structure():
                    return True
                self._survey = survey
            return not (
                all(map(is_, self._forwards.read(), self._forwards.values))
                and (not self._opaque or _read_layouts(self._opaque) == self._opaque_layouts)
                and [buffer._version for buffer in self._counted] == self._versions
                and all(map(Tensor.equal, self._compared, self._contents))
            )
        except (AttributeError, KeyError, RuntimeError, ValueError):
            return True  # an entry is gone, or has become an array

    def check(self) -> None:
        """Raises if training, gradients, hooks or wrappers would make stock do more than this.

        It speaks of the model as the constructor or `changed` last saw it.
        """
        survey = self._survey
        if survey.is_training:
            raise Unsupported("training mode (call model.eval())")
        if torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), self._weights)):
            raise Unsupported("gradients (call the model under torch.no_grad())")
        if survey.has_wrapped_layer:
            raise Unsupported("a layer with a wrapped forward, as from device_map or offloading")
        check_hooks(survey.hooked_layers)

    def _take_survey(self) -> _Survey:
        """Fingerprints all that `_has_same_structure` and `check` read."""
        inner, opaque = self._attributes[1:], set(map(id, self._opaque))
        hooks = [table(attributes) for attributes in inner for table in _HOOK_TABLES]
        objects = [*self._modules, *self._attributes, *self._tables, *hooks]
        objects += [*nested([*self._plain.read(), *self._configs]), *map(vars, self._quantized)]
        tensors = [tensor for tensor in self._tensors if id(tensor) not in opaque]
        return _Survey(
            Fingerprint(objects, tensors + [weight.codes for weight in self._quantized]),
            any(map(itemgetter("training"), self._attributes)),
            any("forward" in attributes for attributes in inner),
            [attributes for attributes in inner if any(t(attributes) for t in _HOOK_TABLES)],
        )

    def _has_same_structure(self) -> bool:
        return (
            all(map(is_, self._objects.read(), self._objects.values))
            and list(self._plain.read()) == self._plain.values
            and list(map(len, self._tables)) == self._table_sizes
            and list(map(type, self._modules)) == self._classes
            and self._configs == self._options
            and self._has_same_shadows()
            and self._read_addresses() == self._addresses
            and _read_layouts(self._tensors) == self._layouts
        )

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


def _read_layouts(tensors: list[Tensor]) -> list[list[object]]:
    with _without_modes():
        return [list(map(read, tensors)) for read in _LAYOUT]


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
