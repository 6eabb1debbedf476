"""Cross-attention: a decoder's queries against the keys and values of an encoder's output."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastinf.kernels.launch import Kernels
from fastinf.kernels.operands import AttentionOptions
from fastinf.model.adapters import AdapterSet, TokenAdapters, project
from fastinf.model.layers.base import ColumnParallel, RowParallel, Sharding, Sublayer
from fastinf.model.layers.context import ForwardContext
from fastinf.model.weights import Linear
from fastinf.parallel.sharding import scaled, shard_heads, shifted


@dataclass(frozen=True, eq=False)
class CrossAttention(Sublayer):
    """Projects to queries, attends to a `CrossKvCache`, and projects back: three launches."""

    q_proj: Linear
    kv_proj: Linear  # the keys' rows, then the values'; only `keys_and_values` reads it
    o_proj: Linear
    heads: int
    head_dim: int
    options: AttentionOptions

    def launch(self, ctx: ForwardContext) -> None:
        width = self.heads * self.head_dim
        queries, attended = ctx.buffer("queries", width), ctx.buffer("attended", width)
        ctx.project_input(self.residual, queries, self.q_proj)
        (table,) = ctx.kv_tables[self]
        heads = queries.view(-1, self.heads, 1, self.head_dim)
        ctx.kernels.attention(attended, heads, None, None, table, self.options)
        ctx.project_output(self.residual, attended, self.o_proj)

    def keys_and_values(
        self, kernels: Kernels, states: Tensor, adapters: AdapterSet | None
    ) -> tuple[Tensor, ...]:
        """Returns both as [sources, heads, slots, head_dim], for contiguous encoder `states`.

        The first of `adapters` applies.
        """
        projected = states.new_empty(*states.shape[:2], 2, self.heads, self.head_dim)
        out = projected.flatten(2).flatten(0, 1)
        first = TokenAdapters(adapters) if adapters else None
        project(
            kernels, out, states.flatten(0, 1), self.kv_proj, first, lambda _: torch.empty_like(out)
        )
        # Every step reads all of a head's keys, which is quickest when they lie together.
        return projected.permute(2, 0, 3, 1, 4).contiguous().unbind()

    def shard(self, rank: int, size: int) -> Sharding:
        span = scaled(self._own_heads(rank, size), self.head_dim)
        return [
            ColumnParallel(self.q_proj, [span]),
            ColumnParallel(self.kv_proj, [span, shifted(span, self.heads * self.head_dim)]),
            RowParallel(self.o_proj, [span]),
        ]

    def for_rank(self, rank: int, size: int) -> "CrossAttention":
        return replace(self, heads=len(self._own_heads(rank, size)))

    def _own_heads(self, rank: int, size: int) -> range:
        return shard_heads(self.heads, self.heads, rank, size)[0]
