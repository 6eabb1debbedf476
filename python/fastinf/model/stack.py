"""One pass of the transformer stack: its buffers, and the kernels that run over them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastinf.model.batch import Batch
from fastinf.model.kv import KvStore
from fastinf.model.spec import ModelSpec
from fastinf.model.weights import Branch, Layer, Linear, Weights
from fastinf.ops._kernels import Kernels
from fastinf.ops._operands import KvTable


class Shape(NamedTuple):
    """All that a pass's launches depend on. The counts are upper bounds."""

    tokens: int
    sequences: int
    max_rows: int
    cached: bool
    typed: bool = False
    embedded: bool = False


class Pass:
    """`load` fills the input buffers; `launch` is then a pure function of device memory.

    So a recording of `launch` serves every batch that fits the shape, on any cache at any length.
    With a `head`, `output` holds logits; otherwise the last hidden states.
    """

    def __init__(
        self, spec: ModelSpec, weights: Weights, shape: Shape, head: Linear | None, *, reused: bool
    ) -> None:
        self._spec, self._weights, self._shape, self._head = spec, weights, shape, head
        device, tokens = weights.device, shape.tokens

        # One int64 tensor, and so one copy, carries the sequences, the cache table and the tokens.
        self._cache_at = 2 * shape.sequences
        self._tokens_at = self._cache_at + 6 * spec.layers * shape.cached
        self._inputs = torch.empty(self._tokens_at + 4 * tokens, dtype=torch.int64, device=device)
        self.sequences = self._inputs[: self._cache_at].view(torch.int32).view(-1, 4)
        self._cache = self._inputs[self._cache_at : self._tokens_at]
        per_token = self._inputs[self._tokens_at :].view(4, tokens)
        self.ids, self.positions, self._types, self.places = per_token.unbind()
        self._fresh_rows: list[int] = []

        # Idle rows of a reused pass go through the matrix products too, so they start finite.
        allocate = partial(
            torch.zeros if reused else torch.empty, dtype=weights.dtype, device=device
        )
        first = weights.layers[0]
        self._hidden = allocate(tokens, spec.hidden)
        self._qkv = allocate(tokens, len(first.attention.into.weight))
        self._q, self._k, self._v = _split_heads(self._qkv, spec)
        self._attended = allocate(tokens, spec.heads * spec.head_dim)
        self._inner = allocate(tokens, first.mlp.out.weight.shape[1])
        self._update = allocate(tokens, spec.hidden)
        self._embeds = allocate(tokens, _width(weights.project_in, spec, 1))
        self._last = self._hidden
        if weights.project_out:
            self._last = allocate(tokens, _width(weights.project_out, spec, 0))
        self.output = allocate(tokens, len(head.weight)) if head else self._last

        ropes = dict.fromkeys(layer.rope for layer in weights.layers)
        self._angles = {
            rope: rope.frequencies.new_empty(tokens, 2, len(rope.frequencies))
            for rope in ropes
            if rope
        }
        self._stretched = {rope: rope.frequencies.clone() for rope in self._angles if rope.stretch}

    def load(self, batch: Batch, store: KvStore | None, embeds: Tensor | None = None) -> None:
        """`embeds` is [padded tokens, width]. Sequences beyond the batch's are left idle."""
        host = np.zeros(len(self._inputs), np.int64)
        host[: self._cache_at].view(np.int32)[: batch.sequences.size] = batch.sequences.ravel()
        if store:
            host[self._cache_at : self._tokens_at] = store.table().ravel()
        count = len(batch.positions)
        per_token = host[self._tokens_at :].reshape(4, -1)
        for row, values in enumerate((batch.ids, batch.positions, batch.types, batch.places)):
            if values is not None:
                per_token[row, :count] = values
        _upload(self._inputs, host)
        _, rows, cached, _ = batch.sequences.T
        self._fresh_rows = [] if cached.any() else rows.tolist()
        self.stretch(batch.reach)
        if embeds is not None:
            self._embeds[:count] = embeds if batch.places is None else embeds[self.places[:count]]

    def follow(self, store: KvStore) -> None:
        """Points a loaded pass at a store that has moved."""
        _upload(self._cache, store.table().ravel())

    def stretch(self, reach: int) -> None:
        """Sets the rotary frequencies that depend on how far the positions reach."""
        for rope, frequencies in self._stretched.items():
            frequencies.copy_(rope.frequencies_for(reach), non_blocking=True)

    def launch(self, kernels: Kernels, observe: Callable[[Tensor], None] | None = None) -> None:
        """`observe` sees the residual stream before the first layer and after each."""
        weights, shape = self._weights, self._shape
        self._embed(kernels)
        for rope, angles in self._angles.items():
            frequencies = self._stretched.get(rope, rope.frequencies)
            kernels.rotary_table(angles, self.positions, frequencies, rope.scale)
        if observe:
            observe(self._hidden)

        caches = self._cache.view(-1, 6).unbind() if shape.cached else [None] * len(weights.layers)
        aligned = self._spec.head_dim * weights.dtype.itemsize % 16 == 0
        for layer, cache in zip(weights.layers, caches, strict=True):
            table = KvTable(self.sequences, shape.max_rows, cache, aligned, None, self._fresh_rows)
            self._layer(kernels, layer, table)
            if observe:
                observe(self._hidden)
        self._finish(kernels)

    def _embed(self, kernels: Kernels) -> None:
        weights = self._weights
        words, ids, scale = self._embeds, None, 1.0
        if weights.words is not None and not self._shape.embedded:
            words, ids, scale = weights.words, self.ids, self._spec.word_scale
        if weights.project_in:
            if ids is not None:
                kernels.embed(self._embeds, words, ids, scale=scale)
            kernels.linear(self._update, self._embeds, *weights.project_in)
            words, ids, scale = self._update, None, 1.0
        kernels.embed(
            self._hidden,
            words,
            ids,
            scale=scale,
            types=weights.types if self._shape.typed else None,
            type_ids=self._types,
            positions=weights.positions,
            position_ids=self.positions,
        )
        if weights.embedding_norm:
            kernels.norm(self._hidden, self._hidden, weights.embedding_norm)

    def _layer(self, kernels: Kernels, layer: Layer, table: KvTable) -> None:
        spec, rope = self._spec, layer.rope
        self._enter(kernels, layer.attention, self._qkv)
        kernels.attention(
            self._attended,
            self._q,
            self._k,
            self._v,
            table,
            scale=layer.scale,
            causal=spec.causal,
            q_norm=layer.q_norm,
            k_norm=layer.k_norm,
            rotary=self._angles[rope] if rope else None,
            interleaved=bool(rope and rope.interleaved),
            window=layer.window,
            soft_cap=spec.soft_cap,
            slopes=self._weights.slopes,
        )
        if spec.residual == "parallel":
            self._enter(kernels, layer.mlp, self._inner)
            self._leave(kernels, layer.attention, self._attended)
        else:
            self._leave(kernels, layer.attention, self._attended)
            self._enter(kernels, layer.mlp, self._inner)
        self._leave(kernels, layer.mlp, self._inner)

    def _enter(self, kernels: Kernels, branch: Branch, out: Tensor) -> None:
        """From the residual stream into a branch."""
        spec, hidden = self._spec, self._hidden
        if spec.residual == "normed" and branch.norm:
            kernels.norm(hidden, hidden, branch.norm)
        is_mlp = out is self._inner
        kernels.linear(
            out,
            hidden,
            *branch.into,
            norm=branch.norm if spec.residual in ("pre", "parallel") else None,
            activation=spec.activation if is_mlp else None,
            gated=spec.gated and is_mlp,
        )

    def _leave(self, kernels: Kernels, branch: Branch, x: Tensor) -> None:
        """From a branch back into the residual stream."""
        hidden, update = self._hidden, self._update
        if self._spec.residual == "post" and branch.norm:
            # The norm adds the bias and the residual, so a BLAS product needs no epilogue.
            kernels.linear(update, x, branch.out.weight)
            kernels.norm(hidden, update, branch.norm, input_bias=branch.out.bias, residual=hidden)
        elif branch.out_norm:
            kernels.linear(update, x, *branch.out)
            kernels.norm(hidden, update, branch.out_norm, skip=hidden)
        else:
            kernels.linear(hidden, x, *branch.out, residual=hidden)

    def _finish(self, kernels: Kernels) -> None:
        norm = self._weights.final_norm
        if self._weights.project_out:
            kernels.linear(self._last, self._hidden, *self._weights.project_out, norm=norm)
            norm = None
        if self._head:
            kernels.linear(self.output, self._last, *self._head, norm=norm)
        elif norm:
            kernels.norm(self._hidden, self._hidden, norm)


def _split_heads(qkv: Tensor, spec: ModelSpec) -> tuple[Tensor, Tensor, Tensor]:
    group = spec.heads // spec.kv_heads
    if spec.grouped_qkv:
        groups = qkv.view(len(qkv), spec.kv_heads, group + 2, spec.head_dim)
        return groups[:, :, :group], groups[:, :, group], groups[:, :, group + 1]
    heads = qkv.view(len(qkv), -1, spec.head_dim)
    q, k, v = heads.split_with_sizes((spec.heads, spec.kv_heads, spec.kv_heads), 1)
    return q.view(len(qkv), spec.kv_heads, group, spec.head_dim), k, v


def _width(projection: Linear | None, spec: ModelSpec, dim: int) -> int:
    return projection.weight.shape[dim] if projection else spec.hidden


def _upload(target: Tensor, host: np.ndarray) -> None:
    # CUDA stages pageable memory before the call returns, so `host` may go at once.
    target.copy_(torch.from_numpy(host), non_blocking=True)
