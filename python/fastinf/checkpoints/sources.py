"""Detects a checkpoint's format."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastinf.checkpoints import (
    description,
    flat,
    huggingface,
    injection,
    limits,
    megatron,
    metaseq,
    training,
)
from fastinf.checkpoints.description import Description
from fastinf.checkpoints.files import read_json, require
from fastinf.checkpoints.ranks import join_ranks
from fastinf.checkpoints.states import State, read_state, union, weights_in
from fastinf.checkpoints.stored import Checkpoint

Source = str | os.PathLike[str] | Mapping[str, Any]

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_FOLDER_MARKERS = ("config.json", "latest", flat.MANIFEST)
_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def open_checkpoint(source: Source, base_dir: str | os.PathLike[str] | None = None) -> Checkpoint:
    """Reads headers only. A relative path is looked for in `base_dir` first."""
    if isinstance(source, Mapping):
        with limits.reading(Checkpoint.name):
            if source.keys() & description.KEYS and not weights_in(source):
                return _described(Description(source, None, base_dir))
            return _states([source])
    if not isinstance(source, str | os.PathLike) or source == "":
        raise TypeError(f"the checkpoint is {source!r:.60}, expected a path, a hub name or a dict")
    path = Path(source).expanduser()
    if base_dir and (based := Path(base_dir).expanduser() / path).exists():
        path = based
    if path.name == description.FILES[0] and not path.exists() and flat.is_flat(path.parent):
        path = path.parent  # where DeepSpeed's users look for what save_mp_checkpoint_path wrote
    repository = None
    if isinstance(source, str) and _names_repository(source) and not path.exists():
        path, repository = huggingface.download(source, (flat.MANIFEST, *description.FILES)), source
    path = path.absolute()
    with limits.reading(path):
        if listing := _description_at(path):
            found = _described(Description(read_json(listing), listing, base_dir))
        else:
            found = _path(path)
    if listing and listing.with_name("config.json").exists():
        found = replace(found, folder=listing.parent)
    return replace(found, name=os.fspath(source), repository=repository)


def _description_at(path: Path) -> Path | None:
    if path.is_file():
        other = path.name.endswith(".index.json") or path.name in _FOLDER_MARKERS
        return path if path.suffix.lower() == ".json" and not other else None
    if flat.is_flat(path) or any((path / name).exists() for name in huggingface.WEIGHTS):
        return None
    return next(filter(Path.is_file, (path / name for name in description.FILES)), None)


def _names_repository(source: str) -> bool:
    return bool(_REPOSITORY.fullmatch(source)) and not source.endswith((*_SUFFIXES, ".json"))


def _path(path: Path, version: Any = None) -> Checkpoint:
    if path.is_file() and path.name in _FOLDER_MARKERS:
        path = path.parent
    found = _folder(path, version) if path.is_dir() else _file(path, version)
    return replace(found, folder=path if path.is_dir() else path.parent)


def _folder(folder: Path, version: Any) -> Checkpoint:
    if flat.is_flat(folder):
        return flat.read(folder)
    for name in huggingface.WEIGHTS:
        if (folder / name).exists():
            return _file(folder / name, version)
    for name in ("latest", "latest_checkpointed_iteration.txt"):
        if (folder / name).is_file():
            with (folder / name).open(encoding="utf-8-sig") as file:
                tag = file.read(limits.NAME_LENGTH).strip()
            tag = f"iter_{int(tag):07d}" if name != "latest" and tag.isdecimal() else tag
            require([folder / tag], f"named in {folder / name}")
            if (folder / tag).resolve() != folder.resolve():
                return _folder(folder / tag, version)
    names = sorted(path.name for path in folder.iterdir())
    if any(map(training.FILE.fullmatch, names)):
        return _states(training.read_ranks(folder), version)
    if any(re.fullmatch(r"mp_rank_\d+(_\d+)?", name) for name in names):
        return _states(megatron.read_ranks(folder), version)
    files = [folder / name for name in names if name.endswith(_SUFFIXES)]
    if len({metaseq.stem_of(file) or file for file in files}) == 1:
        return _file(files[0], version)
    raise FileNotFoundError(
        f"found no single checkpoint in {folder}: pass the file or folder that is one "
        f"(it holds {', '.join(names[:12]) or 'nothing'}{', ...' * (len(names) > 12)})"
    )


def _file(path: Path, version: Any) -> Checkpoint:
    if parts := metaseq.files_of(path):
        return _states([metaseq.read_part(shards) for shards in parts])
    require([path], "there is no such file or folder")
    if path.name.endswith(".index.json"):
        return huggingface.read_index(path)
    if training.FILE.fullmatch(path.name):
        return _states(training.read_ranks(path.parent, masters="_optim_" in path.name), version)
    if path.name == megatron.FILE and path.parent.name.startswith("mp_rank_"):
        return _states(megatron.read_ranks(path.parent.parent), version)
    return _states([metaseq.read_part([path])], version)


def _described(found: Description) -> Checkpoint:
    files, version = found.files, found.megatron_version
    paths = [*files, *(path for rank in found.ranks for path in rank)]
    # These formats' own names say which files belong together.
    if len(paths) == 1 or all(training.FILE.fullmatch(path.name) for path in paths):
        if len({path.parent for path in paths}) > 1:
            raise ValueError(f"{paths[0]} and {paths[-1]} are not of one checkpoint")
        return _path(paths[0], version)
    if metaseq.files_of(paths[0]):
        return _path(paths[0])
    if megatron.recognises(weights_in(read_state(paths[0]))):
        checkpoint = _states([read_state(path) for path in paths], version)
    else:
        whole = union(files)
        checkpoint = _states([whole | union(rank) for rank in found.ranks] or [whole])
    return replace(checkpoint, folder=paths[0].parent)


def _states(states: list[State], version: Any = None) -> Checkpoint:
    """One state for each tensor-parallel rank."""
    ranks = [weights_in(state) for state in states]
    if not ranks[0]:
        keys = ", ".join(map(str, list(states[0])[:12]))
        raise ValueError(f"the checkpoint holds no tensors with values (keys found: {keys})")
    if megatron.recognises(ranks[0]):
        return megatron.read(states, version)
    if metaseq.recognises(ranks[0]):
        return metaseq.read(states)
    if len(ranks) > 1 or any(name.endswith(injection.MARKER) for name in ranks[0]):
        return Checkpoint(partial(join_ranks, ranks))
    return Checkpoint(lambda model: ranks[0])
