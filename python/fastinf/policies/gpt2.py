from fastinf.model.spec import ModelSpec
from fastinf.policies.base import Policy


class GPT2(Policy):
    family = "GPT-2"
    backbone = "GPT2Model"
    causal_lm = "GPT2LMHeadModel"

    words = types = "wte"
    positions: str | None = "wpe"
    layers = "h"
    final_norm = "ln_f"

    attention_norm = "ln_1"
    qkv: tuple[str, ...] = ("attn.c_attn",)
    attention_out = "attn.c_proj"
    mlp_norm = "ln_2"
    mlp_in = ("mlp.c_fc",)
    mlp_out = "mlp.c_proj"

    def spec(self) -> ModelSpec:
        config = self.config
        self.require(add_cross_attention=False)
        scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        by_layer = tuple(scale / (index + 1) for index in range(config.n_layer))
        return ModelSpec(
            layers=config.n_layer,
            hidden=config.n_embd,
            heads=config.n_head,
            norm="layer",
            norm_eps=config.layer_norm_epsilon,
            activation=self.activation("activation_function"),
            scale=by_layer if config.scale_attn_by_inverse_layer_idx else scale,
        )
