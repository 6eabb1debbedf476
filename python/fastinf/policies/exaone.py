from fastinf.model.spec import Rope
from fastinf.policies.qwen import Qwen3


class Exaone4(Qwen3):
    family = "EXAONE 4"
    backbone = "Exaone4Model"
    causal_lm = "Exaone4ForCausalLM"

    attention_norm = None
    attention_out_norm = "post_attention_layernorm"
    mlp_norm = None
    mlp_out_norm = "post_feedforward_layernorm"

    def ropes(self) -> Rope | tuple[Rope | None, ...]:
        rope = self.rope()
        if self.config.sliding_window is None:
            return rope
        return tuple(rope if window else None for window in self.windows())
