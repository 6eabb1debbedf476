"""Builds a `Stack` from the modules that a policy names, and checks that none is left over."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fastinf.errors import Unsupported
from fastinf.kernels.launch import DTYPES
from fastinf.kernels.operands import Norm
from fastinf.kernels.weight import Weight
from fastinf.model.layers.base import Sublayer
from fastinf.model.layers.context import Residual
from fastinf.model.spec import ModelSpec
from fastinf.model.stack import Stack
from fastinf.model.weights import Linear, are_encoded_alike, fuse, fuse_weights
from fastinf.policies.base import Policy, is_patched
from fastinf.policies.lora import base_layer, base_parameters, check_plain, is_lora
from fastinf.quant.parameters import QuantizedWeight

# Besides the backbone's own source file, where a module that does what its name says comes from.
_PLAIN_SOURCES = ("torch.nn.modules.", "transformers.activations", "transformers.pytorch_utils")


def bind(policy: Policy, spec: ModelSpec, fused: set[str]) -> Stack:
    """Fuses a backbone's parameters in place, and returns the stack that reads them.

    The names of the parameters that may have become views are added to `fused`, even on an error.
    """
    first = next(policy.model.parameters())
    in_float32 = tuple(f".{path}.weight" for path in policy.float32_outputs)
    for name, parameter in base_parameters(policy.model).items():
        if parameter.dtype not in DTYPES or parameter.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"a {parameter.dtype} weight on {parameter.device} ({name})")
        dtype = torch.float32 if name.endswith(in_float32) else first.dtype
        if (parameter.dtype, parameter.device) != (dtype, first.device):
            raise Unsupported(f"weights of several dtypes or on several devices ({name})")
    return Binder(policy, spec, fused).stack()


def survey(policy: Policy) -> list[Sublayer]:
    """Returns a backbone's sublayers with the names and shapes of their weights, but no values."""
    return [part for layer in _Surveyor(policy, policy.spec(), set()).layers() for part in layer]


def check_modules(model: nn.Module) -> None:
    """Raises `Unsupported` if a module or a parameter is of a class that may compute anything."""
    sources = (*_PLAIN_SOURCES, *(cls.__module__ for cls in type(model).__mro__))
    for name, module in model.named_modules():
        cls = type(module)
        if is_lora(module):
            check_plain(name, module)
        elif not cls.__module__.startswith(sources):
            raise Unsupported(
                f"an adapted, quantised or custom layer ({name} is {cls.__module__}.{cls.__name__})"
            )
        if is_patched(module):
            raise Unsupported(f"a class whose forward is patched ({cls.__name__})")
    for name, parameter in model.named_parameters():
        if type(parameter) not in (nn.Parameter, QuantizedWeight):
            raise Unsupported(
                f"a quantised or sharded weight ({name} is {type(parameter).__name__})"
            )


def module_and_leaf(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Returns the module that owns the named parameter or buffer, and its name in that module."""
    path, _, leaf = name.rpartition(".")
    return model.get_submodule(path), leaf


def is_transposed(model: nn.Module, name: str) -> bool:
    """Whether the named parameter is [in, out], as GPT-2's are, or a stack of such experts."""
    module, leaf = module_and_leaf(model, name)
    if getattr(module, "is_transposed", False):
        return leaf.endswith("_proj")
    return leaf == "weight" and isinstance(base_layer(module), Conv1D)


class Binder:
    """Turns paths into weights. While a layer is built, paths start from that layer's module."""

    def __init__(self, policy: Policy, spec: ModelSpec, fused: set[str]) -> None:
        first = next(policy.model.parameters())
        self.spec, self.dtype, self.device = spec, first.dtype, first.device
        self.layer = 0  # the index of the layer that is being built
        self._policy, self._fused, self._prefix = policy, fused, ""
        self._parameters = base_parameters(policy.model, remove_duplicate=False)
        self._unclaimed = base_parameters(policy.model)
        self._groups: dict[int, list[int]] = {}  # by id: the parameters that one is fused with

    def has(self, name: str) -> bool:
        """Whether there is a parameter of this name."""
        return self._prefix + name in self._parameters

    @contextmanager
    def from_backbone(self) -> Iterator[None]:
        """Makes paths start from the backbone within a block."""
        prefix, self._prefix = self._prefix, ""
        yield
        self._prefix = prefix

    def parameter(self, name: str) -> Tensor:
        """Returns a small parameter as it is. It is never quantised or sharded."""
        (found,) = self._claim((self._prefix + name,), moves=False)
        if not found.is_contiguous():
            raise Unsupported(f"a weight that is not contiguous ({self._prefix}{name})")
        return found.data

    def matrix(self, *names: str) -> Linear:
        """Returns these parameters' rows as one matrix with no bias. Stacks are flattened."""
        full = tuple(self._prefix + name for name in names)
        weight, parts = self._weight(full), self._find(full)
        sizes = tuple(part.numel() // max(weight.shape[1], 1) for part in parts)
        return Linear(weight, None, full, sizes)

    def linear(self, *paths: str) -> Linear:
        """Returns these linear modules as one projection, with their outputs in this order."""
        bias = self._vector(paths, "bias")  # first, as its error names a module that is missing
        return self.matrix(*(f"{path}.weight" for path in paths))._replace(bias=bias)

    def norm(self, path: str | None) -> Norm | None:
        """Returns a norm module as the spec's kind of norm, or None if there is none."""
        if path is None or isinstance(self._module(path), nn.Identity | None):
            return None
        return self.required_norm(path)

    def required_norm(self, path: str) -> Norm:
        """Returns a norm module, or a list of them, one for each head, as the spec's kind."""
        heads = len(found) if isinstance(found := self._module(path), nn.ModuleList) else 0
        paths = tuple(f"{path}.{head}" for head in range(heads)) or (path,)
        parts = [self._vector(paths, name) for name in ("weight", "bias")]
        if heads:
            parts = [
                part if part is None else part.view(heads, len(part) // heads) for part in parts
            ]
        return Norm(self.spec.norm, parts[0], parts[1], self.spec.norm_eps)

    def residual(
        self, norm: str | None, out_norm: str | None = None, out_scale: str | None = None
    ) -> Residual:
        """Returns a sublayer's norms, placed as the spec says, and any scale of its output."""
        spec, scale = self.spec, self.parameter(out_scale) if out_scale else None
        found = Residual(
            spec.residual, self.norm(norm), self.norm(out_norm), scale, spec.residual_scale
        )
        if found.is_scaled and (found.out_norm or spec.residual == "post" or spec.top_k):
            raise Unsupported("a scale on an output that is also normalised, or is of experts")
        return found

    def layers(self) -> tuple[tuple[Sublayer, ...], ...]:
        """Returns the sublayers that the policy lists for each layer."""
        policy, layers = self._policy, []
        found = len(self._module(policy.layers))
        if found != self.spec.layers or not found:
            raise Unsupported(f"{found} layers where the config has {self.spec.layers}")
        for self.layer in range(found):
            self._prefix = f"{policy.layers}.{self.layer}."
            layers.append(tuple(policy.sublayers(self)))
        self._prefix = ""
        return tuple(layers)

    def stack(self) -> Stack:
        """Returns the whole stack, or raises if it leaves a parameter unaccounted for."""
        policy, spec = self._policy, self.spec
        positions, shift = self._table(policy.positions), spec.position_offset
        if positions is None or spec.rope:  # rotary angles need the positions unshifted
            positions, shift = None if positions is None else positions[shift:], 0
        stack = Stack(
            spec,
            self.layers(),
            self.dtype,
            self.device,
            words=self._table(policy.words),
            types=self._table(policy.types),
            positions=positions,
            position_shift=shift,
            project_in=self._projection(policy.project_in),
            embedding_norm=self.norm(policy.embedding_norm),
            project_embeddings=self._projection(policy.project_embeddings),
            final_norm=self.norm(policy.final_norm),
            project_out=self._projection(policy.project_out),
            float32_residual=bool(policy.float32_outputs),
        )
        stock = tuple(f"{path}." for path in policy.stock_modules)
        for name in self._unclaimed:
            if not name.startswith(stock):
                raise Unsupported(f"a parameter that the {policy.family} policy lacks ({name})")
        return stack

    def _table(self, path: str | None) -> Weight | None:
        if path is None or (module := self._module(path)) is None:
            return None
        if module.max_norm is not None:
            raise Unsupported(f"an embedding with max_norm ({path})")
        return self.matrix(f"{path}.weight").weight

    def _projection(self, path: str | None) -> Linear | None:
        return None if path is None or self._module(path) is None else self.linear(path)

    def _module(self, path: str) -> Any:
        try:
            return attrgetter(self._prefix + path)(self._policy.model)
        except AttributeError:
            raise Unsupported(f"a model without the module {self._prefix}{path}") from None

    def _vector(self, paths: tuple[str, ...], leaf: str) -> Tensor | None:
        """Fuses these modules' `leaf`, with zeros for a linear module that alone lacks it."""
        present = [path for path in paths if getattr(self._module(path), leaf, None) is not None]
        if not present:
            return None
        names = tuple(f"{self._prefix}{path}.{leaf}" for path in present)
        parts = dict(zip(present, self._claim(names, moves=len(paths) > 1), strict=True))
        with torch.inference_mode(parts[present[0]].is_inference()):
            zeros = parts[present[0]].new_zeros
            return fuse([parts[p] if p in parts else zeros(self._rows(p)) for p in paths])

    def _rows(self, path: str) -> int:
        return len(self._module(path).weight)

    def _weight(self, names: tuple[str, ...]) -> Weight:
        transposed = names[0] in self._parameters and is_transposed(self._policy.model, names[0])
        parameters = self._claim(names, moves=transposed or len(names) > 1)
        if not are_encoded_alike(parameters):
            raise Unsupported(f"weights that are not quantised alike ({', '.join(names)})")
        return fuse_weights(parameters, transposed=transposed)

    def _find(self, names: tuple[str, ...]) -> list[nn.Parameter]:
        missing = [name for name in names if name not in self._parameters]
        if len(missing) == len(names):
            raise Unsupported(f"a model without the weight {names[0]}")
        if missing:
            raise Unsupported(f"only some of {', '.join(names)}")
        return [self._parameters[name] for name in names]

    def _claim(self, names: tuple[str, ...], *, moves: bool) -> list[nn.Parameter]:
        """Returns the parameters and counts them as used. `moves` if they are to become views."""
        parameters = self._find(names)
        group = list(map(id, parameters))
        for name, key in zip(names, group, strict=True):
            self._unclaimed.pop(name, None)
            # A parameter can be a view of only one fused tensor; any other would go stale.
            if moves and (
                self._groups.setdefault(key, group) != group
                or group.count(key) > 1
                or key in self._aliased
            ):
                raise Unsupported(f"a tied weight that would have to move ({name})")
        self._fused.update(names if moves else ())
        return parameters

    @cached_property
    def _aliased(self) -> set[int]:
        """The ids of distinct parameters that share their memory, before any is fused."""
        addresses = {
            id(weight): (weight.codes if isinstance(weight, QuantizedWeight) else weight).data_ptr()
            for weight in self._parameters.values()
        }
        holders = Counter(addresses.values())
        return {key for key, address in addresses.items() if holders[address] > 1}


class _Surveyor(Binder):
    """A binder that leaves the parameters alone, and gives meta tensors of the fused shapes."""

    def _vector(self, paths: tuple[str, ...], leaf: str) -> Tensor | None:
        found = any(self.has(f"{path}.{leaf}") for path in paths)
        return torch.empty(0, device="meta") if found else None

    def _weight(self, names: tuple[str, ...]) -> Weight:
        parts = self._find(names)
        depth = parts[0].shape[-2 if is_transposed(self._policy.model, names[0]) else -1]
        rows = sum(part.numel() for part in parts) // max(depth, 1)
        return torch.empty(rows, depth, device="meta")
