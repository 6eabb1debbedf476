from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fastinf.errors import Unsupported
from fastinf.kernels.operands import RelativeBias
from fastinf.model.layers.attention import Attention
from fastinf.model.layers.base import Sublayer
from fastinf.model.spec import ModelSpec
from fastinf.policies.base import Policy
from fastinf.policies.binding import Binder
from fastinf.policies.seq2seq import Seq2SeqDecoder


class _T5(Policy):
    """One class, `T5Stack`, is both the encoder and the decoder."""

    suits_float16 = False  # only with a float32 residual, whose products get no tensor cores

    words = "embed_tokens"
    layers = "block"
    final_norm = "final_layer_norm"

    attention_norm = "layer.0.layer_norm"
    qkv = ("layer.0.SelfAttention.q", "layer.0.SelfAttention.k", "layer.0.SelfAttention.v")
    attention_out = "layer.0.SelfAttention.o"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        mlp = "layer.1" if self.encoder else "layer.2"
        inputs = ("wi_0", "wi_1") if self.config.is_gated_act else ("wi",)
        self.mlp_norm = f"{mlp}.layer_norm"
        self.mlp_in = tuple(f"{mlp}.DenseReluDense.{name}" for name in inputs)
        self.mlp_out = f"{mlp}.DenseReluDense.wo"

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return bool(module.is_decoder) != cls.encoder

    def spec(self) -> ModelSpec:
        config = self.config
        self.require(is_decoder=not self.encoder)
        if self.model.dtype == torch.float16:
            self._expect_float32_outputs()
        return ModelSpec(
            layers=config.num_layers,
            hidden=config.d_model,
            heads=config.num_heads,
            head_dim=config.d_kv,
            norm="rms",
            norm_eps=config.layer_norm_epsilon,
            activation=self.activation("dense_act_fn"),
            gated=config.is_gated_act,
            causal=not self.encoder,
            scale=1.0,
        )

    def sublayers(self, bind: Binder) -> list[Sublayer]:
        attention, *others = super().sublayers(bind)
        assert isinstance(attention, Attention)
        if bind.layer == 0:  # whose bias all layers use
            self._bias = self._relative_bias(bind)
        return [replace(attention, options=attention.options._replace(bias=self._bias)), *others]

    def _relative_bias(self, bind: Binder) -> RelativeBias:
        attention = self.model.block[0].layer[0].SelfAttention
        reach = self.config.relative_attention_max_distance
        buckets = attention._relative_position_bucket(
            torch.arange(-reach, reach + 1, device=bind.device),
            bidirectional=self.encoder,
            num_buckets=self.config.relative_attention_num_buckets,
            max_distance=reach,
        )
        weight = bind.parameter("layer.0.SelfAttention.relative_attention_bias.weight")
        return RelativeBias(weight, buckets.int())

    def _expect_float32_outputs(self) -> None:
        self.float32_outputs = (self.mlp_out,)
        for layer in self.model.block:
            if layer.get_submodule(self.mlp_out).weight.dtype != torch.float32:
                raise Unsupported(
                    "`wo` in float16, whose overflows stock clamps (unlike .half(), "
                    "dtype=torch.float16 keeps it in float32)"
                )


class T5Encoder(_T5):
    family = "T5 encoder"
    backbone = "T5Stack"
    encoder = True


class T5Decoder(_T5, Seq2SeqDecoder):
    family = "T5 decoder"
    backbone = "T5Stack"
    causal_lm = "T5ForConditionalGeneration"

    cross_norm = "layer.1.layer_norm"
    cross_q = "layer.1.EncDecAttention.q"
    cross_kv = ("layer.1.EncDecAttention.k", "layer.1.EncDecAttention.v")
    cross_out = "layer.1.EncDecAttention.o"

    def logit_scale(self, model: Any) -> float:
        return model.model_dim**-0.5 if model.config.scale_decoder_outputs else 1.0
