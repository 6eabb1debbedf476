from dataclasses import replace

from fastinf.model.spec import ModelSpec
from fastinf.policies.mistral import Mistral


class Mixtral(Mistral):
    backbone = "MixtralModel"
    causal_lm = "MixtralForCausalLM"

    router = "mlp.gate"
    experts_in = "mlp.experts.gate_up_proj"
    experts_out = "mlp.experts.down_proj"

    def spec(self) -> ModelSpec:
        return replace(super().spec(), top_k=self.config.num_experts_per_tok, renormalize=True)
