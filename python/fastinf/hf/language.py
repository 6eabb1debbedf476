"""Finds the stack and the head of a causal language model, for the engine to run directly."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from fastinf.errors import Unsupported
from fastinf.hf.adapters import LiveAdapters
from fastinf.hf.backbone import Backbone
from fastinf.hf.generate import Generate
from fastinf.model.runner import Runner
from fastinf.model.weights import Linear
from fastinf.policies.composites import Finish, is_language_model


class LanguageModel(NamedTuple):
    backbone: Backbone
    runner: Runner
    head: Linear
    head_of: Callable[[Runner], tuple[Linear, Finish]]  # which holds on to no weights
    adapters: LiveAdapters
    encoder: Any = None  # an encoder-decoder's `Backbone` for prompts


def language_model(model: nn.Module) -> LanguageModel:
    """Returns the parts as they are now, or raises if the model computes more than they do."""
    generate = Generate.find(model)
    if generate is None:
        raise Unsupported("a model that is not a replaced causal language model")
    fused = generate.backbone.fused_forward()
    runner = fused.runner
    if not is_language_model(model, fused.policy) or not runner.spec.causal:
        raise Unsupported(f"the model class {type(model).__name__}")
    generate.check_model()
    encoder = None
    if runner.stack.cross_sublayers:
        encoder = Backbone.find(generate.module.get_encoder())
        if encoder is None or encoder.fused_forward().runner.stack.words is None:
            raise Unsupported("an encoder that does not read text: call the model's `generate`")
    head_of = partial(generate.head, fused.policy)
    return LanguageModel(
        generate.backbone, runner, head_of(runner)[0], head_of, fused.adapters, encoder
    )
