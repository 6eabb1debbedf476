"""Tells a Hub repository's name from a path, and names a GGUF model's files.

It imports no torch, so a command can ask first.
"""

import re

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
GGUF = ".gguf"

_FILE_SUFFIXES = (*WEIGHT_SUFFIXES, GGUF, ".json")
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(\w.*\.gguf)", re.IGNORECASE)
_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def names_repository(source: str) -> bool:
    """Tells whether the text has the form of a repository's name, and not of a file's."""
    return bool(_REPOSITORY.fullmatch(source)) and not source.endswith(_FILE_SUFFIXES)


def gguf_parts(name: str) -> list[str]:
    """Returns the names of all files of the model that this file belongs to, in order."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{part:05d}-of-{count}{suffix}" for part in range(1, int(count) + 1)] or [name]


def hub_file(source: str) -> tuple[str, str] | None:
    """Splits text of the form owner/repository/file.gguf into the repository and the file."""
    found = _HUB_FILE.fullmatch(source)
    return (found[1], found[2]) if found else None
