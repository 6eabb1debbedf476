"""Finds a checkpoint, detects its format and opens it with that format's reader."""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

from fastinf.checkpoints import limits
from fastinf.checkpoints.configs import CONFIG
from fastinf.checkpoints.files import is_gguf, read_json, require
from fastinf.checkpoints.formats import (
    deepspeed_injection,
    deepspeed_json,
    deepspeed_training,
    flat,
    huggingface,
    megatron,
    metaseq,
    prequantized,
)
from fastinf.checkpoints.formats.deepspeed_json import Description
from fastinf.checkpoints.formats.deepspeed_ranks import join_ranks
from fastinf.checkpoints.hub_names import (
    GGUF,
    WEIGHT_SUFFIXES,
    gguf_parts,
    hub_file,
    names_repository,
)
from fastinf.checkpoints.lazy import Checkpoint, Pretrained
from fastinf.checkpoints.staging import unchanging
from fastinf.checkpoints.states import State, read_state, union, weights_in
from fastinf.errors import Unsupported

Source = str | os.PathLike[str] | Mapping[str, Any]

_FOLDER_MARKERS = (CONFIG, huggingface.ADAPTER, "latest", flat.MANIFEST)
_INDEX = re.compile(r"\.index(\.[^.]+)?\.json$")  # a variant stands before the last dot


def open_checkpoint(
    source: Source,
    base_dir: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    variant: str | None = None,
) -> Checkpoint:
    """Opens a checkpoint, reading only headers. A relative path is tried in `base_dir` first."""
    if isinstance(source, Mapping):
        _check_unset("a dict", revision=revision, variant=variant)
        with limits.reading(Checkpoint.name):
            if source.keys() & deepspeed_json.KEYS and not weights_in(source):
                return _described(Description(source, None, base_dir))
            return _states([source])
    if not isinstance(source, str | os.PathLike) or source == "":
        raise TypeError(f"the checkpoint is {source!r:.60}, expected a path, a hub name or a dict")
    path, repository = _locate(source, base_dir, revision)
    with limits.reading(path):
        found = _hugging_face(path, repository, revision, variant)
        if found is None:
            _check_unset(f"{source}, which is no Hugging Face folder", variant=variant)
            found = _other_format(path, base_dir)
    if found.pretrained and found.pretrained.adapter:
        return replace(found, name=os.fspath(source))
    return replace(found, name=os.fspath(source), repository=repository)


def no_commits(source: Source, base_dir: Any = None) -> AbstractContextManager[None]:
    """Keeps saves from changing the source's folder. It does nothing for any other source."""
    if isinstance(source, str | os.PathLike):
        path = _local_path(source, base_dir)
        folder = path.parent if path.suffix == ".json" and not path.is_dir() else path
        if folder.is_dir() and os.access(folder, os.R_OK):
            return unchanging(folder)
    return nullcontext()


def _local_path(source: str | os.PathLike[str], base_dir: Any) -> Path:
    path = Path(source).expanduser()
    if base_dir and (based := Path(base_dir).expanduser() / path).exists():
        path = based
    if path.name == deepspeed_json.FILES[0] and not path.exists() and flat.is_flat(path.parent):
        path = path.parent  # where DeepSpeed's users look for what save_mp_checkpoint_path wrote
    return path.absolute()


def _locate(
    source: str | os.PathLike[str], base_dir: Any, revision: str | None
) -> tuple[Path, str | None]:
    """Returns the source's local path, and its repository's name if it comes from the Hub."""
    path = _local_path(source, base_dir)
    if isinstance(source, str) and names_repository(source) and not path.exists():
        return huggingface.download_configs(source, revision), source
    if isinstance(source, str) and (named := hub_file(source)) and not path.parent.exists():
        return huggingface.download_files(named[0], gguf_parts(named[1]), revision), None
    return path, None


def _check_unset(source: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name}={value!r} means nothing for {source}")


def _hugging_face(
    path: Path, repository: str | None, revision: str | None, variant: str | None
) -> Checkpoint | None:
    """Opens a Hugging Face folder, or returns None if `from_pretrained` would not load it."""
    folder = path.parent if path.is_file() and path.name in (CONFIG, huggingface.ADAPTER) else path
    if not folder.is_dir() or (flat.is_flat(folder) and not (variant or repository)):
        return None
    source = Pretrained(repository or str(folder), revision, variant)
    if (folder / huggingface.ADAPTER).is_file():
        return _adapted(replace(source, adapter=folder / huggingface.ADAPTER), folder, repository)
    return _weights_of(source, folder, repository) if (folder / CONFIG).exists() else None


def _weights_of(source: Pretrained, folder: Path, repository: str | None) -> Checkpoint | None:
    """Opens the weights that `from_pretrained` would read, or returns None if it finds none."""
    variant = source.variant
    try:
        files = huggingface.resolve_weights(source.name, folder, source.revision, variant)
    except Exception:  # any other format's reader will say what is wrong
        markers = (flat.MANIFEST, *deepspeed_json.FILES)
        if variant or (
            repository and not huggingface.download_all(repository, folder.name, markers)
        ):
            raise
        return None
    read = cache(
        lambda: _file(files[0], None) if len(files) == 1 else huggingface.read_shards(files)
    )
    source = replace(source, files=files)
    found = Checkpoint(lambda model: read().tensors(model), folder=folder, pretrained=source)
    if not (options := read_json(folder / CONFIG).get("quantization_config")):
        return found
    try:
        scheme = prequantized.scheme_of(options)
    except Unsupported as obstacle:
        return replace(found, refusal=str(obstacle))
    return replace(
        found,
        tensors=lambda model: scheme.weights(found.tensors(model), model),
        encoding=scheme.encoding,
    )


def _adapted(source: Pretrained, folder: Path, repository: str | None) -> Checkpoint:
    """Opens an adapter, as its base's config with no tensors: only transformers can load it."""

    def refuse(model: object) -> NoReturn:
        raise ValueError(
            "it has an adapter, which only fastinf.load applies, with no tp_group: merge it with "
            "peft's merge_and_unload() and save that, or name the base model's weights to do "
            "without it"
        )

    if repository or not (folder / CONFIG).exists():
        base = read_json(folder / huggingface.ADAPTER).get("base_model_name_or_path")
        if not (base and isinstance(base, str)):
            raise ValueError(f"{source.adapter} names no base_model_name_or_path")
        folder, repository = _locate(base, None, source.revision)
        needed = folder if folder.is_file() else folder / CONFIG  # a GGUF file has its own config
        require([needed], f"{source.adapter} names it as the adapter's base model")
    open_base = partial(_base_of_adapter, folder, repository, source.revision, source.variant)
    return Checkpoint(
        refuse, folder=folder, repository=repository, pretrained=source, base=open_base
    )


def _base_of_adapter(
    folder: Path, repository: str | None, revision: str | None, variant: str | None
) -> Checkpoint:
    with limits.reading(folder):
        if folder.is_file() or flat.is_flat(folder):
            found = _other_format(folder, None)
        else:
            source = Pretrained(repository or str(folder), revision, variant)
            found = _weights_of(source, folder, repository) or _other_format(folder, None)
    return replace(found, name=repository or str(folder), repository=repository)


def _other_format(path: Path, base_dir: Any) -> Checkpoint:
    listing = _description_at(path)
    if listing is None:
        return _path(path)
    found = _described(Description(read_json(listing), listing, base_dir))
    return replace(found, folder=listing.parent) if listing.with_name(CONFIG).exists() else found


def _description_at(path: Path) -> Path | None:
    if path.is_file():
        other = _INDEX.search(path.name) or path.name in _FOLDER_MARKERS
        return path if path.suffix.lower() == ".json" and not other else None
    if flat.is_flat(path) or huggingface.weight_files(path):
        return None
    return next(filter(Path.is_file, (path / name for name in deepspeed_json.FILES)), None)


def _path(path: Path, version: Any = None) -> Checkpoint:
    if path.name == flat.MANIFEST and flat.is_flat(path.parent):
        return replace(flat.read(path.parent), folder=path.parent)
    if path.is_file() and path.name in _FOLDER_MARKERS:
        path = path.parent
    found = _folder(path, version) if path.is_dir() else _file(path, version)
    return replace(found, folder=path if path.is_dir() else path.parent)


def _folder(folder: Path, version: Any) -> Checkpoint:
    others = huggingface.weight_files(folder)
    if flat.is_flat(folder):
        if others:
            raise ValueError(
                f"{folder} holds both a flat save and {others[0]}, and either may be the newer: "
                f"pass {folder / flat.MANIFEST} for the first, or remove one of the two"
            )
        return flat.read(folder)
    if huggingface.ADAPTER in others:
        return _adapted(Pretrained(str(folder), None, None, (), folder / others[-1]), folder, None)
    if others:
        return _file(folder / others[0], version)
    for name in ("latest", "latest_checkpointed_iteration.txt"):
        if (folder / name).is_file():
            with (folder / name).open(encoding="utf-8-sig") as file:
                tag = file.read(limits.NAME_LENGTH).strip()
            tag = f"iter_{int(tag):07d}" if name != "latest" and tag.isdecimal() else tag
            require([folder / tag], f"named in {folder / name}")
            if (folder / tag).resolve() != folder.resolve():
                return _folder(folder / tag, version)
    names = sorted(path.name for path in folder.iterdir())
    if any(map(deepspeed_training.FILE.fullmatch, names)):
        return _states(deepspeed_training.read_ranks(folder), version)
    if any(re.fullmatch(r"mp_rank_\d+(_\d+)?", name) for name in names):
        return _states(megatron.read_ranks(folder), version)
    files = [folder / name for name in names if name.endswith(WEIGHT_SUFFIXES)]
    models = {gguf_parts(name)[0] for name in names if name.lower().endswith(GGUF)}
    if not files and len(models) == 1:
        return _gguf(folder / models.pop())
    if len({metaseq.stem_of(file) or file for file in files}) == 1:
        return _file(files[0], version)
    raise FileNotFoundError(
        f"found no single checkpoint in {folder}: pass the file or folder that is one, or variant= "
        f"(it holds {', '.join(names[:12]) or 'nothing'}{', ...' * (len(names) > 12)})"
    )


def _file(path: Path, version: Any) -> Checkpoint:
    if parts := metaseq.files_of(path):
        return _states([metaseq.read_part(shards) for shards in parts])
    require([path], "there is no such file or folder")
    if path.suffix.lower() == GGUF or is_gguf(path):
        return _gguf(path)
    if _INDEX.search(path.name):
        return huggingface.read_shards(huggingface.shards_of(path))
    if deepspeed_training.FILE.fullmatch(path.name):
        return _states(
            deepspeed_training.read_ranks(path.parent, masters="_optim_" in path.name), version
        )
    if path.name == megatron.FILE and path.parent.name.startswith("mp_rank_"):
        return _states(megatron.read_ranks(path.parent.parent), version)
    return _states([metaseq.read_part([path])], version)


def _gguf(path: Path) -> Checkpoint:
    from fastinf.checkpoints.formats import gguf  # whose package no other format needs

    return gguf.read(path)


def _described(found: Description) -> Checkpoint:
    files, version = found.files, found.megatron_version
    paths = [*files, *(path for rank in found.ranks for path in rank)]
    # These formats' own names say which files belong together.
    if len(paths) == 1 or all(deepspeed_training.FILE.fullmatch(path.name) for path in paths):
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
    """Detects the format from the tensors' names, given a state for each tensor-parallel rank."""
    ranks = [weights_in(state) for state in states]
    if not ranks[0]:
        keys = ", ".join(map(str, list(states[0])[:12]))
        raise ValueError(f"the checkpoint holds no tensors with values (keys found: {keys})")
    if megatron.recognises(ranks[0]):
        return megatron.read(states, version)
    if metaseq.recognises(ranks[0]):
        return metaseq.read(states)
    if len(ranks) > 1 or any(name.endswith(deepspeed_injection.MARKER) for name in ranks[0]):
        return Checkpoint(partial(join_ranks, ranks))
    return Checkpoint(lambda model: ranks[0])
