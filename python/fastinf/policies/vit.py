from typing import Any

from torch import Tensor

from fastinf.model.spec import ModelSpec
from fastinf.policies.base import Policy


class ViT(Policy):
    backbone = "ViTModel"
    encoder = True
    final_norm_in_states = False

    layers = "layers"
    final_norm = "layernorm"
    stock_modules = ("embeddings", "pooler")
    embed_arguments = ("pixel_values", "bool_masked_pos", "interpolate_pos_encoding")

    attention_norm = "layernorm_before"
    qkv = ("attention.q_proj", "attention.k_proj", "attention.v_proj")
    attention_out = "attention.o_proj"
    mlp_norm = "layernorm_after"
    mlp_in = ("mlp.fc1",)
    mlp_out = "mlp.fc2"

    def spec(self) -> ModelSpec:
        config = self.config
        return ModelSpec(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            head_dim=self.model.layers[0].attention.head_dim,
            norm="layer",
            norm_eps=config.layer_norm_eps,
            activation=self.activation("hidden_act"),
            causal=False,
        )

    def embed(self, arguments: dict[str, Any]) -> Tensor:
        embeddings = self.model.embeddings
        pixels = arguments["pixel_values"].to(embeddings.cls_token.dtype)
        return embeddings(pixels, *map(arguments.get, self.embed_arguments[1:]))

    def outputs(self, hidden: Tensor, arguments: dict[str, Any]) -> dict[str, Tensor | None]:
        pooler = self.model.pooler
        return {"pooler_output": None if pooler is None else pooler(hidden)}
