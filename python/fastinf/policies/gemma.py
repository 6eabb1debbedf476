from dataclasses import replace

from fastinf.model.spec import ModelSpec, Rope
from fastinf.policies.llama import Llama


class Gemma(Llama):
    backbone = "GemmaModel"
    causal_lm = "GemmaForCausalLM"

    def spec(self) -> ModelSpec:
        words = self.model.embed_tokens
        return replace(
            super().spec(),
            norm="rms_offset",
            word_scale=words.embed_scale.to(words.weight.dtype).item(),
            causal=self.causal(),
        )

    def causal(self) -> bool:
        # With this option, stock looks ahead or not depending on whether a batch has padding.
        self.require(use_bidirectional_attention=False)
        return True


class Gemma2(Gemma):
    family = "Gemma 2"
    backbone = "Gemma2Model"
    suits_float16 = False
    causal_lm = "Gemma2ForCausalLM"

    attention_out_norm = "post_attention_layernorm"
    mlp_norm = "pre_feedforward_layernorm"
    mlp_out_norm = "post_feedforward_layernorm"

    activation_option = "hidden_activation"

    def spec(self) -> ModelSpec:
        config = self.config
        # Stock leaves the cap out under SDPA, and the answers are to be stock's.
        capped = config._attn_implementation != "sdpa"
        return replace(
            super().spec(),
            scale=config.query_pre_attn_scalar**-0.5,
            window=self.windows(),
            soft_cap=config.attn_logit_softcapping if capped else None,
            logit_cap=config.final_logit_softcapping,
        )


class Gemma3(Gemma2):
    family = "Gemma 3"
    backbone = "Gemma3TextModel"
    causal_lm = "Gemma3ForCausalLM"

    q_norm = "self_attn.q_norm"
    k_norm = "self_attn.k_norm"

    def spec(self) -> ModelSpec:
        # Releases differ in how a bidirectional window is counted; the layers know the result.
        windows = tuple(layer.self_attn.sliding_window for layer in self.model.layers)
        return replace(super().spec(), window=windows, soft_cap=None)

    def causal(self) -> bool:
        return not self.config.use_bidirectional_attention

    def ropes(self) -> tuple[Rope, ...]:
        return self.ropes_by_layer_type()
