"""Finds the stack and the head of a causal language model, for the engine to run directly."""

from typing import Any, NamedTuple

from torch import nn

from fastinf.errors import Unsupported
from fastinf.hf.adapters import LiveAdapters
from fastinf.hf.backbone import Backbone
from fastinf.hf.fingerprint import Fingerprint
from fastinf.hf.generate import Generate
from fastinf.model.runner import Runner
from fastinf.model.weights import Linear
from fastinf.policies.composites import Finish, is_language_model

_TABLES = ("_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks")
_METHODS = (
    "get_output_embeddings",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)


class LanguageModel(NamedTuple):
    backbone: Backbone
    runner: Runner
    head: Linear
    finish: Finish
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
    head, finish = generate.head(fused.policy, runner)
    return LanguageModel(generate.backbone, runner, head, finish, fused.adapters, encoder)


class ShellGuard:
    """Notices a touch to anything outside the backbone that `language_model` has looked at."""

    def __init__(self, model: Any) -> None:
        head = model.get_output_embeddings()
        modules = [model, model.base_model, *model.base_model.children(), head]
        objects = [*modules, *(vars(module) for module in modules)]
        objects += [vars(module)[table] for module in modules for table in _TABLES]
        weights = [getattr(weight, "codes", weight) for weight in head.parameters()]
        self._fingerprint = Fingerprint(objects + list(map(vars, head.parameters())), weights)
        self._classes = [type(module) for module in modules] + [type(model)] * len(_METHODS)
        self._names = ["forward"] * len(modules) + list(_METHODS)
        self._methods = self._read_methods()

    def is_untouched(self) -> bool:
        return self._fingerprint.matches() and self._read_methods() == self._methods

    def _read_methods(self) -> list[Any]:
        return list(map(getattr, self._classes, self._names))
