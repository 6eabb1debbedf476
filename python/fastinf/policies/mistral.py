from dataclasses import replace

from fastinf.model.spec import ModelSpec
from fastinf.policies.llama import Llama


class Mistral(Llama):
    backbone = "MistralModel"
    causal_lm = "MistralForCausalLM"

    def spec(self) -> ModelSpec:
        return replace(super().spec(), window=self.config.sliding_window)
