"""Follows a policy's paths to fill the stack's containers, and checks that nothing is left over."""

from operator import attrgetter
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fastinf.model.spec import ModelSpec, Unsupported
from fastinf.model.weights import Branch, Layer, Linear, Weights, alibi_slopes, fuse
from fastinf.ops._kernels import DTYPES
from fastinf.ops._operands import Norm
from fastinf.policies.base import Policy

T = TypeVar("T")

# Besides the backbone's own source file, where a module that does what its name says comes from.
_PLAIN_SOURCES = ("torch.nn.modules.", "transformers.activations", "transformers.pytorch_utils")


def bind(policy: Policy, spec: ModelSpec, fused: set[str]) -> Weights:
    """Adds to `fused` the names of the parameters that may have become views."""
    _check_plain(policy.model)
    return _Binder(policy, spec, fused).weights()


def _check_plain(model: nn.Module) -> None:
    sources = (*_PLAIN_SOURCES, *(cls.__module__ for cls in type(model).__mro__))
    for name, module in model.named_modules():
        cls = type(module)
        if not cls.__module__.startswith(sources):
            raise Unsupported(
                f"an adapted, quantised or custom layer ({name} is {cls.__module__}.{cls.__name__})"
            )
    first = next(model.parameters())
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter:
            raise Unsupported(
                f"a quantised or sharded weight ({name} is {type(parameter).__name__})"
            )
        if parameter.dtype not in DTYPES or parameter.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"a {parameter.dtype} weight on {parameter.device} ({name})")
        if (parameter.dtype, parameter.device) != (first.dtype, first.device):
            raise Unsupported(f"weights of several dtypes or on several devices ({name})")


class _Binder:
    def __init__(self, policy: Policy, spec: ModelSpec, fused: set[str]) -> None:
        self._policy, self._spec, self._fused = policy, spec, fused
        self._unclaimed = dict(policy.model.named_parameters())

    def weights(self) -> Weights:
        policy, spec = self._policy, self._spec
        found = len(self._module(policy.layers))
        if found != spec.layers or not found:
            raise Unsupported(f"{found} layers where the config has {spec.layers}")
        positions = self._table(policy.positions)
        layers = tuple(self._layer(index) for index in range(found))
        weights = Weights(
            words=self._table(policy.words),
            types=self._table(policy.types),
            positions=None if positions is None else positions[spec.position_offset :],
            project_in=self._projection(policy.project_in),
            embedding_norm=self._norm(policy.embedding_norm),
            layers=layers,
            final_norm=self._norm(policy.final_norm),
            project_out=self._projection(policy.project_out),
            slopes=alibi_slopes(spec.heads).to(policy.model.device) if spec.alibi else None,
        )
        stock = tuple(f"{path}." for path in policy.stock_modules)
        for name in self._unclaimed:
            if not name.startswith(stock):
                raise Unsupported(f"a parameter that the {policy.family} policy lacks ({name})")
        return weights

    def _layer(self, index: int) -> Layer:
        policy, spec = self._policy, self._spec
        at = f"{policy.layers}.{index}."

        def own(value: T | tuple[T, ...]) -> T:
            return value[index] if isinstance(value, tuple) else value

        scale: float | None = own(spec.scale)
        return Layer(
            attention=Branch(
                self._norm(policy.attention_norm, at),
                self._linear(policy.qkv, at),
                self._linear((policy.attention_out,), at),
                self._norm(policy.attention_out_norm, at),
            ),
            mlp=Branch(
                self._norm(policy.mlp_norm, at),
                self._linear(policy.mlp_in, at),
                self._linear((policy.mlp_out,), at),
                self._norm(policy.mlp_out_norm, at),
            ),
            q_norm=self._norm(policy.q_norm, at),
            k_norm=self._norm(policy.k_norm, at),
            scale=spec.head_dim**-0.5 if scale is None else scale,
            window=own(spec.window),
            rope=own(spec.rope),
        )

    def _module(self, path: str | None, at: str = "") -> Any:
        try:
            return None if path is None else attrgetter(at + path)(self._policy.model)
        except AttributeError:
            raise Unsupported(f"a model without the module {at}{path}") from None

    def _tensor(self, paths: list[str], name: str, *, transposed: bool = False) -> Tensor | None:
        """The fused parameter `name` of some modules; None if they have none."""
        parameters: list[Any] = [getattr(self._module(path), name, None) for path in paths]
        if all(parameter is None for parameter in parameters):
            return None
        if any(parameter is None for parameter in parameters):
            raise Unsupported(f"a {name} on only some of {', '.join(paths)}")
        for path in paths:
            self._unclaimed.pop(f"{path}.{name}", None)
            if transposed or len(paths) > 1:
                self._fused.add(f"{path}.{name}")
        return fuse(parameters, transposed=transposed)

    def _table(self, path: str | None) -> Tensor | None:
        module = self._module(path)
        if path is None or module is None:
            return None
        if module.max_norm is not None:
            raise Unsupported(f"an embedding with max_norm ({path})")
        return self._tensor([path], "weight")

    def _linear(self, paths: tuple[str, ...], at: str = "") -> Linear:
        full = [at + path for path in paths]
        weight = self._tensor(full, "weight", transposed=isinstance(self._module(full[0]), Conv1D))
        if weight is None:
            raise Unsupported(f"a linear layer without a weight ({full[0]})")
        return Linear(weight, self._tensor(full, "bias"))

    def _projection(self, path: str | None) -> Linear | None:
        return None if path is None or self._module(path) is None else self._linear((path,))

    def _norm(self, path: str | None, at: str = "") -> Norm | None:
        if path is None or self._module(path, at) is None:
            return None
        weight, bias = (self._tensor([at + path], name) for name in ("weight", "bias"))
        return Norm(self._spec.norm, weight, bias, self._spec.norm_eps)
