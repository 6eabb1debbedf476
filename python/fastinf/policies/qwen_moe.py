from dataclasses import replace

from fastinf.model.spec import ModelSpec
from fastinf.policies.mixtral import Mixtral


class Qwen2Moe(Mixtral):
    family = "Qwen2-MoE"
    backbone = "Qwen2MoeModel"
    causal_lm = "Qwen2MoeForCausalLM"

    shared_in = ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj")
    shared_out = "mlp.shared_expert.down_proj"
    shared_gate = "mlp.shared_expert_gate"

    def spec(self) -> ModelSpec:
        return replace(
            super().spec(), window=self.windows(), renormalize=self.config.norm_topk_prob
        )


class Qwen3Moe(Mixtral):
    family = "Qwen3-MoE"
    backbone = "Qwen3MoeModel"
    causal_lm = "Qwen3MoeForCausalLM"

    q_norm = "self_attn.q_norm"
    k_norm = "self_attn.k_norm"

    def spec(self) -> ModelSpec:
        return replace(super().spec(), renormalize=self.config.norm_topk_prob)
