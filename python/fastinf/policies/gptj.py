import torch

from fastinf.model.spec import ModelSpec, Rope
from fastinf.policies.gpt2 import GPT2


class GPTJ(GPT2):
    family = "GPT-J"
    backbone = "GPTJModel"
    causal_lm = "GPTJForCausalLM"

    positions = None

    qkv = ("attn.q_proj", "attn.k_proj", "attn.v_proj")
    attention_out = "attn.out_proj"
    mlp_norm = "ln_1"
    mlp_in = ("mlp.fc_in",)
    mlp_out = "mlp.fc_out"

    def spec(self) -> ModelSpec:
        config = self.config
        width = config.rotary_dim or config.n_embd
        frequencies = 1.0 / 10000 ** (torch.arange(0, width, 2).float() / width)
        return ModelSpec(
            layers=config.n_layer,
            hidden=config.n_embd,
            heads=config.n_head,
            norm="layer",
            norm_eps=config.layer_norm_epsilon,
            residual="parallel",
            activation=self.activation("activation_function"),
            rope=Rope(frequencies.to(self.model.device), interleaved=True),
        )
