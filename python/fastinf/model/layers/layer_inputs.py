"""Sublayers that give the layers inputs of their own, beside the residual stream."""

from dataclasses import dataclass

from fastinf.kernels.operands import Activation, Norm
from fastinf.kernels.weight import Weight
from fastinf.model.layers.base import Replicated
from fastinf.model.layers.context import ForwardContext
from fastinf.model.weights import Linear


@dataclass(frozen=True, eq=False)
class AddLayerInput(Replicated):
    """Qwen3-VL's DeepStack: adds part `index` of the layer inputs, if the pass has so many."""

    index: int

    def launch(self, ctx: ForwardContext) -> None:
        hidden, width = ctx.hidden, ctx.hidden.size(1)
        if ctx.layer_inputs is not None and self.index * width < ctx.layer_inputs.size(1):
            own = ctx.layer_inputs.narrow(1, self.index * width, width)
            ctx.kernels.scale(hidden, own, addend=hidden)


@dataclass(frozen=True, eq=False)
class PerLayerEmbedding(Replicated):
    """Makes Gemma 4's layer inputs: a projection of the embeddings, plus each token's own row.

    The rows come from `table`, unless the caller has looked them up.
    """

    table: Weight  # [vocabulary, layers * width]
    table_scale: float
    projection: Linear
    norm: Norm  # over each layer's part
    width: int

    def launch(self, ctx: ForwardContext) -> None:
        kernels, rows = ctx.kernels, ctx.layer_inputs
        inputs = ctx.buffer("layer inputs", len(self.projection.weight))
        if rows is None:
            rows = ctx.buffer("layer embeddings", inputs.size(1))
            kernels.embed(rows, self.table, ctx.ids, scale=self.table_scale)
        ctx.linear(inputs, ctx.hidden, self.projection)
        kernels.scale(inputs, inputs, factor=ctx.hidden.size(1) ** -0.5)
        parts = inputs.view(-1, self.width)
        kernels.norm(parts, parts, self.norm, skip=rows.view(-1, self.width))
        kernels.scale(inputs, inputs, factor=0.5**0.5)
        ctx.layer_inputs = inputs


@dataclass(frozen=True, eq=False)
class PerLayerGate(Replicated):
    """Adds ``out_norm(projection(activation(gate(x)) * input))``, for layer `index`'s input."""

    gate: Linear
    projection: Linear
    activation: Activation | None
    index: int

    def launch(self, ctx: ForwardContext) -> None:
        assert ctx.layer_inputs is not None
        assert self.residual.out_norm
        kernels, hidden, width = ctx.kernels, ctx.hidden, len(self.gate.weight)
        gated, update = ctx.buffer("gated", width), ctx.buffer("update", hidden.size(1))
        ctx.linear(gated, hidden, self.gate, activation=self.activation)
        kernels.scale(gated, gated, by=ctx.layer_inputs.narrow(1, self.index * width, width))
        ctx.linear(update, gated, self.projection)
        kernels.norm(hidden, update, self.residual.out_norm, skip=hidden)
