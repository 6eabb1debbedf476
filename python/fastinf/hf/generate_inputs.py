"""Checks what a call of `generate` gives the native loop, and adapts what stock would not."""

from collections.abc import Set
from typing import Any

import numpy as np
from torch import Tensor
from transformers import generation
from transformers.generation import GenerationConfig, GenerationMode

from fastinf.errors import Unsupported
from fastinf.hf.forward import CACHE, FusedForward
from fastinf.hf.indices import has_axes, last_positions
from fastinf.model.batch import Integers, spans, to_host

BEAM_MODES = (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)

_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.ASSISTED_GENERATION,
    *BEAM_MODES,
)
_LOOP_ARGUMENTS = {CACHE, "use_cache", "logits_to_keep"}


def without_tokenizer(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords with stop strings as a criterion, as a custom loop gets no tokenizer."""
    kwargs = dict(kwargs)
    if (tokenizer := kwargs.pop("tokenizer", None)) is None:
        return kwargs
    configs = (kwargs.get("generation_config"), model.generation_config)

    def option(name: str) -> Any:
        found = (getattr(config, name, None) for config in configs)
        return kwargs.get(name, next((value for value in found if value is not None), None))

    if option("token_healing"):
        raise Unsupported("token healing")
    criteria = generation.StoppingCriteriaList(kwargs.get("stopping_criteria") or ())
    has_own = any(type(own) is generation.StopStringCriteria for own in criteria)
    if (stops := option("stop_strings")) is not None and not has_own:
        criteria.append(generation.StopStringCriteria(tokenizer, stops))
    return kwargs | {"stop_strings": None, "stopping_criteria": criteria}


def use_dynamic_cache(
    fused: FusedForward, config: GenerationConfig, model_kwargs: dict[str, Any]
) -> None:
    """Swaps out a static cache that `generate` has made, as a recorded step needs none."""
    static = generation.configuration_utils.ALL_STATIC_CACHE_IMPLEMENTATIONS
    if config.cache_implementation in static and model_kwargs.get(CACHE) is not None:
        model_kwargs[CACHE] = fused.cache.empty(fused.policy.config)


def check_settings(
    fused: FusedForward, config: GenerationConfig, input_ids: Tensor, model_kwargs: dict[str, Any]
) -> None:
    if (mode := config.get_generation_mode()) not in _MODES:
        raise Unsupported(mode.value.replace("_", " "))
    for option in ("output_attentions", "output_hidden_states"):
        if getattr(config, option):
            raise Unsupported(option)
    if not config.use_cache or not fused.runner.spec.causal:
        raise Unsupported("generation without a causal cache")
    if input_ids.device != fused.runner.device:
        raise Unsupported("input_ids on another device than the model")
    restart = fused.policy.restart_length
    if restart and fused.cache.length(model_kwargs.get(CACHE)) <= restart < config.max_length:
        raise Unsupported(f"a length limit above {restart}, where the model starts a new cache")


def check_arguments(model_kwargs: dict[str, Any], known: Set[str]) -> None:
    """Raises if the model gets an argument that is neither `known` nor the loop's own."""
    for name in model_kwargs.keys() - known - _LOOP_ARGUMENTS:
        if model_kwargs[name] is not None:
            raise Unsupported(f"the argument {name}")


def read_prompt(
    fused: FusedForward, prompt: Tensor, cache: Any, mask: Any, positions: Any
) -> tuple[Integers, Integers]:
    """Returns each row's left padding and last position, for a `prompt` of ids or embeddings."""
    (batch, tokens), past = prompt.shape[:2], fused.cache.length(cache)
    axes = positions is not None and has_axes(fused.runner.stack, positions)
    for tensor, dims in ((mask, 2), (positions, 2 + axes)):
        if tensor is not None and (tensor.dim() != dims or tensor.device != prompt.device):
            raise Unsupported("a mask or positions that are not 2-D on the model's device")
    mask, last = to_host([mask, None if positions is None else last_positions(positions)])

    padding = np.zeros(batch, np.int64)
    if mask is not None:
        if mask.shape not in ((batch, tokens), (batch, past + tokens)) or mask.shape[1] <= past:
            raise Unsupported("an attention mask that does not cover the cache and the prompt")
        padding, stop = spans(mask)
        if (stop != mask.shape[1]).any():
            raise Unsupported("generating from right padding")
    return padding, np.broadcast_to(0 if last is None else last, batch)
