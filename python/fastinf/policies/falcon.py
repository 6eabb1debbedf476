from torch import nn

from fastinf.model.spec import ModelSpec
from fastinf.policies.bloom import Bloom


class Falcon(Bloom):
    backbone = "FalconModel"
    causal_lm = "FalconForCausalLM"

    embedding_norm = None

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        if self.config.parallel_attn and self.config.num_ln_in_parallel_attn == 2:
            self.attention_norm, self.mlp_norm = "ln_attn", "ln_mlp"
        elif self.config.parallel_attn:
            self.mlp_norm = self.attention_norm

    def spec(self) -> ModelSpec:
        config = self.config
        self.require(alibi=False)  # stock rounds each of Falcon's ALiBi biases to bfloat16
        if config.new_decoder_architecture:
            kv_heads = config.num_kv_heads
        else:
            kv_heads = 1 if config.multi_query else config.num_attention_heads
        return ModelSpec(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=kv_heads,
            norm="layer",
            norm_eps=config.layer_norm_epsilon,
            residual="parallel" if config.parallel_attn else "pre",
            activation=self.activation("activation"),
            grouped_qkv=True,
            rope=self.rope(),
        )
