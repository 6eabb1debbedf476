from fastinf.model.spec import Rope
from fastinf.policies.llama import Llama


class Glm(Llama):
    family = "GLM-4"
    backbone = "GlmModel"
    causal_lm = "GlmForCausalLM"

    mlp_in = ("mlp.gate_up_proj",)

    def ropes(self) -> Rope:
        return self.rope(interleaved=True)


class Glm4(Glm):
    family = "GLM-4-0414"
    backbone = "Glm4Model"
    suits_float16 = False
    causal_lm = "Glm4ForCausalLM"

    attention_out_norm = "post_self_attn_layernorm"
    mlp_out_norm = "post_mlp_layernorm"
