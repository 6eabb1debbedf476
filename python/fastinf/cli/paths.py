"""Checks a command's paths before torch is imported, which takes seconds."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fastinf.checkpoints.hub_names import hub_file, names_repository


def check_model(name: str) -> None:
    """Raises if the name is surely no path and no repository. Any doubt is left to the loader."""
    if not name:
        raise ValueError("the model's name is empty")
    path = Path(os.path.expanduser(name))
    if path.exists() or _may_stand_for_others(path):
        return
    if hub_file(name) and not path.parent.exists():
        return
    if not names_repository(name):
        raise FileNotFoundError(f"missing {path.absolute()}: there is no such file or folder")
    if reason := _hub_refusal(name):
        raise FileNotFoundError(
            f"{name} is not a path, and the Hugging Face Hub did not give it: {reason}"
        )


def _may_stand_for_others(path: Path) -> bool:
    """Tells whether this may be metaseq's name for its shards, or DeepSpeed's for a flat save."""
    if path.suffix == ".pt":
        return any(any(path.parent.glob(f"*-{part}*.pt")) for part in ("model_part", "shard"))
    return path.name == "ds_inference_config.json" and path.parent.is_dir()


def _hub_refusal(name: str) -> str | None:
    """Returns why the Hub has no such repository. One that is in the cache costs no request."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    if Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")])).is_dir():
        return None
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except errors.OfflineModeIsEnabled:
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    except errors.GatedRepoError:
        return "it is gated: ask for access on its page, and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        return "it has no such model; for a private one, run `hf auth login`"
    except Exception:  # such as a network's failure, or a repository with only an adapter
        pass
    return None


@dataclass(frozen=True)
class Files:
    """The files of `--input` and `--output`."""

    source: Path
    target: Path | None  # None for standard output

    def check_source(self, *, shared: bool) -> None:
        if not self.source.exists() or self.source.is_dir():
            raise ValueError(f"--input is {self.source}, which is not a file")
        if shared and not self.source.is_file():
            raise ValueError("every rank reads --input, so it must be a file and not a pipe")

    def check_target(self) -> None:
        source, target = self.source, self.target
        with suppress(OSError):  # there is no such file yet, or the stream has none
            written = target.stat() if target else os.fstat(sys.stdout.fileno())
            if source.is_file() and os.path.samestat(source.stat(), written):
                raise ValueError(f"the results would go into {source}: choose another --output")
        if target and (target.is_dir() or not target.parent.is_dir()):
            raise ValueError(f"--output is {target}, expected a file in a folder that exists")
        if target and target.is_file() and target.stat().st_size:
            raise ValueError(f"{target} is not empty: remove it, or choose another --output")
