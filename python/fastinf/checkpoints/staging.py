"""Replaces a set of files in a folder all at once, as far as any reader can tell.

They are written to `.writing`, and renaming that to `.written` commits them. What follows needs no
disk space, and whoever next finds `.written` finishes it.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

_WRITING, _WRITTEN, _OBSOLETE = ".writing", ".written", ".obsolete"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other saves out, and finishes one that was killed after its commit."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        _finish(folder)
        yield
    finally:
        os.close(descriptor)


def settle(folder: Path) -> None:
    if (folder / _WRITTEN).exists():
        with locked(folder):
            pass


def stage_of(folder: Path) -> Path:
    return folder / _WRITING


@contextmanager
def staged(folder: Path, old_files: list[str]) -> Iterator[Path]:
    """A place to write files that then take over from `old_files`. The folder must be `locked`."""
    stage = stage_of(folder)
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir()
    try:
        yield stage
        obsolete = [name for name in old_files if not (stage / name).exists()]
        (stage / _OBSOLETE).write_text("\n".join(obsolete), encoding="utf-8")
        for path in stage.iterdir():
            shutil.copymode(stage / _OBSOLETE, path)  # safetensors makes private files
            sync(path)
        sync(stage)
        stage.rename(folder / _WRITTEN)
    except SafetensorError as error:
        raise OSError(f"cannot write to {folder}: {error}") from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)
    sync(folder)
    _finish(folder)


def _finish(folder: Path) -> None:
    stage = folder / _WRITTEN
    if not stage.exists():
        return
    if stage.is_symlink():
        raise ValueError(f"{stage} is a link, which no save makes: remove it")
    if (stage / _OBSOLETE).exists():
        obsolete = (stage / _OBSOLETE).read_text(encoding="utf-8").splitlines()
        for path in [path for path in folder.iterdir() if path.name in obsolete]:
            if not path.is_dir():
                path.unlink()
        (stage / _OBSOLETE).unlink()
    for path in list(stage.iterdir()):
        path.replace(folder / path.name)
    stage.rmdir()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
