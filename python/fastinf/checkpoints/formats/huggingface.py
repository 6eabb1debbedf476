"""Reads Hugging Face folders and Hub repositories. transformers decides which files count."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import modeling_utils
from transformers.utils import cached_file

from fastinf.checkpoints.configs import CONFIG, GENERATION_CONFIG
from fastinf.checkpoints.files import read_json, require
from fastinf.checkpoints.lazy import Checkpoint
from fastinf.checkpoints.states import read_state, weights_in

ADAPTER = "adapter_config.json"

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def weight_files(folder: Path) -> list[str]:
    """Names the files by which `from_pretrained` would find a model or an adapter."""
    return [name for name in (*_WEIGHTS, ADAPTER) if (folder / name).exists()]


def resolve_weights(
    name: str, folder: Path, revision: str | None, variant: str | None
) -> list[Path]:
    """Returns the files that `from_pretrained` reads, downloaded if need be, or raises OSError."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    for index in folder.glob("*.index*.json"):
        read_json(index)  # so that an oversized index is refused before transformers parses it
    files, _ = modeling_utils._get_resolved_checkpoint_files(
        name,
        variant=variant,
        gguf_file=None,
        use_safetensors=None,
        user_agent=None,
        is_remote_code=False,
        transformers_explicit_filename=config.get("transformers_weights"),
        download_kwargs={"revision": revision},
    )
    return [Path(file) for file in files or ()]


def shards_of(index: Path) -> list[Path]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise ValueError(f'{index} needs a "weight_map" from tensor names to file names')
    return [index.parent / shard for shard in sorted(set(homes.values()))]


def read_shards(paths: Sequence[Path]) -> Checkpoint:
    """Opens all shard files. If two have the same name the later counts, as in transformers."""
    shards = require(paths, "listed in the index")
    tensors = {name: t for path in shards for name, t in weights_in(read_state(path)).items()}
    return Checkpoint(lambda model: tensors)


def download_configs(repository: str, revision: str | None) -> Path:
    """Returns the repository's folder in the cache, which then has its configs."""
    try:
        path = cached_file(repository, CONFIG, revision=revision)
    except OSError as error:
        if adapter := fetch(repository, ADAPTER, revision):
            return adapter.parent
        hint = f" (name a GGUF file as {repository}/FILE.gguf)" * ("gguf" in repository.lower())
        raise FileNotFoundError(
            f"{repository} is not a path, and the Hugging Face Hub did not give it{hint}: {error}"
        ) from None
    folder = Path(str(path)).parent
    for name in (GENERATION_CONFIG, ADAPTER):
        fetch(repository, name, folder.name)
    return folder


def download_files(repository: str, names: Sequence[str], revision: str | None) -> Path:
    """Downloads some files of one commit, and returns the path of the first."""
    try:
        first = Path(str(cached_file(repository, names[0], revision=revision)))
        commit = first.parents[names[0].count("/")].name
        for name in names[1:]:
            cached_file(repository, name, revision=commit)
    except OSError as error:
        raise FileNotFoundError(
            f"{repository}/{names[0]} is not a path, and the Hugging Face Hub did not give it: "
            f"{error}"
        ) from None
    return first


def download_all(repository: str, commit: str, markers: Sequence[str]) -> bool:
    """Downloads the whole repository if it has one of `markers`, and returns whether it did."""
    if found := any(fetch(repository, name, commit) for name in markers):
        snapshot_download(repository, revision=commit)
    return found


def fetch(repository: str, name: str, revision: str | None) -> Path | None:
    """Returns the local path of a folder's or a repository's file, or None if there is none."""
    try:
        return Path(str(cached_file(repository, name, revision=revision)))
    except OSError:
        return None
