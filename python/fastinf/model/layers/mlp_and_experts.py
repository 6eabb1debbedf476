"""Gemma 4's mixture of experts, which stands beside a dense MLP."""

from dataclasses import dataclass

from torch import Tensor

from fastinf.kernels.operands import Norm
from fastinf.kernels.weight import Weight
from fastinf.model.layers.base import Sharding
from fastinf.model.layers.context import ForwardContext
from fastinf.model.layers.mlp import MLP, shard_mlp
from fastinf.model.weights import Linear


@dataclass(frozen=True, eq=False)
class MlpAndExperts(MLP):
    """Adds the normalised sum of an MLP and of experts, each with a norm before and after it."""

    mlp_out_norm: Norm
    router_norm: Norm
    router_scale: Tensor  # [hidden]
    router: Weight  # [experts, hidden]
    experts_norm: Norm
    experts_gate_up: Linear
    experts_down: Linear
    experts_scales: Tensor  # [experts]
    experts_out_norm: Norm
    top_k: int

    def launch(self, ctx: ForwardContext) -> None:
        assert self.residual.out_norm
        kernels, hidden, width = ctx.kernels, ctx.hidden, ctx.hidden.size(1)
        x, dense, routed = (ctx.buffer(name, width) for name in ("update", "dense", "routed"))
        intermediate = ctx.buffer("intermediate", self.down.weight.shape[1])
        ctx.project_input(self.residual, intermediate, self.gate_up, self.activation, gated=True)
        ctx.linear(dense, intermediate, self.down)
        ctx.all_reduce(dense)

        logits = ctx.buffer("router logits", len(self.router))
        kernels.norm(x, hidden, self.router_norm)
        kernels.scale(x, x, by=self.router_scale, factor=width**-0.5)
        kernels.linear(logits, x, self.router)
        kernels.norm(x, hidden, self.experts_norm)
        kernels.experts(
            routed,
            x,
            logits,
            self.experts_gate_up.weight,
            self.experts_down.weight,
            top_k=self.top_k,
            renormalize=True,
            activation=self.activation,
            scales=self.experts_scales,
        )
        ctx.all_reduce(routed)

        kernels.norm(dense, dense, self.mlp_out_norm)
        kernels.norm(dense, routed, self.experts_out_norm, skip=dense)
        kernels.norm(hidden, dense, self.residual.out_norm, skip=hidden)

    def shard(self, rank: int, size: int) -> Sharding:
        experts = shard_mlp(self.experts_gate_up, self.experts_down, rank, size, gated=True)
        return super().shard(rank, size) + experts

    def linear_weights(self) -> list[Weight]:
        return [self.gate_up.weight, self.down.weight, self.router]
