"""A transformer as the kernels run it: embeddings, layers of sublayers, and a final norm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fastinf.kernels.operands import Norm
from fastinf.kernels.weight import Weight
from fastinf.model.adapters import Adapter, AdapterSet
from fastinf.model.kv_cache import KvCacheSpec, page_groups
from fastinf.model.layers.attention import Attention
from fastinf.model.layers.base import Sublayer
from fastinf.model.layers.cross_attention import CrossAttention
from fastinf.model.recurrent_state import StateSpec
from fastinf.model.spec import ModelSpec, Rope
from fastinf.model.weights import Linear


@dataclass(frozen=True)
class Stack:
    """A model's weights and options. Its tensors are the user's parameters, not copies."""

    spec: ModelSpec  # of the whole model, even where the sublayers are one rank's
    layers: tuple[tuple[Sublayer, ...], ...]
    dtype: torch.dtype
    device: torch.device
    words: Weight | None = None  # None where every input arrives embedded
    types: Weight | None = None
    positions: Weight | None = None
    position_shift: int = 0  # the row that holds position 0; OPT's padding is at -1
    project_in: Linear | None = None
    embedding_norm: Norm | None = None
    project_embeddings: Linear | None = None
    final_norm: Norm | None = None
    project_out: Linear | None = None
    float32_residual: bool = False  # some output projections are float32, and so is their sum

    @property
    def max_positions(self) -> int | None:
        """How many positions from 0 on have a learned embedding; None if there is no such table."""
        return None if self.positions is None else len(self.positions) - self.position_shift

    @cached_property
    def sublayers(self) -> list[Sublayer]:
        return [sublayer for layer in self.layers for sublayer in layer]

    @cached_property
    def cached_sublayers(self) -> list[Sublayer]:
        """The sublayers that have a KV cache, in the order of the cache's layers."""
        return [sublayer for sublayer in self.sublayers if sublayer.cache_spec]

    @cached_property
    def cross_sublayers(self) -> list[CrossAttention]:
        """The sublayers that read an encoder's output, in the order of a `CrossKvCache`."""
        return [sublayer for sublayer in self.sublayers if isinstance(sublayer, CrossAttention)]

    @cached_property
    def cache_specs(self) -> list[KvCacheSpec]:
        return [spec for sublayer in self.sublayers if (spec := sublayer.cache_spec)]

    @cached_property
    def recurrent_sublayers(self) -> list[Sublayer]:
        """The sublayers that have a recurrent state, in the order of `RecurrentStates`."""
        return [sublayer for sublayer in self.sublayers if sublayer.state_spec]

    @cached_property
    def state_specs(self) -> list[StateSpec]:
        return [spec for sublayer in self.sublayers if (spec := sublayer.state_spec)]

    @cached_property
    def page_groups(self) -> list[list[int]]:
        """The cache's layers that share each page table, where the cache is paged."""
        return page_groups(self.cache_specs)

    @cached_property
    def ropes(self) -> list[Rope]:
        """The distinct rotary embeddings. A pass computes a table of angles for each."""
        used = (sublayer.rope for sublayer in self.sublayers if isinstance(sublayer, Attention))
        return list(dict.fromkeys(filter(None, used)))

    @cached_property
    def projections(self) -> list[Linear]:
        return [linear for sublayer in self.sublayers for linear in sublayer.projections()]

    @cached_property
    def distinct_weights(self) -> list[Weight]:
        """One of each shape, of the matrices that go through `Kernels.linear`."""
        return [*{w.shape: w for part in self.sublayers for w in part.linear_weights()}.values()]

    @property
    def activation_bytes(self) -> int:
        """About how much memory a token takes in a pass: each product's input and output."""
        return self.dtype.itemsize * sum(sum(weight.shape) for weight in self.distinct_weights)

    def adapter_set(self, adapters: Sequence[Adapter]) -> AdapterSet | None:
        """Returns the adapters' tables for this stack, or None if they adapt nothing."""
        # Some projections of a float32 residual stream could not read 16-bit matrices.
        dtype = torch.float32 if self.float32_residual else self.dtype
        return AdapterSet(adapters, self.projections, dtype) if any(adapters) else None

    def for_rank(self, rank: int, size: int) -> "Stack":
        """Returns the stack of one tensor-parallel rank, whose weights are sharded already."""
        layers = (tuple(part.for_rank(rank, size) for part in layer) for layer in self.layers)
        return replace(self, layers=tuple(layers))
