from dataclasses import replace

from fastinf.kernels.operands import ClampedGate
from fastinf.model.layers.base import Sublayer
from fastinf.model.layers.clamped_moe import ClampedMoE
from fastinf.model.spec import ModelSpec
from fastinf.policies.binding import Binder
from fastinf.policies.common_layer import attention
from fastinf.policies.llama import Llama


class GptOss(Llama):
    family = "gpt-oss"
    backbone = "GptOssModel"
    suits_float16 = False  # transformers keeps some of its weights in float32 then
    causal_lm = "GptOssForCausalLM"

    router = "mlp.router"

    def spec(self) -> ModelSpec:
        return replace(super().spec(), norm="rms_fp32", window=self.windows())

    def sublayers(self, bind: Binder) -> list[Sublayer]:
        experts = self.model.layers[bind.layer].mlp.experts
        gate_bias = bind.parameter("mlp.experts.gate_up_proj_bias")
        moe = ClampedMoE(
            bind.residual(self.mlp_norm),
            router=bind.matrix("mlp.router.weight").weight,
            router_bias=bind.parameter("mlp.router.bias"),
            gate_up=bind.matrix("mlp.experts.gate_up_proj"),
            gate=ClampedGate(gate_bias, experts.alpha, experts.limit),
            down=bind.matrix("mlp.experts.down_proj"),
            down_bias=bind.parameter("mlp.experts.down_proj_bias"),
            top_k=self.config.num_experts_per_tok,
        )
        return [attention(self, bind, sinks=bind.parameter("self_attn.sinks")), moe]
