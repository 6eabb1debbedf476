"""Builds a model from a checkpoint, quantised and sharded as asked."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fastinf.checkpoints import building, companions, sentences
from fastinf.checkpoints.configs import Config, find_config, read_generation_config
from fastinf.checkpoints.dtypes import Dtype, read_dtype
from fastinf.checkpoints.lazy import Checkpoint, Pretrained
from fastinf.checkpoints.sources import Source, no_commits, open_checkpoint
from fastinf.errors import Unsupported, printable_errors
from fastinf.hf import shortcuts, surgery
from fastinf.hf.adapters import require_peft
from fastinf.hf.weight_plan import WeightUpdate, check_options
from fastinf.kernels.weight import Quantization
from fastinf.parallel.group import TPGroup


def load_model(
    source: Source,
    config: Config | None = None,
    device: torch.device | str | int | None = None,
    dtype: Dtype | None = None,
    quantize: Quantization | None = None,
    tp_group: "torch.distributed.ProcessGroup | None" = None,
    revision: str | None = None,
    variant: str | None = None,
    *,
    causal: bool = False,
) -> Any:
    """Loads a model that is ready for `activate`. With `causal`, it has its language-model head."""
    device = None if device is None else torch.device(device)
    group = TPGroup(tp_group, device)
    with ExitStack() as lock:
        with group.fail_together():
            check_options(quantize, device, group)
            dtype = read_dtype(dtype)
            lock.enter_context(no_commits(source))
            checkpoint = open_checkpoint(source, revision=revision, variant=variant)
            checkpoint, adapter = _without_adapter(checkpoint, quantize, group)
            model, update = _build(checkpoint, config, dtype, quantize, group, causal=causal)
        wrapper = None if causal else checkpoint.wrapper
        if not wrapper:  # every file that is still to be read is open, so saves may go on
            lock.close()
        with group.fail_together():
            _finish(model, update, device or group.gpu)
            if adapter:
                model.load_adapter(adapter.name, adapter_kwargs={"revision": adapter.revision})
        receipts = checkpoint.receipts[group.rank] if len(checkpoint.receipts) == group.size else {}
        if not receipts and group.size == 1:
            receipts = shortcuts.prepare_backbones(model)
        surgery.install(model, strict=False)
        surgery.attach_receipts(model, receipts)
        if wrapper and checkpoint.folder:
            with group.fail_together():
                model = sentences.assemble(wrapper, checkpoint.folder, model)
    return model


def load_stock(
    source: Source,
    config: Config | None,
    device: torch.device,
    dtype: Dtype | None,
    revision: str | None = None,
    variant: str | None = None,
) -> PreTrainedModel:
    """Loads a model unsharded and unquantised, and leaves it on its stock forward."""
    with no_commits(source):
        checkpoint = open_checkpoint(source, revision=revision, variant=variant)
        if checkpoint.pretrained:  # whose quantised weights, if any, transformers keeps
            checkpoint = replace(checkpoint, encoding=None)
        if checkpoint.encoding:
            raise ValueError(
                f"{checkpoint.name} holds {checkpoint.encoding} weights, which have no Hugging "
                "Face form: use the float checkpoint that it was made from"
            )
        model, update = _build(checkpoint, config, read_dtype(dtype), None, TPGroup())
    with printable_errors():
        _finish(model, update, device)
    return model


def outline(
    source: Source, config: Config | None, revision: str | None, variant: str | None
) -> PreTrainedModel:
    """Returns a checkpoint's model on the meta device, in its own dtype, and reads no weights."""
    with no_commits(source):
        checkpoint = open_checkpoint(source, revision=revision, variant=variant)
        checkpoint = checkpoint.base() if checkpoint.base else checkpoint
        found, _ = find_config(checkpoint, config)
        cls = building.model_class(checkpoint, found, causal=False)
        return building.build_on_meta(checkpoint, cls, found, None, causal=True)


def _without_adapter(
    checkpoint: Checkpoint, quantize: Quantization | None, group: TPGroup
) -> tuple[Checkpoint, Pretrained | None]:
    """Returns an adapter's base and the adapter, if only fastinf can load that base as asked."""
    if checkpoint.base and checkpoint.pretrained:
        require_peft(checkpoint.pretrained.adapter)
        if group.size == 1:
            base = checkpoint.base()
            if quantize or base.encoding or not base.pretrained:
                return base, checkpoint.pretrained
    return checkpoint, None


def _build(
    checkpoint: Checkpoint,
    given: Config | None,
    dtype: torch.dtype | None,
    quantize: Quantization | None,
    group: TPGroup,
    *,
    causal: bool = False,
) -> tuple[Any, WeightUpdate | None]:
    """Returns a model that transformers has loaded, or a meta model and the update to load it."""
    config, folder = find_config(checkpoint, given)
    cls, source = building.model_class(checkpoint, config, causal=causal), checkpoint.pretrained
    model = update = None
    is_plain = not quantize and group.size == 1
    if is_plain and not checkpoint.encoding:
        model = building.from_pretrained(checkpoint, cls, config, dtype)
    if model is None:
        model = building.build_on_meta(checkpoint, cls, config, dtype, causal=causal)
        try:
            # A tensor that is left over from a quantised layer would have changed its result.
            lenient = bool(source) and not checkpoint.encoding
            update = WeightUpdate(model, checkpoint, quantize, group, lenient=lenient)
        except Unsupported as obstacle:
            if not (is_plain and source):
                raise
            # The kernels cannot run this family, so transformers and the tool's own library may.
            stock = replace(checkpoint, encoding=None, refusal=str(obstacle))
            return _build(stock, given, dtype, None, group, causal=causal)
    # The name and the generation config follow `config=`, whose path `from_pretrained` never sees.
    model.name_or_path = model.config.name_or_path = config.name_or_path
    if checkpoint.file and given is None:
        model.name_or_path = model.config.name_or_path = str(checkpoint.file)
    if folder and model.can_generate():
        found = read_generation_config(folder, or_config=bool(source) and given is None)
        model.generation_config = found or model.generation_config
    if checkpoint.folder and checkpoint.repository == config.name_or_path:
        companions.record_revision(model, checkpoint.folder.name)
    return model, update


def _finish(model: nn.Module, update: WeightUpdate | None, device: torch.device | None) -> None:
    if update:
        update.apply(device)
    elif device is not None:
        model.to(device)
