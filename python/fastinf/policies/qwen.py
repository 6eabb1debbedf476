from dataclasses import replace

from fastinf.model.spec import ModelSpec
from fastinf.policies.llama import Llama


class Qwen2(Llama):
    backbone = "Qwen2Model"
    causal_lm = "Qwen2ForCausalLM"

    def spec(self) -> ModelSpec:
        return replace(super().spec(), window=self.windows())


class Qwen3(Qwen2):
    backbone = "Qwen3Model"
    causal_lm = "Qwen3ForCausalLM"

    q_norm = "self_attn.q_norm"
    k_norm = "self_attn.k_norm"
