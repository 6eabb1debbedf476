"""Writes a model in the flat format, or as a Hugging Face folder."""

import copy
import secrets
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from fastinf.checkpoints import companions, ownership, sentences
from fastinf.checkpoints.configs import CONFIG, GENERATION_CONFIG
from fastinf.checkpoints.formats import flat_writer
from fastinf.checkpoints.staging import stage_of, staged
from fastinf.errors import Unsupported, warn
from fastinf.hf import surgery
from fastinf.hf.weight_plan import shard_specs_of, tp_group_of
from fastinf.parallel.group import TPGroup
from fastinf.policies.blueprint import check_sizes

_HAS_ADAPTER = "{} has an adapter: load it with peft, and call merge_and_unload() first"


def save_flat(saved: Any, folder: Path, more_files: Mapping[str, str] | None = None) -> None:
    """Implements `fastinf.save`. Each rank writes its shards; rank 0 writes the rest and commits.

    `more_files` maps the names of further files in the same commit to their text.
    """
    wrapper = sentences.class_name(saved)
    model = sentences.transformer_of(saved) if wrapper else saved
    sharded, receipts = tp_group_of(model), surgery.collect_receipts(model)
    group = TPGroup(sharded.group, next(model.parameters()).device) if sharded else TPGroup()
    first, stage = group.rank == 0, stage_of(folder)
    # Each save has new file names, so a reader of the previous one can never get mixed weights.
    stem = f"weights-{group.all_gather(secrets.token_hex(4))[0]}"
    with ExitStack() as staging:
        with group.fail_together():
            _check_saveable(model)
            if first:
                staging.enter_context(staged(folder))
                ownership.check_target(folder, replaces_flat=True)
                (stage / stem).touch()
        with group.fail_together():
            if not (stage / stem).exists():
                raise FileNotFoundError(
                    f"{folder} on rank {group.rank} is not the folder of rank 0: a tensor-parallel "
                    "model is saved to one folder that all its ranks share"
                )
        with group.fail_together():
            weights = flat_writer.write_weights(
                model, shard_specs_of(model), group.rank, f"{stage / stem}"
            )
        ranks = group.all_gather({"weights": weights, "receipts": receipts})
        with group.fail_together():
            if first:
                (stage / stem).unlink()
                _write_configs(model, stage)
                if wrapper:
                    sentences.write_modules(saved, stage)
                else:
                    _copy_companions(model, stage, folder)
                for name, text in (more_files or {}).items():
                    (stage / name).write_text(text, encoding="utf-8")
                flat_writer.write_manifest(ranks, wrapper, stage, folder)
                staging.close()


def save_huggingface(model: Any, folder: Path) -> None:
    """Writes what `save_pretrained` does, with the tokenizer's files, in one commit."""
    if getattr(model, "peft_config", None):
        raise ValueError(_HAS_ADAPTER.format("the model"))
    with staged(folder) as stage:
        ownership.check_target(folder, replaces_flat=False)
        twin = copy.copy(model)
        if model.can_generate():  # transformers loads options that it then refuses to save
            twin.generation_config = GenerationConfig()
        twin.save_pretrained(stage)
        _write_generation_config(model, stage)
        _copy_companions(model, stage, folder)
        ownership.reconcile(stage, folder)


def _check_saveable(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"expected a transformers model, found {type(model).__name__}")
    if getattr(model, "is_quantized", False):
        raise ValueError("a model that another tool has quantised has no flat form")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device, so there is nothing to save")
        if ".base_layer." in name:
            raise ValueError(_HAS_ADAPTER.format(name))
    try:
        check_sizes(model, shard_specs_of(model))
    except Unsupported as mismatch:
        raise ValueError(
            f"this {type(model).__name__} would not load again, so it is not saved: set its config "
            f"to fit its weights. Reason: {mismatch}"
        ) from None


def _write_configs(model: Any, stage: Path) -> None:
    config = copy.deepcopy(model.config)
    known = (
        cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")
    )
    config.architectures, config.dtype = [next(known, type(model)).__name__], model.dtype
    config.to_json_file(stage / CONFIG)
    _write_generation_config(model, stage)


def _write_generation_config(model: Any, stage: Path) -> None:
    if model.can_generate():
        path = stage / GENERATION_CONFIG
        model.generation_config.to_json_file(path, keys_to_pop=["compile_config"])


def _copy_companions(model: PreTrainedModel, stage: Path, folder: Path) -> None:
    if companions.gguf_file_of(model):
        if tokenizer := companions.load_tokenizer(model):
            tokenizer.save_pretrained(stage)
    elif origin := companions.origin_of(model):
        for name in set().union(*companions.files_in(origin).values()):
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(origin / name, stage / name)
    elif model.name_or_path and not any(companions.files_in(folder).values()):
        warn(
            f"{folder} gets no tokenizer, as {model.name_or_path}, where the model came "
            "from, is not there: save the tokenizer into the folder yourself"
        )
