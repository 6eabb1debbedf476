"""Puts weights into a model, from a checkpoint or from the model's own float parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import repeat
from operator import setitem
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from fastinf.checkpoints import limits
from fastinf.checkpoints.buffers import compute_buffers
from fastinf.checkpoints.imported import ImportedTensor
from fastinf.checkpoints.lazy import Checkpoint, LazyTensor, Tensors
from fastinf.checkpoints.names import describe_mismatch, to_model_names, unexpected_names
from fastinf.checkpoints.plan import WeightBuilder, WeightPlan, adopt_encodings, quantizing
from fastinf.errors import warn
from fastinf.kernels.weight import QUANTIZATIONS
from fastinf.policies.binding import is_transposed, module_and_leaf
from fastinf.quant.quantizer import check_range

_QUIET_SECONDS = 1  # before the progress bar shows


@dataclass(frozen=True)
class Loader:
    """A load that has passed its checks. Only `apply` changes the model."""

    model: nn.Module
    plan: WeightPlan
    weights: list[tuple[list[str], LazyTensor]]  # each rank's shard, with all its tied names
    untied: list[str] = field(default_factory=list)  # tied in the model, but not in the checkpoint
    buffers: dict[str, Tensor] = field(default_factory=dict)  # computed, as no checkpoint has them

    def apply(self, device: torch.device | None, before_change: Callable[[], None]) -> None:
        """Loads one weight at a time, so that memory never holds two models.

        Real tensors stay on their device, and meta tensors are created on `device`.
        `before_change` is called just before each sharded or quantised parameter is put in.
        """
        model, plan = self.model, self.plan
        was_meta = any(parameter.is_meta for parameter in model.parameters())
        real = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
        device = device or next(real, torch.device("cpu"))
        # Largest first, so that the largest temporaries come while the model is emptiest.
        weights = sorted(self.weights, key=lambda entry: -entry[1].meta.numel())
        total = sum(tensor.meta.nbytes for _, tensor in weights)
        options = {"unit": "B", "unit_scale": True, "delay": _QUIET_SECONDS, "leave": False}
        if plan.rank:
            options["disable"] = True
        with (
            torch.inference_mode(False),
            logging.tqdm(desc="Loading weights", total=total, **options) as bar,
        ):
            planned = {names[0]: tensor for names, tensor in weights if names[0] in plan}
            builder = WeightBuilder(model, plan, planned, device)
            for names, tensor in weights:
                if names[0] in plan:
                    value: Tensor = nn.Parameter(builder.build(names[0]), requires_grad=False)
                    before_change()
                else:
                    value = self._load_plain(names[0], tensor, device)
                _assign(model, names, value)
                bar.update(tensor.meta.nbytes)
        for name, buffer in self.buffers.items():
            _assign(model, [name], buffer.to(device))
        for module in model.modules():
            if self.untied and isinstance(module, PreTrainedModel):
                # Otherwise the next `tie_weights` would undo the load.
                module.config.tie_word_embeddings, module.all_tied_weights_keys = False, {}
        if was_meta:
            model.eval()

    def _load_plain(self, name: str, tensor: LazyTensor, device: torch.device) -> Tensor:
        """Copies into the model's own tensor where that is possible, or else returns a new one."""
        target = getattr(*module_and_leaf(self.model, name))
        if target.is_meta or name in self.untied:
            value = tensor.materialize(device if target.is_meta else target.device, target.dtype)
            is_parameter = isinstance(target, nn.Parameter)
            return nn.Parameter(value, target.requires_grad) if is_parameter else value
        with torch.inference_mode(target.is_inference()):
            tensor.copy_to(target.detach())
        return target


def from_model(model: nn.Module, plan: WeightPlan) -> Loader:
    """Returns the loader that shards and quantises a model's own parameters.

    If it is interrupted, each parameter is either done or untouched.
    """
    tied: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in plan.encodings:
            with quantizing(name):
                check_range(parameter)
        if name in plan:
            tied.setdefault(id(parameter), []).append(name)

    def lazy(name: str) -> LazyTensor:
        # It looks the parameter up by name, as a reference would keep the floats alive.
        meta = torch.empty_like(model.get_parameter(name), device="meta")
        whole = LazyTensor(meta, lambda: model.get_parameter(name).detach(), mapped=True)
        return whole.shard(plan.shard_specs.get(name), plan.rank)

    return Loader(model, plan, [(names, lazy(names[0])) for names in tied.values()])


def from_checkpoint(
    checkpoint: Checkpoint, model: nn.Module, plan: WeightPlan, *, lenient: bool = False
) -> Loader:
    """Returns the loader for a checkpoint, or raises if that does not give every weight.

    Extra tensors in the model's own layers are an error too, or with `lenient` a warning.
    """
    _check_loadable(model)
    with limits.reading(checkpoint.name):
        tensors = to_model_names(checkpoint.tensors(model), model)
    targets = _targets(model)
    groups = _tied_groups(model, targets)

    missing = _missing(groups, tensors)
    unexpected, unused = unexpected_names(tensors.keys() - targets.keys(), model)
    if lenient:
        unexpected, unused = [], unexpected + unused
    tensors = {name: tensors[name] for name in targets if name in tensors}
    for name, tensor in tensors.items():
        if isinstance(tensor, ImportedTensor) and is_transposed(model, name):
            tensors[name] = replace(tensor, transposed=True)
    wrong = {}
    for name, tensor in tensors.items():
        dtype, target = tensor.meta.dtype, targets[name]
        if target.is_floating_point() and (not dtype.is_floating_point or dtype.itemsize == 1):
            raise ValueError(f"{name} is {dtype}: quantised weights do not load")
        if tensor.shape != target.shape:
            wrong[name] = f"is {list(tensor.shape)}, the model's is {list(target.shape)}"
    if missing or unexpected or wrong:
        raise ValueError(
            f"{checkpoint.name} does not fit this {type(model).__name__}, which is unchanged.\n"
            + describe_mismatch(missing, unexpected + unused, wrong)
        )
    is_imported = checkpoint.encoding not in (None, *QUANTIZATIONS)
    for name, tensor in () if is_imported else tensors.items():
        needed = plan.encodings.get(name, "floats")
        if tensor.encoding not in (None, needed):
            raise ValueError(
                f"{name} is {tensor.encoding} in {checkpoint.name}, where this model needs "
                f"{needed}: use the float checkpoint that it was made from"
            )
        if checkpoint.encoding and not tensor.encoding:  # such as a resized head: it stays float
            plan.encodings.pop(name, None)
    if unused:
        warn(
            f"{type(model).__name__} has no place for these tensors of {checkpoint.name}: "
            + ", ".join(unused)
        )

    def shard(name: str) -> LazyTensor:
        try:
            return tensors[name].shard(plan.shard_specs.get(name), plan.rank)
        except ValueError as error:
            raise ValueError(
                f"{name} of {checkpoint.name} cannot be loaded this way: {error}. To convert, load "
                "the float checkpoint with quantize= and the tp_group that you need, and save that"
            ) from None

    weights, untied = [], []
    for names in groups:
        first, *others = (name for name in names if name in tensors)
        different = [name for name in others if not _are_equal(tensors[name], tensors[first])]
        weights += [([name], shard(name)) for name in different]
        weights.append(([name for name in names if name not in different], shard(first)))
        untied += different
    if untied:
        warn(f"untying {', '.join(untied)}, which the checkpoint gives other values")
    if is_imported:
        weights = adopt_encodings(model, plan, weights)
    return Loader(model, plan, weights, untied, compute_buffers(model))


def missing_weights(checkpoint: Checkpoint, model: nn.Module) -> list[str]:
    """Returns the names of the model's weights that the checkpoint does not give."""
    tensors = to_model_names(checkpoint.tensors(model), model)
    return _missing(_tied_groups(model, _targets(model)), tensors)


def _targets(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: target for name, target in state.items() if isinstance(target, Tensor)}


def _are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Compares tied tensors. A head that was quantised apart from its embedding differs from it."""
    if isinstance(first, ImportedTensor) or isinstance(second, ImportedTensor):
        return first is second
    return first.equals(second)


def _missing(groups: list[list[str]], tensors: Tensors) -> list[str]:
    return [names[0] for names in groups if tensors.keys().isdisjoint(names)]


def _check_loadable(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(module, "is_quantized", False):
            raise ValueError("a quantised model cannot take a checkpoint: build a plain one")
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise ValueError(
                "an offloaded model cannot take a checkpoint: build it on meta instead"
            )


def _tied_groups(model: nn.Module, targets: dict[str, Tensor]) -> list[list[str]]:
    """Groups the names of tied tensors. It asks the config too: building on meta can lose ties."""
    owners: dict[str, str] = {}
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            at = f"{path}." if path else ""
            owners |= {at + k: at + v for k, v in module.get_expanded_tied_weights_keys().items()}
    groups: dict[int, list[str]] = {}
    for name, target in targets.items():
        owner = targets.get(owners.get(name, name), target)
        groups.setdefault(id(owner if owner.shape == target.shape else target), []).append(name)
    return list(groups.values())


def _assign(model: nn.Module, names: list[str], tensor: Tensor) -> None:
    """Sets the parameter or buffer that has these names."""
    owners = [module_and_leaf(model, name) for name in names]
    tables: list[Any] = [
        own._buffers if leaf in own._buffers else own._parameters for own, leaf in owners
    ]
    # No Python code runs between the assignments, so Ctrl-C cannot untie a tied weight.
    list(map(setitem, tables, [leaf for _, leaf in owners], repeat(tensor)))
