from fastinf.model.spec import ModelSpec
from fastinf.policies.base import Policy


class GPTNeoX(Policy):
    family = "GPT-NeoX"
    backbone = "GPTNeoXModel"
    causal_lm = "GPTNeoXForCausalLM"

    words = "embed_in"
    layers = "layers"
    final_norm = "final_layer_norm"

    attention_norm = "input_layernorm"
    qkv = ("attention.query_key_value",)
    attention_out = "attention.dense"
    mlp_norm = "post_attention_layernorm"
    mlp_in = ("mlp.dense_h_to_4h",)
    mlp_out = "mlp.dense_4h_to_h"

    def spec(self) -> ModelSpec:
        config = self.config
        return ModelSpec(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            norm="layer",
            norm_eps=config.layer_norm_eps,
            residual="parallel" if config.use_parallel_residual else "pre",
            activation=self.activation("hidden_act"),
            grouped_qkv=True,
            rope=self.rope(),
        )
