"""Replaces a model: installs the overrides of its methods, and removes them again."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from fastinf.errors import Unsupported
from fastinf.hf.backbone import Backbone, Conversion
from fastinf.hf.explanation import explain_model
from fastinf.hf.generate import Generate
from fastinf.hf.head import Head
from fastinf.hf.module_methods import Replication, StateDict
from fastinf.hf.override import Override
from fastinf.hf.readers import Encode, TaskForward
from fastinf.hf.receipt import receipt_for
from fastinf.hf.seq2seq_generate import Seq2SeqGenerate
from fastinf.hf.weight_plan import backbones_in, encoding_of, irreversible_change
from fastinf.kernels.backends import backend_for
from fastinf.parallel.group import TPGroup
from fastinf.policies.base import policy_for
from fastinf.policies.binding import is_transposed

Model = TypeVar("Model", bound=nn.Module)


def activate(model: Model, *, strict: bool = False, skip_padding: bool = False) -> Model:
    """Installs the overrides and runs the self-checks. A declined backbone warns, or raises."""
    install(model, strict=strict)
    for backbone in backbones_in(model).values():
        backbone.skip_padding = skip_padding
        if backbone.tp_group:
            _check_ranks(backbone, backbone.tp_group)
    for name, reason in explain_model(model).declined.items():
        if strict:
            if not irreversible_change(model):
                uninstall(model)
            raise Unsupported(f"fastinf cannot replace {name}. Reason: {reason}")
        warnings.warn(f"fastinf: {name} keeps its stock forward. Reason: {reason}", stacklevel=3)
    return model


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"expected a torch.nn.Module, found {type(model).__name__}; "
            "for a pipeline, pass its .model"
        )


def install(model: nn.Module, *, strict: bool) -> None:
    """Overrides every backbone that has a policy, and the task models around them."""
    owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for module in owners:
        if policy_for(module):
            Backbone.install(module).strict = strict
            Conversion.install(module)
            if any(is_transposed(module, name) for name, _ in module.named_parameters()):
                StateDict.install(module)
    for module in owners:
        inside = [Backbone.find(part) for part in module.modules() if part in owners]
        if inside[0] is None and any(inside):
            _install_around(module, [backbone for backbone in inside if backbone])
    for encoder in filter(Encode.suits, model.modules()):
        if any(map(Backbone.find, encoder.modules())):
            Encode.install(encoder)
    for overridden in filter(Override.find, model.modules()):
        Replication.install(overridden)


def _install_around(model: Any, backbones: list[Backbone]) -> None:
    """Overrides a task model's forward, head and `generate`, where it has them."""
    # In a vision-language model, the others are encoders.
    decoders = (
        own for own in reversed(backbones) if not getattr(policy_for(own.module), "encoder", 0)
    )
    language_model = next(decoders, backbones[-1])
    if TaskForward.suits(model):
        TaskForward.install(model).backbone = language_model
    head = model.get_output_embeddings()
    if type(head) is nn.Linear:
        Head.install(head).backbone = language_model
    if issubclass(type(model), GenerationMixin):
        generate = Seq2SeqGenerate if model.config.is_encoder_decoder else Generate
        generate.install(model).backbone = language_model


def collect_receipts(model: nn.Module) -> dict[str, Any]:
    """Returns a receipt for each backbone that passes the self-check, by its path."""
    receipts = {}
    for path, backbone in backbones_in(model).items():
        with suppress(Unsupported):
            receipts[path] = receipt_for(backbone.forward_for_inference())
    return receipts


def attach_receipts(model: nn.Module, receipts: Mapping[str, Any]) -> None:
    for path, backbone in backbones_in(model).items():
        backbone.receipt = receipts.get(path)


def _check_ranks(backbone: Backbone, tp_group: TPGroup) -> None:
    """Raises on every rank unless all have shards of one backbone, which runs fused on each."""
    module, reason = backbone.module, None
    try:
        backbone.forward_for_inference()
    except Unsupported as obstacle:
        reason = str(obstacle)
    (failed,) = tp_group.maximum([-1 if reason is None else tp_group.rank])
    if failed >= 0:
        raise Unsupported(
            f"fastinf cannot run this tensor-parallel {type(module).__name__}. "
            f"Reason: {reason or f'the one that rank {failed} gives'}"
        )
    # The ranks compare every full shape, and a sample of the values that are not sharded.
    facts = [module.dtype, encoding_of(module)]
    for name, parameter in module.named_parameters():
        spec = backbone.shard_specs.get(name)
        facts.append(spec.whole_shape(parameter.shape) if spec else tuple(parameter.shape))
        if not spec and type(parameter) is nn.Parameter:
            facts.append(parameter.detach().flatten()[-8:].tolist())
    tp_group.expect_same("models", repr(facts).encode())
    # A substitute rounds differently, and each rank picks its own tokens.
    disabled = backend_for(module.device).disabled
    tp_group.expect_same("kernels that pass their probes", repr(disabled).encode())


def uninstall(model: nn.Module) -> None:
    if change := irreversible_change(model):
        raise ValueError(
            f"a {change} model cannot be restored, as its own weights are gone: load it afresh"
        )
    for module in model.modules():
        while override := Override.find(module):
            override.uninstall()
