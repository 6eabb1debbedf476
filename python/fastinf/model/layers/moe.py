"""A mixture of experts in the place of an MLP."""

from dataclasses import dataclass

from fastinf.kernels.operands import Activation
from fastinf.kernels.weight import Weight
from fastinf.model.layers.base import Sharding, Sublayer
from fastinf.model.layers.context import ForwardContext
from fastinf.model.layers.mlp import shard_mlp
from fastinf.model.weights import Linear


@dataclass(frozen=True, eq=False)
class MoE(Sublayer):
    """Sends each token to `top_k` gated MLPs without biases, under a pre-norm.

    Every token also goes to the shared expert, if there is one, weighed by a sigmoid of its gate.
    """

    router: Weight  # [experts, hidden]
    shared_gate: Weight | None  # [1, hidden]
    shared_gate_up: Linear | None
    shared_down: Linear | None
    gate_up: Linear  # [experts * 2 * intermediate, hidden]
    down: Linear  # [experts * hidden, intermediate]
    activation: Activation | None
    top_k: int
    renormalize: bool  # the chosen experts' shares add up to one

    mixes_tokens = False

    def launch(self, ctx: ForwardContext) -> None:
        kernels, hidden = ctx.kernels, ctx.hidden
        x, shared, shared_gate = hidden, None, None
        if self.residual.norm:
            x = ctx.buffer("update", hidden.size(1))
            kernels.norm(x, hidden, self.residual.norm)
        logits = ctx.buffer("router logits", len(self.router))
        kernels.linear(logits, x, self.router)
        if self.shared_gate_up and self.shared_down and self.shared_gate is not None:
            gate_up, down = self.shared_gate_up, self.shared_down
            intermediate = ctx.buffer("intermediate", down.weight.shape[1])
            shared, shared_gate = ctx.buffer("shared", hidden.size(1)), ctx.buffer("gate", 1)
            ctx.linear(intermediate, x, gate_up, activation=self.activation, gated=True)
            ctx.linear(shared, intermediate, down)
            kernels.linear(shared_gate, x, self.shared_gate)
        kernels.experts(
            hidden,
            x,
            logits,
            self.gate_up.weight,
            self.down.weight,
            top_k=self.top_k,
            renormalize=self.renormalize,
            activation=self.activation,
            shared=shared,
            shared_gate=shared_gate,
            residual=hidden if ctx.is_first_rank else None,
        )
        ctx.all_reduce(hidden)

    def shard(self, rank: int, size: int) -> Sharding:
        sharding = shard_mlp(self.gate_up, self.down, rank, size, gated=True)
        if self.shared_gate_up and self.shared_down:
            sharding += shard_mlp(self.shared_gate_up, self.shared_down, rank, size, gated=True)
        return sharding

    def linear_weights(self) -> list[Weight]:
        shared = [linear.weight for linear in (self.shared_gate_up, self.shared_down) if linear]
        return [self.router, *shared, *([] if self.shared_gate is None else [self.shared_gate])]
