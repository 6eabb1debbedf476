"""What a sublayer launches with: the kernels, the pass's buffers and the residual stream."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastinf.kernels.launch import Kernels
from fastinf.kernels.operands import Activation, KvTable, Norm, StateTable
from fastinf.kernels.workspace import Workspace
from fastinf.model.adapters import TokenAdapters, project
from fastinf.model.spec import ResidualKind, Rope
from fastinf.model.weights import Linear
from fastinf.parallel.group import TPGroup


class Residual(NamedTuple):
    """The norms around a sublayer. `ModelSpec` says where each `kind` puts `norm`."""

    kind: ResidualKind
    norm: Norm | None
    out_norm: Norm | None = None  # applied to the sublayer's output, before that is added
    out_scale: Tensor | None = None  # [hidden]; it and `out_factor` multiply that output
    out_factor: float = 1.0

    @property
    def is_scaled(self) -> bool:
        return self.out_scale is not None or self.out_factor != 1


class Buffers(NamedTuple):
    """[tokens, width] activations by name. Sublayers that ask for the same one share it."""

    workspace: Workspace
    scope: str  # buffers of different scopes never overlap
    tokens: int
    dtype: torch.dtype

    def __call__(self, name: str, width: int) -> Tensor:
        return self.workspace((self.scope, name, width), (self.tokens, width), self.dtype)


@dataclass
class ForwardContext:
    """The state of one pass as it goes through the sublayers."""

    kernels: Kernels
    buffer: Buffers
    hidden: Tensor  # the residual stream, [tokens, hidden size]
    kv_tables: Mapping[Any, list[KvTable]]  # by sublayer; attention launches once for each
    rotary_tables: Mapping[Rope, Tensor]
    tp_group: TPGroup | None
    ids: Tensor
    positions: Tensor
    state_tables: Mapping[object, StateTable]  # by sublayer
    layer_inputs: Tensor | None  # as in `Multimodal`
    adapters: TokenAdapters | None = None
    shared: dict[str, Any] = field(default_factory=dict)  # what sublayers leave for later ones
    _outputs: list[tuple[Residual, Tensor, Linear]] = field(default_factory=list)

    @property
    def is_first_rank(self) -> bool:
        """Whether this rank adds the bias and the residual, which an all-reduce must count once."""
        return self.tp_group is None or self.tp_group.rank == 0

    @property
    def residual_stream(self) -> Tensor:
        """The hidden states between two layers."""
        return self.hidden

    def prologue(self, norm: Norm | None) -> Norm | None:
        """Readies `hidden` to be read through `norm`, and returns the norm still to be applied."""
        return norm

    def linear(self, out: Tensor, x: Tensor, linear: Linear, **options: Any) -> None:
        """Launches a projection with the tokens' adapters. `options` are `Kernels.linear`'s."""

        def allocate(width: int) -> Tensor:
            return self.buffer("lora", width * x.itemsize // self.hidden.itemsize).view(x.dtype)

        project(self.kernels, out, x, linear, self.adapters, allocate, **options)

    def project_input(
        self,
        residual: Residual,
        out: Tensor,
        linear: Linear,
        activation: Activation | None = None,
        *,
        gated: bool = False,
    ) -> None:
        """Writes `linear` of the residual stream to `out`, after any norm that comes first."""
        hidden = self.hidden
        if residual.kind == "normed" and residual.norm:
            self.kernels.norm(hidden, hidden, residual.norm)
        norm = self.prologue(residual.norm) if residual.kind in ("pre", "parallel") else None
        self.linear(out, hidden, linear, norm=norm, activation=activation, gated=gated)

    def project_output(self, residual: Residual, x: Tensor, linear: Linear) -> None:
        """Has `linear` of `x` added to the residual stream, by the next `add_outputs`."""
        self._outputs.append((residual, x, linear))

    def add_outputs(self) -> None:
        """Launches the pending output projections. The plain ones share one all-reduce."""
        kernels, hidden, is_first = self.kernels, self.hidden, self.is_first_rank
        plain = []
        for residual, x, linear in self._outputs:
            unbiased = linear._replace(bias=None)
            post_norm = residual.norm if residual.kind == "post" else None
            if not ((norm := post_norm or residual.out_norm) or residual.is_scaled):
                plain.append((x, linear if is_first else unbiased))
                continue
            update = self.buffer("update", hidden.size(1))
            # A post-norm adds the bias and the residual, so a BLAS product needs no epilogue.
            self.linear(update, x, linear if is_first and not post_norm else unbiased)
            self.all_reduce(update)
            if norm is None:
                by, factor = residual.out_scale, residual.out_factor
                kernels.scale(hidden, update, by=by, factor=factor, addend=hidden)
            elif post_norm:
                kernels.norm(hidden, update, norm, input_bias=linear.bias, residual=hidden)
            else:
                kernels.norm(hidden, update, norm, skip=hidden)
        for index, operands in enumerate(plain):
            self.linear(hidden, *operands, residual=hidden if is_first or index else None)
        if plain:
            self.all_reduce(hidden)
        self._outputs.clear()

    def all_reduce(self, x: Tensor) -> None:
        """Sums `x` across the ranks in place, if there are several."""
        if self.tp_group:
            self.kernels.call(partial(self.tp_group.all_reduce, x))

    def keep_tokens(self, indices: Tensor, buffer: Buffers) -> None:
        """Continues with only the tokens at `indices`, which are gathered into `buffer`."""

        def gather(name: str, x: Tensor) -> Tensor:
            self.kernels.embed(kept := buffer(name, x.size(1)), x, indices)
            return kept

        self._outputs = [
            (residual, gather(f"output {index}", x), linear)
            for index, (residual, x, linear) in enumerate(self._outputs)
        ]
        self.buffer, self.hidden = buffer, gather("hidden", self.hidden)
