"""Plans and makes the changes to a model's weights: checkpoint, dtype, encoding and sharding."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastinf.checkpoints import loader
from fastinf.checkpoints.buffers import with_computed_buffers
from fastinf.checkpoints.dtypes import Dtype, convert, read_dtype
from fastinf.checkpoints.lazy import Checkpoint
from fastinf.checkpoints.plan import WeightPlan
from fastinf.checkpoints.sources import Source, no_commits, open_checkpoint
from fastinf.errors import Unsupported
from fastinf.hf.backbone import Backbone
from fastinf.hf.override import Override
from fastinf.kernels.weight import QUANTIZATIONS, Encoding
from fastinf.parallel.group import TPGroup
from fastinf.parallel.sharding import ShardSpec
from fastinf.policies.base import why_no_policy
from fastinf.policies.binding import check_modules
from fastinf.policies.blueprint import check_blueprint
from fastinf.policies.layout import backbones_of, quantizable, shard_specs
from fastinf.policies.lora import lora_layers, without_adapters
from fastinf.quant.parameters import QuantizedWeight
from fastinf.quant.quantizer import lowest_precision


def update_weights(
    model: nn.Module,
    dtype: Dtype | None = None,
    quantize: Encoding | None = None,
    source: Source | None = None,
    tp_group: "torch.distributed.ProcessGroup | None" = None,
    device: torch.device | None = None,
    base_dir: Any = None,
) -> None:
    """Makes the changes that `replace`'s options ask for. Meta tensors are created on `device`."""
    device = device or next((own.device for own in model.parameters() if not own.is_meta), None)
    group = TPGroup(tp_group, device)
    only_quantizes = quantize and source is None and group.size == 1
    bare = without_adapters if only_quantizes else nullcontext  # adapters stay floats
    with ExitStack() as lock, group.fail_together(), bare(model):
        check_options(quantize, device, group)
        dtype, checkpoint = read_dtype(dtype), None
        if source is not None:
            lock.enter_context(no_commits(source, base_dir))
            checkpoint = open_checkpoint(source, base_dir)
        update = WeightUpdate(model, checkpoint, quantize, group)
    with group.fail_together():
        if dtype is not None:
            convert(model, dtype)
        with bare(model):
            update.apply(device or group.gpu)


class WeightUpdate:
    """Loads, quantises and shards in two phases, so that all ranks check before any changes.

    The constructor only checks. With no `checkpoint`, the values are the model's own. With
    `lenient`, tensors that the model has no place for give a warning, not an error.
    """

    def __init__(
        self,
        model: nn.Module,
        checkpoint: Checkpoint | None,
        quantize: Encoding | None,
        group: TPGroup,
        *,
        lenient: bool = False,
    ) -> None:
        if checkpoint and (change := irreversible_change(model)):
            raise ValueError(
                f"a {change} model cannot take a checkpoint: build a new one, or call fastinf.load"
            )
        if checkpoint and checkpoint.encoding:
            if quantize not in (None, checkpoint.encoding):
                raise ValueError(
                    f"quantize is {quantize!r}, but {checkpoint.name} is {checkpoint.encoding}: "
                    "leave quantize out, or load the float checkpoint that it was made from"
                )
            quantize = checkpoint.encoding
        self._model, self._group, self._plan, self._loader = model, group, WeightPlan(), None
        if quantize or group.size > 1:
            if checkpoint is None:
                check_has_values(model)
            try:
                with with_computed_buffers(model):
                    self._plan = _plan(model, quantize, group)
            except Unsupported as obstacle:
                action = f"{'quantise' if quantize else 'shard'} this {type(model).__name__}"
                raise Unsupported(f"fastinf cannot {action}. Reason: {obstacle}") from None
        if checkpoint:
            self._loader = loader.from_checkpoint(checkpoint, model, self._plan, lenient=lenient)

    def apply(self, device: torch.device | None) -> None:
        """Changes the model. If interrupted, quantising can be resumed, but sharding cannot."""
        model, specs = self._model, self._plan.shard_specs

        @cache  # so that it runs once
        def before_change() -> None:
            for module in model.modules():
                if isinstance(module, PreTrainedModel):
                    NoPretrainedSave.install(module)
                if backbone := Backbone.find(module):
                    backbone.release()  # its fused forward would keep the old weights alive

        if self._loader or specs or self._plan.encodings:
            (self._loader or loader.from_model(model, self._plan)).apply(device, before_change)
        for policy, prefix in backbones_of(model) if specs else ():
            backbone = Backbone.install(policy.model)
            own = {n.removeprefix(prefix): s for n, s in specs.items() if n.startswith(prefix)}
            backbone.tp_group, backbone.shard_specs = self._group, own
            policy.model.requires_grad_(False)  # only the stock forward gives gradients


def _plan(model: nn.Module, encoding: Encoding | None, group: TPGroup) -> WeightPlan:
    parameters, sharding = dict(model.named_parameters(remove_duplicate=False)), group.size > 1
    policies = [policy for policy, _ in backbones_of(model)]
    if not policies:
        raise Unsupported(why_no_policy(model))
    for policy in policies:
        check_modules(policy.model)
        policy.spec()
        if adapted := lora_layers(policy.model):
            raise Unsupported(f"an adapter ({min(adapted)}), with tp_group or a checkpoint")
        if sharding and tp_group_of(policy.model):
            raise Unsupported("it is sharded already")
        if sharding and not any(weight.is_meta for weight in parameters.values()):
            check_blueprint(policy, {})  # which also catches an interrupted sharding
    specs = shard_specs(model, group.rank, group.size) if sharding else {}
    # An interrupted call may have quantised only the embeddings, which are int8 either way.
    matrices = [parameters[name] for name in quantizable(model)]
    found = _encoding_among(parameters.values() if sharding else matrices)
    if found and (found != encoding or sharding):
        raise Unsupported(f"its weights are {found} already, so load it afresh")

    by_id: dict[int, Encoding] = {}
    if encoding:
        by_id = dict.fromkeys(map(id, matrices), encoding)
        by_id |= {id(weight): "int8" for weight in _embeddings_and_heads(model)}
    floats = {name: id(p) for name, p in parameters.items() if not isinstance(p, QuantizedWeight)}
    return WeightPlan(group.rank, specs, {n: by_id[i] for n, i in floats.items() if i in by_id})


def _embeddings_and_heads(model: nn.Module) -> Iterator[Tensor]:
    for policy, _ in backbones_of(model):
        for path in filter(None, (policy.words, *policy.other_tables)):
            yield policy.model.get_submodule(path).weight
    for module in model.modules():
        head = module.get_output_embeddings() if isinstance(module, PreTrainedModel) else None
        if type(head) is nn.Linear:
            yield head.weight


class NoPretrainedSave(Override):
    """Refuses `save_pretrained`, which would write one rank's shards, or no values, as a model."""

    method = "save_pretrained"

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(
            "a quantised or tensor-parallel model has no Hugging Face form: use fastinf.save"
        )


def encoding_of(model: nn.Module) -> Encoding | None:
    """Returns the encoding of the model's layer weights, or None if it has only floats."""
    return _encoding_among(model.parameters())


def _encoding_among(weights: Iterable[Tensor]) -> Encoding | None:
    return lowest_precision(w.encoding for w in weights if isinstance(w, QuantizedWeight))


def tp_group_of(model: nn.Module) -> TPGroup | None:
    """Returns the group over which the model is sharded, or None if it is not."""
    return next((own.tp_group for own in backbones_in(model).values() if own.tp_group), None)


def shard_specs_of(model: nn.Module) -> dict[str, ShardSpec]:
    """Returns the shard that this rank holds of each sharded parameter, by the model's names."""
    return {
        f"{path}.{name}".lstrip("."): spec
        for path, backbone in backbones_in(model).items()
        for name, spec in backbone.shard_specs.items()
    }


def backbones_in(model: nn.Module) -> dict[str, Backbone]:
    """Returns the override of each replaced backbone, by the path of its module."""
    return {path: own for path, module in model.named_modules() if (own := Backbone.find(module))}


def irreversible_change(model: nn.Module) -> str | None:
    """Returns "sharded" or "quantised" if the model's original weights are gone, or else None."""
    return "sharded" if tp_group_of(model) else "quantised" if encoding_of(model) else None


def check_has_values(model: nn.Module) -> None:
    if on_meta := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise ValueError(f"{on_meta[0]} is on the meta device: pass checkpoint= for its values")


def check_options(quantize: object, device: torch.device | None, group: TPGroup) -> None:
    if quantize not in (None, *QUANTIZATIONS):
        raise ValueError(f'quantize is {quantize!r}, expected "int8", "int4" or None')
    if group.gpu and device and device.type != "cuda":
        raise ValueError(
            f"tp_group works only on GPUs, and the model is for {device}: move it, build it on the "
            "meta device and pass checkpoint=, or use a gloo group"
        )
