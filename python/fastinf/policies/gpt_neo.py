from fastinf.model.spec import ModelSpec
from fastinf.policies.gpt2 import GPT2


class GPTNeo(GPT2):
    family = "GPT-Neo"
    backbone = "GPTNeoModel"
    causal_lm = "GPTNeoForCausalLM"

    qkv = ("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj")
    attention_out = "attn.attention.out_proj"

    def spec(self) -> ModelSpec:
        config = self.config
        windows = {"global": None, "local": config.window_size}
        return ModelSpec(
            layers=config.num_layers,
            hidden=config.hidden_size,
            heads=config.num_heads,
            norm="layer",
            norm_eps=config.layer_norm_epsilon,
            activation=self.activation("activation_function"),
            scale=1.0,
            window=tuple(windows[kind] for kind in config.attention_layers),
        )
