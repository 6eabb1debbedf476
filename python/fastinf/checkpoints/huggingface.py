"""Hugging Face folders, and repositories on the Hub."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from transformers.utils import cached_file

from fastinf.checkpoints.files import read_json, require
from fastinf.checkpoints.states import read_state, weights_in
from fastinf.checkpoints.stored import Checkpoint, Tensors

WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
PREPROCESSING = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def read_index(index: Path) -> Checkpoint:
    homes = _weight_map(index)
    shards = sorted(set(homes.values()))
    require([index.parent / shard for shard in shards], f"listed in {index.name}")
    tensors: Tensors = {}
    for shard in shards:
        found = weights_in(read_state(index.parent / shard))
        tensors |= {name: found[name] for name in found if homes.get(name, shard) == shard}
    return Checkpoint(lambda model: tensors)


def download(repository: str, other_markers: tuple[str, ...]) -> Path:
    """The cached folder, with the configs and one set of weights."""
    try:
        folder = Path(str(cached_file(repository, "config.json"))).parent
    except OSError as error:
        raise FileNotFoundError(
            f"{repository} is not a path, and the Hugging Face Hub did not give it: {error}"
        ) from None
    _fetch(repository, "generation_config.json")
    for name in WEIGHTS:
        if path := _fetch(repository, name):
            for shard in set(_weight_map(path).values()) if path.suffix == ".json" else ():
                cached_file(repository, shard)
            return folder
    if any(_fetch(repository, name) for name in other_markers):
        return Path(snapshot_download(repository))
    return folder


def preprocessing_files(origin: str) -> list[Path]:
    """The tokenizer's and image processor's files, from a model's `name_or_path`."""
    if origin and Path(origin).is_dir():
        return [path for name in PREPROCESSING if (path := Path(origin, name)).is_file()]
    with suppress(ValueError):  # not even a repository's name
        if isinstance(try_to_load_from_cache(origin, "config.json"), str):
            return [found for name in PREPROCESSING if (found := _fetch(origin, name))]
    return []


def has_tokenizer(origin: str) -> bool:
    return any(path.name in _VOCABULARIES for path in preprocessing_files(origin))


def _weight_map(index: Path) -> dict[str, str]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise ValueError(f'{index} needs a "weight_map" from tensor names to file names')
    return homes


def _fetch(repository: str, name: str) -> Path | None:
    path = cached_file(
        repository,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(path) if path else None
