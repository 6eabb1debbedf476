"""Maps a checkpoint's tensor names to a model's, and describes any that do not fit."""

import copy
import difflib
import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fastinf.checkpoints.imported import ImportedTensor
from fastinf.checkpoints.lazy import Concat, LazyTensor, Tensors

# Buffers that older releases of transformers saved, and that are now computed.
_COMPUTED = r"(^|\.)((attn|attention)\.(masked_)?bias|inv_freq|position_ids|embed_positions)$"
_LISTED = 10


def to_model_names(tensors: Tensors, model: nn.Module) -> Tensors:
    """Renames tensors for the model, dropping whichever prefix makes the most names fit."""
    targets = model.state_dict()
    if tensors.keys() <= targets.keys():
        return tensors
    prefixes = Counter(name[: dot.end()] for name in tensors for dot in re.finditer(r"\.", name))
    best: Tensors = {}
    best_count = -1
    for prefix in ["", *(p for p, count in prefixes.items() if 2 * count > len(tensors))]:
        stripped = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        if len(stripped) == len(tensors):
            found = _converted(stripped, model, targets)
            if (count := len(found.keys() & targets.keys())) > best_count:
                best, best_count = found, count
    return best


def _converted(tensors: Tensors, model: nn.Module, targets: dict[str, Tensor]) -> Tensors:
    """Applies `from_pretrained`'s conversions: the base prefix, old names and stacked experts."""
    if not isinstance(model, PreTrainedModel):
        return tensors
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    found: Tensors = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for name in sorted(tensors, key=loading.dot_natural_key):
        rename = partial(loading.rename_source_key, name)
        new, pattern = rename(renamings, converters, model.base_model_prefix, targets)
        if new not in targets:
            new, pattern = rename([], [], model.base_model_prefix, targets)
        if new not in targets and name == "lm_head.weight" and "embed_out.weight" in targets:
            new = "embed_out.weight"  # GPT-NeoX's head, from a newer transformers than this one
        if pattern is not None:
            groups.setdefault(new, []).append((name, pattern))
        elif found.setdefault(new, tensors[name]) is not tensors[name]:
            found[f"{new} (again, as {name})"] = tensors[name]
    for new, members in groups.items():
        rule = next(rule for rule in converters if members[0][1] in rule.source_patterns)
        try:
            if _stacks_experts(rule):
                found[new] = _stacked(rule, members, tensors)
            else:
                found |= _convert(rule, new, members, tensors, model)
        except (RuntimeError, ValueError):  # left under their own names, they are reported
            found |= {name: tensors[name] for name, _ in members}
    return found


def _stacks_experts(rule: Any) -> bool:
    stack, *rest = rule.operations
    kinds = [type(stack), *map(type, rest)]
    joins = [loading.Concatenate] * (len(rule.source_patterns) > 1)
    return kinds == [loading.MergeModulelist, *joins] and stack.dim == 0


def _stacked(rule: Any, members: list[tuple[str, str]], tensors: Tensors) -> LazyTensor:
    """Stacks experts as the rule would, but lazily, so that they can be read a slice at a time."""
    sources = []
    for source in rule.source_patterns:
        names = [name for name, pattern in members if pattern == source]
        numbers = [int(re.findall(r"\.(\d+)\.", name)[-1]) for name in names]
        if not names or numbers != list(range(len(names))):
            raise ValueError("an expert is missing")
        sources.append([tensors[name] for name in names])
    dim = rule.operations[-1].dim % (1 + len(sources[0][0].shape))
    imported = [part for parts in sources for part in parts if isinstance(part, ImportedTensor)]
    if len(imported) == len(members) and dim < 2:
        sizes = list(map(len, sources))
        return ImportedTensor.join(
            imported, lambda rows: torch.cat(torch.stack(rows).split(sizes), dim)
        )
    return Concat([Concat([part.view(lambda t: t[None]) for part in own]) for own in sources], dim)


def _convert(
    rule: Any, first: str, members: list[tuple[str, str]], tensors: Tensors, model: Any
) -> Tensors:
    def run(*, values: bool) -> dict[str, Tensor]:
        own = copy.deepcopy(rule)
        for name, pattern in members:
            own.add_tensor(
                first, name, pattern, tensors[name].read() if values else tensors[name].meta
            )
        results = own.convert(first, model=model, config=model.config)
        return {k: v[0] if isinstance(v, list) else v for k, v in results.items()}

    def read(name: str) -> Tensor:
        return run(values=True)[name]

    shapes = run(values=False)
    return {
        name: LazyTensor(meta, partial(read, name), mapped=False) for name, meta in shapes.items()
    }


def unexpected_names(names: Collection[str], model: nn.Module) -> tuple[list[str], list[str]]:
    """Divides names that the model lacks into those in its own layers, and those of other heads."""
    patterns = [_COMPUTED, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    computed = dict(model.named_buffers(remove_duplicate=False))
    base = f"{getattr(model, 'base_model_prefix', '')}."
    trunks = {name.partition(".")[0] for name in getattr(model, "base_model", model).state_dict()}
    layers = {name.rpartition(".")[0] for name in model.state_dict()}
    inside: list[str] = []
    outside: list[str] = []
    for name in sorted(names, key=loading.dot_natural_key):
        if name not in computed and not any(re.search(pattern, name) for pattern in patterns):
            in_backbone = name.removeprefix(base).partition(".")[0] in trunks
            (inside if in_backbone or name.rpartition(".")[0] in layers else outside).append(name)
    return inside, outside


def describe_mismatch(missing: list[str], unexpected: list[str], wrong: Mapping[str, str]) -> str:
    def near(name: str, others: list[str], where: str) -> str:
        close = difflib.get_close_matches(name, others, n=1, cutoff=0.7)
        return f"{name} (the {where} has {close[0]})" if close else name

    sections = {
        "missing": (missing, lambda name: near(name, unexpected, "checkpoint")),
        "unexpected": (unexpected, lambda name: near(name, missing, "model")),
        "mis-shaped": (list(wrong), lambda name: f"{name} {wrong[name]}"),
    }
    lines = []
    for title, (names, describe) in sections.items():
        if names:
            lines += [f"{len(names)} {title}:", *(f"  {describe(n)}" for n in names[:_LISTED])]
            lines += [f"  {line}" for line in _condensed(names[_LISTED:])]
    return "\n".join(lines)


def _condensed(names: list[str]) -> list[str]:
    """Merges names that differ only in their first number into one line."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for name in names:
        start, number, end = (*re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1), "", "")[:3]
        numbers.setdefault((start, end), []).append(number)
    return [
        f"{start}{found[0] if len(found) == 1 else '{' + ','.join(found) + '}'}{end}"
        for (start, end), found in numbers.items()
    ]
