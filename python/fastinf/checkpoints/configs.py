"""Finds and reads a checkpoint's config and generation config, as transformers would."""

import copy
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from fastinf.checkpoints import limits
from fastinf.checkpoints.files import read_json
from fastinf.checkpoints.lazy import Checkpoint

Config = PreTrainedConfig | str | os.PathLike[str]

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"


def find_config(checkpoint: Checkpoint, given: Config | None) -> tuple[Any, Path | None]:
    """Returns the config, and the folder whose generation config goes with it."""
    if not isinstance(given, PreTrainedConfig | str | os.PathLike | None):
        raise TypeError(f"config is {given!r:.60}, expected a transformers config, path or name")
    with limits.reading(checkpoint.name):
        return _find_config(checkpoint, given)


def _find_config(checkpoint: Checkpoint, given: Config | None) -> tuple[Any, Path | None]:
    folder = checkpoint.folder
    if isinstance(given, PreTrainedConfig):
        config = copy.deepcopy(given)
        config.name_or_path = given.name_or_path or checkpoint.repository or str(folder or "")
        return config, folder
    if given is not None:
        path = Path(given).expanduser()
        if not path.exists():
            return AutoConfig.from_pretrained(given, trust_remote_code=False), folder
        path = path if path.is_file() else path / CONFIG
        return read_config(path), path.parent
    if checkpoint.file:  # a config.json beside it may be of any other model
        return checkpoint.derive_config(), None
    if folder and (folder / CONFIG).exists():
        config = read_config(folder / CONFIG)
        config.name_or_path = checkpoint.repository or config.name_or_path
        return config, folder
    if derived := checkpoint.derive_config():
        derived.name_or_path = str(folder or "")
        return derived, folder
    # A trainer's config.json stands beside the tag's folder, or beside the folder of tags.
    for parent in folder.parents[:2] if folder else ():
        if (path := parent / CONFIG).is_file() and b'"model_type"' in path.read_bytes():
            return read_config(path), parent
    raise FileNotFoundError(
        f"found no config.json for {checkpoint.name}: name the model's config, folder or hub name "
        "with config= (--config in a command)"
    )


def read_config(path: Path) -> Any:
    """Reads a config with `AutoConfig`, after checking that it is within the limits."""
    content = read_json(path)
    kind = content.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path} has the model_type {kind!r:.60}, which transformers does not know: build the "
            "model yourself, and call fastinf.replace(model, checkpoint=...)"
        )
    with limits.reading(path), _in_utf8(path) as readable:
        limits.check_counts(content)
        source = readable.parent if readable.name == CONFIG else readable
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    config.name_or_path = str(path.parent.absolute())
    return config


def read_generation_config(folder: Path, *, or_config: bool) -> GenerationConfig | None:
    """Reads generation_config.json or else, with `or_config`, the options in an old config.json."""
    name = CONFIG if or_config and not (folder / GENERATION_CONFIG).exists() else GENERATION_CONFIG
    if not (path := folder / name).exists():
        return None
    read_json(path)
    options: dict[str, Any] = {"_from_model_config": True} if name == CONFIG else {}
    with limits.reading(path), _in_utf8(path) as readable:
        return GenerationConfig.from_pretrained(readable.parent, name, **options)


@contextmanager
def _in_utf8(path: Path) -> Iterator[Path]:
    """Yields the file, or a UTF-8 copy: transformers cannot read an editor's byte-order mark."""
    content = path.read_bytes()
    if json.detect_encoding(content) == "utf-8":
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, path.name).write_text(json.dumps(json.loads(content)), encoding="utf-8")
        yield Path(folder, path.name)
