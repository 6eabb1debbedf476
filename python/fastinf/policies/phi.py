from torch import nn

from fastinf.model.spec import ModelSpec
from fastinf.policies.base import Policy
from fastinf.policies.mistral import Mistral


class Phi(Policy):
    backbone = "PhiModel"
    causal_lm = "PhiForCausalLM"

    words = "embed_tokens"
    layers = "layers"
    final_norm = "final_layernorm"

    attention_norm = mlp_norm = "input_layernorm"
    qkv = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out = "self_attn.dense"
    mlp_in = ("mlp.fc1",)
    mlp_out = "mlp.fc2"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        if self.config.qk_layernorm:
            self.q_norm, self.k_norm = "self_attn.q_layernorm", "self_attn.k_layernorm"

    def spec(self) -> ModelSpec:
        config = self.config
        return ModelSpec(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=self.model.layers[0].self_attn.head_dim,
            norm="layer",
            norm_eps=config.layer_norm_eps,
            residual="parallel",
            activation=self.activation("hidden_act"),
            rope=self.rope(),
        )


class Phi3(Mistral):
    family = "Phi-3"
    backbone = "Phi3Model"
    causal_lm = "Phi3ForCausalLM"

    qkv = ("self_attn.qkv_proj",)
    mlp_in = ("mlp.gate_up_proj",)

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.restart_length = self.config.original_max_position_embeddings
