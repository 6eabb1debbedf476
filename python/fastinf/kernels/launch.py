"""Launches the kernels on the caller's buffers, at once or into a recording (a CUDA graph)."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastinf.kernels.backends import backend_for
from fastinf.kernels.lora import LoraTable
from fastinf.kernels.operands import (
    Activation,
    AttentionOptions,
    ClampedGate,
    DeltaRuleWeights,
    KvTable,
    Norm,
    StateTable,
)
from fastinf.kernels.sampling import DrawTable
from fastinf.kernels.sdpa import FreshSequences
from fastinf.kernels.weight import ENCODINGS, Encoding, QuantizedMatrix, Weight, encoding_of
from fastinf.kernels.workspace import Workspace

if TYPE_CHECKING:
    from fastinf import _C

DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # in the order of csrc/ops/types.h


class Kernels:
    """Launches kernels from one thread, on one device and the stream current at construction.

    Matrices are 2-D. The structs in csrc/ops say what each op computes and what may alias.
    `backend` replaces the device's default back end, for example with one from `Backend.tuned`.
    Temporaries come from `workspace`. With `libraries`, torch's BLAS and SDPA take the ops at which
    they are faster.
    """

    # Whether a recording that `call` has split still makes a CUDA graph of each part.
    makes_partial_graphs = True

    def __init__(
        self,
        device: torch.device,
        *,
        recording: bool = False,
        backend: _C.Backend | None = None,
        workspace: Workspace | None = None,
        libraries: bool = True,
    ) -> None:
        self._backend = backend or backend_for(device)
        self._recording, self._libraries = recording, libraries
        self._workspace = workspace or Workspace(device)
        self._parts: list[_C.Recording | Callable[[], object]] = []
        self._kept: list[object] = []  # what the kernels reach only through a table of addresses
        allocate = partial(_allocate, device, workspace)
        self._queue = self._backend.queue(stream_handle(device), allocate, recording)

    def norm(
        self,
        out: Tensor,
        x: Tensor,
        norm: Norm,
        *,
        input_bias: Tensor | None = None,
        residual: Tensor | None = None,
        sum: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> None:
        self._queue.norm(out, x, norm, input_bias, residual, sum, skip)

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> None:
        """Writes ``epilogue(norm(x) @ weight.T)``. A 2-D `bias` has a row for each token."""
        if isinstance(weight, QuantizedMatrix) and weight.order is not None:
            if norm is not None:
                x, raw = self._temporary("normed", x), x
                self.norm(x, raw, norm)
            x, raw = self._temporary("gathered", x), x
            self.gather(x, raw, weight.order)
            weight, norm = replace(weight, order=None), None
        if not (self._libraries and self._prefers_blas(x, weight)):
            self._queue.linear(out, x, _native(weight), norm, bias, activation, gated, residual)
            return
        if isinstance(weight, QuantizedMatrix):
            codes, weight = weight, self._workspace("dequantized", weight.shape, x.dtype)
            self.dequantize(weight, codes)
        if norm is not None:
            x, raw = self._temporary("normed", x), x
            self.norm(x, raw, norm)
        # Where BLAS can do the whole epilogue itself, that saves a pass over the products.
        # Each call names its output, which also keeps autocast away.
        plain = activation is None and not gated
        if plain and bias is None and residual is None:
            self.call(partial(torch.mm, x, weight.T, out=out))
        elif plain and bias is None and residual is out:
            self.call(partial(out.addmm_, x, weight.T))
        elif plain and residual is None and bias is not None and _is_bias_of(weight, bias):
            self.call(partial(torch.addmm, bias, x, weight.T, out=out))
        else:
            products = self._workspace("products", (x.size(0), weight.size(0)), x.dtype)
            self.call(partial(torch.mm, x, weight.T, out=products))
            self.epilogue(out, products, bias, activation, gated, residual)

    def epilogue(
        self,
        out: Tensor,
        products: Tensor,
        bias: Tensor | None,
        activation: Activation | None,
        gated: bool,
        residual: Tensor | None,
    ) -> None:
        self._queue.epilogue(out, products, bias, activation, gated, residual)

    def lora(
        self,
        out: Tensor,
        x: Tensor,
        table: LoraTable,
        adapters: Tensor | None = None,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
    ) -> None:
        """Writes `bias` plus each token's low-rank update, as the bias of the `linear` to follow.

        `adapters` has each token's index in the table. Without it, all take the first.
        """
        self._kept.append(table)
        self._queue.lora(out, x, norm, bias, table.terms, table.ranks, adapters)

    def gather(self, out: Tensor, x: Tensor, order: Tensor) -> None:
        """Writes ``x[:, order]``."""
        self._queue.gather(out, x, order)

    def scale(
        self,
        out: Tensor,
        x: Tensor,
        *,
        by: Tensor | None = None,
        factor: float = 1.0,
        addend: Tensor | None = None,
    ) -> None:
        """Writes ``x * by * factor + addend``. `by` is shaped as `x`, or is one row for all."""
        self._queue.scale(out, x, None if by is None else by.expand_as(x), factor, addend)

    def delta_rule(
        self, out: Tensor, x: Tensor, weights: DeltaRuleWeights, table: StateTable
    ) -> None:
        """Runs the gated delta rule, and updates the table's states if it has any.

        A row of `x` holds a token's q, k, v, z, b and a, in this order.
        """
        self._queue.delta_rule(out, x, *weights, *table)

    def quantize(self, out: QuantizedMatrix, x: Tensor) -> None:
        """Fills `out`, on the CPU only. A row that cannot be quantised gets a NaN in its scales."""
        self._queue.quantize(_native(out), x)

    def dequantize(self, out: Tensor, weight: QuantizedMatrix) -> None:
        if "dequantize" in self._backend.disabled:
            self.call(lambda: out.copy_(weight.values(out.dtype)))
        elif isinstance(weight, QuantizedMatrix) and weight.order is not None:
            stored = self._temporary("stored", out)
            self.dequantize(stored, replace(weight, order=None))
            self.gather(out, stored, weight.order.argsort().int())
        else:
            self._queue.dequantize(out, _native(weight))

    def experts(
        self,
        out: Tensor,
        x: Tensor,
        logits: Tensor,
        into: Weight,
        down: Weight,
        *,
        top_k: int,
        renormalize: bool,
        activation: Activation | None,
        clamped_gate: ClampedGate | None = None,
        down_bias: Tensor | None = None,
        scales: Tensor | None = None,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        """Runs an MoE: `into` stacks the experts' gate and up rows, and `down` their down rows."""
        options = (top_k, renormalize, activation, clamped_gate, down_bias, scales)
        self._queue.experts(
            out, x, logits, _native(into), _native(down), *options, shared, shared_gate, residual
        )

    def attention(
        self,
        out: Tensor,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        table: KvTable,
        options: AttentionOptions,
        rotary: Tensor | None = None,
        *,
        gate: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> None:
        """Appends the new keys and values to the table's cache, if it has one, and attends.

        q is [tokens, kv_heads, group, head_dim]; k and v are [tokens, kv_heads, head_dim], or None
        if the cache already holds all ``cached + rows`` keys of each sequence. `rotary` holds each
        token's cosines and sines, as `rotary_table` writes them. The result is multiplied by the
        sigmoid of `gate`, which is shaped as q. A query scale reads the tokens' `positions`.
        """
        scale, causal = options.scale_for(q.size(-1)), options.causal and not table.bidirectional
        keys = keys_out = None
        if k is not None and options.is_plain and self._prefers_sdpa(q, table.fresh):
            keys = self._temporary("keys", k)
            keys_out = keys.flatten(1)
        rows = (out, q, k, v, keys_out, table.sequences, table.max_rows)
        cache = (table.cache, table.cache_aligned, table.cache_int8, table.pages, table.per_token)
        norms = (options.q_norm, options.k_norm, options.v_norm)
        turns = (rotary, options.interleaved, options.query_scale, positions)
        scores = (causal, options.window or 0, scale, options.soft_cap or 0)
        biases = (options.slopes, options.bias, options.sinks, gate)
        self._queue.attention(*(rows + cache + norms + turns + scores + biases))
        if keys is not None and v is not None and table.fresh:
            # The kernel only prepared the keys, and the queries in `out`.
            queries = out.unflatten(1, (-1, q.size(3)))
            self.call(partial(table.fresh.attend, queries, keys, v, gate, scale, causal))

    def rotary_table(
        self,
        table: Tensor,
        positions: Tensor,
        frequencies: Tensor,
        scale: float = 1.0,
        axes: Tensor | None = None,
    ) -> None:
        """Fills [tokens, 2, pairs]. With int32 `axes`, pair p turns by ``positions[axes[p]]``."""
        self._queue.rotary_table(table, positions, frequencies, scale, axes)

    def embed(
        self,
        out: Tensor,
        words: Weight,
        word_ids: Tensor | None,
        *,
        scale: float = 1.0,
        types: Weight | None = None,
        type_ids: Tensor | None = None,
        positions: Weight | None = None,
        position_ids: Tensor | None = None,
    ) -> None:
        added = (_native(types), type_ids, _native(positions), position_ids)
        self._queue.embed(out, _native(words), word_ids, scale, *added)

    def advance(
        self,
        scores: Tensor | None,
        *,
        tokens: Tensor,
        positions: Tensor,
        sequences: Tensor,
        lengths: Tensor,
        history: Tensor,
        step: int,
        stop_ids: Tensor,
        pad_id: int,
    ) -> None:
        self._queue.advance(
            scores, tokens, positions, sequences, lengths, history, step, stop_ids, pad_id
        )

    def sample(self, tokens: Tensor, logits: Tensor, table: DrawTable | None = None) -> None:
        """Writes a token for each draw or, with no table, each row's likeliest token."""
        self._queue.sample(tokens, logits, *(table or (None, None, None, None, 0)))

    def logprobs(
        self,
        out: Tensor,
        top_ids: Tensor,
        logits: Tensor,
        tokens: Tensor,
        rows: Tensor | None = None,
    ) -> None:
        self._queue.logprobs(out, top_ids, logits, rows, tokens)

    def call(self, function: Callable[[], object]) -> None:
        """Runs `function` between two kernels. A recording splits there; each replay calls it."""
        if self._recording:
            self._finish_part(as_graph=self.makes_partial_graphs)
            self._parts.append(function)
        else:
            function()

    def finish(self) -> tuple[list[_C.Recording | Callable[[], object]], list[object]]:
        """Ends a recording. Returns its parts, and what else must last as long as they do."""
        self._finish_part(as_graph=self.makes_partial_graphs or not self._parts)
        return self._parts, self._kept

    def _temporary(self, name: str, like: Tensor) -> Tensor:
        return self._workspace(name, like.shape, like.dtype)

    def _finish_part(self, *, as_graph: bool) -> None:
        dependent = os.environ.get("FASTINF_DEPENDENT_LAUNCH") != "0"
        if part := self._queue.finish(dependent, as_graph):
            self._parts.append(part)

    def _prefers_sdpa(self, q: Tensor, fresh: FreshSequences | None) -> bool:
        return (
            fresh is not None
            and self._libraries
            and q.dtype in DTYPES
            and q.numel() > 0
            and self._backend.prefers_sdpa(DTYPES.index(q.dtype), fresh.rows, q.size(3))
        )

    def _prefers_blas(self, x: Tensor, weight: Weight) -> bool:
        # Operands that do not fit together go to our kernel, whose error names them.
        return (
            x.dtype in DTYPES
            and isinstance(weight, Weight)
            and weight.shape[1:] == x.shape[1:] == (x.size(-1),)
            and prefers_blas(self._backend, x.dtype, encoding_of(weight), x.size(0), *weight.shape)
            and (weight.device, x.stride(1)) == (x.device, 1)
            and (
                isinstance(weight, QuantizedMatrix)
                or (weight.dtype, weight.stride(1)) == (x.dtype, 1)
            )
        )


def prefers_blas(
    backend: _C.Backend, dtype: torch.dtype, encoding: Encoding | None, *sizes: int
) -> bool:
    """Returns whether torch's BLAS beats our kernel for `sizes`: tokens, weight rows, depth."""
    code = 1 + ENCODINGS.index(encoding) if encoding else 0
    return backend.prefers_blas(DTYPES.index(dtype), code, *sizes)


def _native(weight: Weight | None) -> Any:
    if isinstance(weight, QuantizedMatrix):
        if weight.order is not None:
            raise ValueError("only linear and dequantize take a weight with reordered columns")
        return weight.codes, weight.scales, weight.depth, weight.encoding
    return weight


def _is_bias_of(weight: Tensor, bias: Tensor) -> bool:
    expected = (weight.shape[:1], weight.dtype, weight.device)
    return isinstance(bias, Tensor) and (bias.shape, bias.dtype, bias.device) == expected


def stream_handle(device: torch.device) -> int:
    """Returns the device's current stream, without the microseconds that a `Stream` costs."""
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


def _allocate(device: torch.device, workspace: Workspace | None, size: int, zeroed: bool) -> Tensor:
    """Returns an op's scratch memory or, if `zeroed`, its counters."""
    if workspace and not zeroed:
        return workspace("scratch", (size,), torch.uint8)
    return (torch.zeros if zeroed else torch.empty)(size, dtype=torch.uint8, device=device)
