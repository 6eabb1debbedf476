"""Finds a model's companion files: all but its config and weights, such as its tokenizer's."""

import glob
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache

from fastinf.checkpoints.files import is_gguf, read_json_value
from fastinf.checkpoints.formats.huggingface import fetch
from fastinf.checkpoints.staging import files_under, is_inside

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spm.model",
    "tekken.json",
)
TOKENIZER, PROCESSOR, MODULES, CODE = "tokenizer", "processor", "embedding modules", "model code"

_MODULE_LIST = "modules.json"  # sentence-transformers' list of what follows the backbone
_PATTERNS = {
    TOKENIZER: (
        *VOCABULARIES,
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/*.jinja",
        "merges.txt",
        "bpe.codes",
        "dict.txt",
        "normalizer.json",
        "*_vocab.json",
        "*.spm",
        "*.tiktoken",
        "tokenization_*.py",
    ),
    PROCESSOR: ("*processor_config.json", "*processing_*.py"),
    MODULES: (_MODULE_LIST, "config_sentence_transformers.json", "sentence_*_config.json"),
    CODE: ("configuration_*.py", "modeling_*.py", "custom_generate/*"),
}
_REVISION = "_fastinf_revision"


def files_in(folder: Path) -> dict[str, set[str]]:
    """Returns the relative paths of a folder's companion files, by kind."""
    found = {
        kind: {
            str(path.relative_to(folder))
            for pattern in patterns
            for path in folder.glob(pattern)
            if path.is_file()
        }
        for kind, patterns in _PATTERNS.items()
    }
    for path in _module_folders(folder):
        found[MODULES] |= {f"{path}/{name}" for name in files_under(folder / path)}
    return found


def origin_of(model: Any) -> Path | None:
    """Returns the model's source folder, or its Hub snapshot with the companions downloaded."""
    name, revision = model.name_or_path or "", _revision_of(model)
    if name and Path(name).is_dir():
        return Path(name)
    folder = _snapshot(name, revision)
    if folder:
        with suppress(OSError):  # offline, with only what is cached
            patterns = [pattern for patterns in _PATTERNS.values() for pattern in patterns]
            snapshot_download(name, revision=folder.name, allow_patterns=patterns)
            if patterns := [f"{glob.escape(path)}/*" for path in _module_folders(folder)]:
                snapshot_download(name, revision=folder.name, allow_patterns=patterns)
    return folder


def gguf_file_of(model: Any) -> Path | None:
    """Returns the GGUF file that the model came from, which is the only file that can name one."""
    path = Path(model.name_or_path or "")
    return path if path.is_file() and is_gguf(path) else None


def record_revision(model: Any, commit: str) -> None:
    """Notes which commit of a Hub repository the model is, so that its tokenizer matches."""
    setattr(model, _REVISION, commit)


def load_tokenizer(model: Any) -> Any:
    """Returns the tokenizer that came with the model, or None."""
    from transformers import AutoTokenizer

    name, revision = model.name_or_path or "", _revision_of(model)
    if file := gguf_file_of(model):
        from fastinf.checkpoints.formats.gguf import read_tokenizer

        return read_tokenizer(file)
    known = name and (Path(name).is_dir() or _snapshot(name, revision))
    if known and any(fetch(name, file, revision) for file in VOCABULARIES):
        return AutoTokenizer.from_pretrained(name, revision=revision)
    return None


def _revision_of(model: Any) -> str | None:
    return getattr(model, _REVISION, None) or getattr(model.config, "_commit_hash", None)


def _snapshot(name: str, revision: str | None) -> Path | None:
    with suppress(ValueError):  # not even a repository's name
        if isinstance(path := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(path).parent
    return None


def _module_folders(folder: Path) -> list[str]:
    if not (folder / _MODULE_LIST).is_file():
        return []
    modules = read_json_value(folder / _MODULE_LIST)
    entries = modules if isinstance(modules, list) else []
    paths = [Path(str(entry.get("path") or "")) for entry in entries if isinstance(entry, dict)]
    return [str(path) for path in paths if path.parts and is_inside(folder, str(path))]
