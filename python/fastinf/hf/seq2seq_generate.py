"""An encoder-decoder's `generate`: stock runs the encoder, and the native loop the decoder.

Whisper's own `generate` hands `custom_generate` on to the ordinary one, for each window of audio
and each temperature. So its language detection, timestamps and fallbacks stay transformers' code.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from transformers.generation import GenerateEncoderDecoderOutput, GenerationConfig, GenerationMode
from transformers.modeling_outputs import BaseModelOutput

from fastinf.errors import Unsupported
from fastinf.hf.cross_cache import ENCODER_ARGUMENTS, EncoderDecoderAdapter, real_slots
from fastinf.hf.forward import CACHE, FusedForward
from fastinf.hf.generate import Declined, Generate, every
from fastinf.hf.generate_inputs import check_arguments, read_prompt
from fastinf.hf.override import bound_signature
from fastinf.model.batch import Integers
from fastinf.model.cross_kv import CrossKvCache
from fastinf.model.runner import Runner
from fastinf.model.weights import Linear
from fastinf.policies.base import Policy
from fastinf.policies.composites import Finish
from fastinf.policies.seq2seq import Seq2SeqDecoder

# Besides these, `generate` passes on the encoder's inputs, which the model then ignores.
_STEP_ARGUMENTS = {"encoder_outputs", "decoder_attention_mask", "decoder_position_ids"}
_ENCODER_INPUTS = {"attention_mask", "input_features", "inputs_embeds"}

_STOCK_LOOPS = {
    GenerationMode.GREEDY_SEARCH: "_sample",
    GenerationMode.SAMPLE: "_sample",
    GenerationMode.BEAM_SEARCH: "_beam_search",
    GenerationMode.BEAM_SAMPLE: "_beam_search",
}


class Seq2SeqGenerate(Generate):
    """Adds the encoder's keys and values to the loop, once for all the rows of a source."""

    output_class = GenerateEncoderDecoderOutput

    def _native_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if kwargs.get("assistant_model") is not None:  # before stock has run the encoder
            raise Declined("the argument assistant_model")
        return super()._native_arguments(args, kwargs)

    def _loop(
        self,
        streamer: Any,
        assistant: Any,
        has_cache: bool,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Any:
        """Hands a declined call to stock's loop, as starting again would run the encoder twice."""
        call = (model, input_ids, logits_processor, stopping_criteria, generation_config)
        try:
            return super()._loop(streamer, None, has_cache, *call, **model_kwargs)
        except Declined as declined:
            name = _STOCK_LOOPS.get(generation_config.get_generation_mode())
            if name is None or (streamer is not None and name != "_sample"):
                raise
            self._count_stock(str(declined))
        if streamer is not None:
            streamer.put(input_ids.cpu())
            model_kwargs["streamer"] = streamer
        return getattr(type(model), name)(*call, **model_kwargs)

    def head(self, policy: Policy, runner: Runner) -> tuple[Linear, Finish]:
        head, finish = super().head(policy, runner)
        assert isinstance(policy, Seq2SeqDecoder)
        if (bias := policy.logit_bias(self.module)) is not None:
            expected = ((len(head.weight),), runner.dtype, runner.device)
            if head.bias is not None or (bias.shape, bias.dtype, bias.device) != expected:
                raise Unsupported("a bias on the logits that does not fit the head")
            head = head._replace(bias=bias.detach().contiguous())
        if (scale := policy.logit_scale(self.module)) != 1:
            if head.bias is not None:
                raise Unsupported("a head with a bias and a scaled input")
            finish = partial(Tensor.mul_, other=scale)
        return head, finish

    def _read_prompt(
        self, fused: FusedForward, input_ids: Tensor, model_kwargs: dict[str, Any]
    ) -> tuple[Integers, Integers]:
        check_arguments(model_kwargs, _STEP_ARGUMENTS | _ENCODER_INPUTS)
        real_slots(fused.runner, len(input_ids), _source(fused, model_kwargs))
        # Whisper derives positions from the mask here. Otherwise they count the cache's slots.
        step = self.module.prepare_inputs_for_generation(input_ids, **model_kwargs)
        mask = model_kwargs.get("decoder_attention_mask")
        positions = step.get("decoder_position_ids")
        padding, last = read_prompt(fused, input_ids, model_kwargs[CACHE], mask, positions)
        if positions is None:
            past = fused.cache.length(model_kwargs[CACHE])
            slots = past + input_ids.shape[1] if mask is None else mask.shape[1]
            last = np.full(len(input_ids), slots - 1)
        return padding, last

    def _prefill(
        self,
        fused: FusedForward,
        input_ids: Tensor,
        config: GenerationConfig,
        model_kwargs: dict[str, Any],
    ) -> tuple[Tensor, CrossKvCache | None]:
        """Runs each source's prompt once, although `generate` has repeated it for every beam."""
        assert isinstance(fused.cache, EncoderDecoderAdapter)
        cache = model_kwargs[CACHE]
        is_empty = not (cache.get_seq_length() or any(cache.is_updated.values()))
        fan_out = max(config.num_beams, config.num_return_sequences) if is_empty else 1
        sources = every(fan_out, model_kwargs)
        sources["encoder_outputs"] = BaseModelOutput(sources["encoder_outputs"][0][::fan_out])

        logits = self._run_prompt(input_ids[::fan_out], config, sources)
        source, adapters = _source(fused, sources), fused.adapters.active()
        cross = fused.cache.open_cross(cache, len(logits), source, adapters)
        if fan_out > 1:
            logits = logits.repeat_interleave(fan_out, 0)
            cache.self_attention_cache.batch_repeat_interleave(fan_out)
            if config.return_dict_in_generate or getattr(cache, "_is_user_defined", False):
                cache.cross_attention_cache.batch_repeat_interleave(fan_out)
        return logits, replace(cross, fan_out=fan_out)


def _source(fused: FusedForward, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns what the model tells its decoder of the encoder. Whisper's takes no mask."""
    values = (model_kwargs["encoder_outputs"][0], model_kwargs.get("attention_mask"))
    taken = bound_signature(type(fused.policy.model).forward).parameters
    return {n: value for n, value in zip(ENCODER_ARGUMENTS, values, strict=True) if n in taken}
