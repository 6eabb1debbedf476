"""One forward pass of a stack: its buffers, and the kernels that run over them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fastinf.kernels.launch import Kernels
from fastinf.kernels.operands import KvTable, Norm
from fastinf.kernels.transfer import upload
from fastinf.kernels.workspace import Workspace
from fastinf.model.batch import Batch
from fastinf.model.cross_kv import CrossInputs
from fastinf.model.inputs import Inputs
from fastinf.model.kv_cache import KvCache
from fastinf.model.layers.base import Sublayer
from fastinf.model.layers.context import Buffers, ForwardContext
from fastinf.model.layers.float32_residual import Float32ResidualContext
from fastinf.model.multimodal import Multimodal, block_table
from fastinf.model.shape import Members, Shape
from fastinf.model.stack import Stack
from fastinf.model.weights import Linear
from fastinf.parallel.group import TPGroup
from fastinf.parallel.sharding import vocabulary_share


class ForwardPass:
    """`load` fills the input buffers, and `launch` then depends on device memory alone.

    So a recording of `launch` serves every batch that fits the shape, on any cache at any length.
    With a `head`, `output` holds logits; otherwise it holds the last hidden states. Idle rows go
    through the matrix products too, so a pass that has any needs a `workspace` that is zeroed.
    """

    def __init__(
        self,
        stack: Stack,
        tp_group: TPGroup | None,
        shape: Shape,
        head: Linear | None,
        workspace: Workspace,
    ) -> None:
        self._stack, self._tp_group, self._shape, self._head = stack, tp_group, shape, head
        self.inputs = Inputs(shape, stack)
        self._cross_inputs = None
        if layers := len(stack.cross_sublayers):
            sizes = (shape.sequences // shape.fan_out, shape.max_rows * shape.fan_out)
            self._cross_inputs = CrossInputs(layers, *sizes, shape.cross_pages, stack.device)

        self._all = self._kept = Buffers(workspace, "all", shape.tokens, stack.dtype)
        if shape.num_logits:
            self._kept = Buffers(workspace, "kept", shape.num_logits, stack.dtype)
        hidden_size, out = stack.spec.hidden, stack.project_out
        into = stack.project_in or stack.project_embeddings
        self._embeds = self._all("embeds", into.weight.shape[1] if into else hidden_size)
        self._last = (
            self._kept("last", len(out.weight)) if out else self._kept("hidden", hidden_size)
        )
        self.output = self._last
        if head:  # decode steps and prompts share this, the largest buffer of most
            ranks = tp_group.size if tp_group else 1
            width = ranks * vocabulary_share(len(head.weight), ranks)
            self._logits = workspace("logits", (self._kept.tokens, width), stack.dtype)
            self.output = self._logits[:, : len(head.weight)]

        self._rotary_tables = {
            rope: workspace(rope, (shape.tokens, 2, len(rope.frequencies)), torch.float32)
            for rope in stack.ropes
        }
        self._stretched = {rope: rope.frequencies.clone() for rope in stack.ropes if rope.stretch}
        self._multimodal = Multimodal()
        self._observe: Callable[[Tensor], None] | None = None

    def load(self, batch: Batch, cache: KvCache | None, members: Sequence[Members]) -> None:
        """Copies a batch to the device. `members` has the sequences of each attention group."""
        self.stretch(batch.max_position)
        self._multimodal, self._observe = batch.multimodal, batch.observe
        if shift := self._stack.position_shift:
            batch = replace(batch, positions=batch.positions + shift)
        self.inputs.load(batch, cache, members)
        if self._cross_inputs:
            assert batch.cross is not None
            self._cross_inputs.load(batch.cross, batch.sequences[:, 1])
        if batch.embeds is not None:
            count = len(batch.positions)
            real = slice(None) if batch.unpad_indices is None else self.inputs.unpad_indices[:count]
            self._embeds[:count] = batch.embeds[real]

    def stretch(self, max_position: int) -> None:
        """Updates the rotary frequencies that depend on the largest position of a pass."""
        for rope, frequencies in self._stretched.items():
            frequencies.copy_(rope.frequencies_for(max_position + 1), non_blocking=True)

    def launch(self, kernels: Kernels) -> None:
        stack, observe = self._stack, self._observe
        hidden = self._all("hidden", stack.spec.hidden)
        self._embed(kernels, hidden)
        self._fill_rotary_tables(kernels)
        ctx = (Float32ResidualContext if stack.float32_residual else ForwardContext)(
            kernels,
            self._all,
            hidden,
            self._kv_tables(),
            self._rotary_tables,
            self._tp_group,
            self.inputs.ids,
            self.inputs.positions,
            self.inputs.state_tables(),
            self._multimodal.layer_inputs,
            self.inputs.adapters(),
        )
        mixing = (sublayer for sublayer in reversed(stack.sublayers) if sublayer.mixes_tokens)
        last_to_mix = next(mixing, stack.sublayers[0])
        for layer in stack.layers:
            if observe:
                observe(ctx.residual_stream)
            for sublayer in layer:
                sublayer.launch(ctx)
                if sublayer is last_to_mix and self._shape.num_logits:
                    ctx.keep_tokens(self.inputs.logits_indices, self._kept)
                    ctx.adapters = self.inputs.adapters(kept=True)
                # Parallel sublayers all read the layer's input, so their outputs wait.
                if sublayer.residual.kind != "parallel" or sublayer is layer[-1]:
                    ctx.add_outputs()
        if observe:
            observe(ctx.residual_stream)
        self._finish(kernels, ctx.hidden, ctx.prologue(stack.final_norm))

    def _fill_rotary_tables(self, kernels: Kernels) -> None:
        by_axis = self._multimodal.axis_positions
        for rope, table in self._rotary_tables.items():
            positions, axes = self.inputs.positions, None
            if by_axis is not None:
                positions, axes = upload(by_axis, table.device), rope.axes
            frequencies = self._stretched.get(rope, rope.frequencies)
            kernels.rotary_table(table, positions, frequencies, rope.scale, axes)

    def _kv_tables(self) -> dict[Sublayer, list[KvTable]]:
        stack, blocks = self._stack, self._multimodal.blocks
        tables = dict(zip(stack.cached_sublayers, self.inputs.kv_tables(), strict=True))
        for own, spec in zip(tables.values(), stack.cache_specs, strict=True):
            if bool(spec.window) in blocks:
                own.append(block_table(blocks[bool(spec.window)], own[0]))
        if self._cross_inputs:
            for index, part in enumerate(stack.cross_sublayers):
                head_bytes = part.head_dim * stack.dtype.itemsize
                table = self._cross_inputs.kv_table(index, head_bytes)
                tables[part] = [table._replace(cache_int8=self._shape.int8_cache)]
        return tables

    def _embed(self, kernels: Kernels, hidden: Tensor) -> None:
        stack, inputs = self._stack, self.inputs
        summed = self._embeds if stack.project_embeddings else hidden
        words, ids, scale = stack.words, None, 1.0
        if words is None or self._shape.embedded:
            words = self._embeds
        else:
            ids, scale = inputs.ids, stack.spec.word_scale
        if stack.project_in:
            if ids is not None:
                kernels.embed(self._embeds, words, ids, scale=scale)
            words, ids, scale = self._all("update", stack.spec.hidden), None, 1.0
            kernels.linear(words, self._embeds, stack.project_in.weight, stack.project_in.bias)
        kernels.embed(
            summed,
            words,
            ids,
            scale=scale,
            types=stack.types if self._shape.typed else None,
            type_ids=inputs.types,
            positions=stack.positions,
            position_ids=inputs.positions,
        )
        if stack.embedding_norm:
            kernels.norm(summed, summed, stack.embedding_norm)
        if projection := stack.project_embeddings:
            kernels.linear(hidden, summed, projection.weight, projection.bias)

    def _finish(self, kernels: Kernels, hidden: Tensor, norm: Norm | None) -> None:
        """Applies the final norm, as the prologue of a projection or the head if there is one."""
        if out := self._stack.project_out:
            kernels.linear(self._last, hidden, out.weight, out.bias, norm=norm)
            norm = None
        if self._head and self._tp_group:
            self._sharded_head(kernels, self._head, norm, self._tp_group)
        elif head := self._head:
            kernels.linear(self.output, self._last, head.weight, head.bias, norm=norm)
        elif norm:
            kernels.norm(hidden, hidden, norm)

    def _sharded_head(
        self, kernels: Kernels, head: Linear, norm: Norm | None, tp_group: TPGroup
    ) -> None:
        """Computes this rank's share of the vocabulary, and gathers the other ranks' shares."""
        logits = self._logits.unflatten(1, (tp_group.size, -1))
        tokens, ranks, share = logits.shape
        rows = slice(tp_group.rank * share, (tp_group.rank + 1) * share)
        weight, bias = head.weight[rows], None if head.bias is None else head.bias[rows]
        part = self._kept("share of logits", share)
        kernels.linear(part[:, : len(weight)], self._last, weight, bias, norm=norm)
        if tokens == 1:
            kernels.call(partial(tp_group.all_gather_into, logits, part))
            return
        by_rank = self._kept("logits by rank", ranks * share).view(ranks, tokens, share)
        kernels.call(partial(tp_group.all_gather_into, by_rank, part))
        kernels.call(partial(logits.copy_, by_rank.transpose(0, 1)))
