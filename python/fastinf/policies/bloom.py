from fastinf.model.spec import ModelSpec
from fastinf.policies.base import Policy


class Bloom(Policy):
    family = "BLOOM"
    backbone = "BloomModel"
    causal_lm = "BloomForCausalLM"

    words = "word_embeddings"
    embedding_norm: str | None = "word_embeddings_layernorm"
    layers = "h"
    final_norm = "ln_f"

    attention_norm = "input_layernorm"
    qkv = ("self_attention.query_key_value",)
    attention_out = "self_attention.dense"
    mlp_norm = "post_attention_layernorm"
    mlp_in = ("mlp.dense_h_to_4h",)
    mlp_out = "mlp.dense_4h_to_h"

    def spec(self) -> ModelSpec:
        config = self.config
        if config.pretraining_tp > 1:
            self.require(slow_but_exact=False)  # which leaves out two biases
        return ModelSpec(
            layers=config.n_layer,
            hidden=config.hidden_size,
            heads=config.n_head,
            norm="layer",
            norm_eps=config.layer_norm_epsilon,
            residual="normed" if config.apply_residual_connection_post_layernorm else "pre",
            activation="gelu_tanh",
            grouped_qkv=True,
            alibi=True,
        )
