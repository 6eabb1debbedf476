"""Limits the sizes that a checkpoint may claim, and names the file in a reader's errors.

The limits lie far above any real model's. docs/internals/loading.md lists them.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

HEADER_BYTES = 256 << 20  # of a pickle that is compressed
JSON_BYTES = 64 << 20
JSON_VALUES = 1 << 22
GGUF_HEADER_BYTES = 64 << 20
GGUF_ENTRIES = 1 << 16  # tensors, keys of the metadata, or files of a split model
NESTING = 64
ENTRIES = 1 << 20  # of the dicts in which weights are looked for
NAME_LENGTH = 1000
BROADCAST_BYTES = 256 << 20  # of a tensor that repeats its storage's values
BUFFER_BYTES = 2 << 30  # of all the buffers that a model computes from its config

# transformers makes an object for each of these, before any shape can be compared.
_COUNTS = {
    re.compile(r"(^|_)(n_layer|layers|depths?|blocks|attention_types)$"): 1024,
    re.compile(r"(^|_)experts$"): 1 << 14,
    re.compile(r"^num_labels$"): 1 << 20,
}


def check_nesting(content: Any) -> None:
    level = [content]
    for _ in range(NESTING + 1):
        nodes = (node for node in level if isinstance(node, dict | list))
        level = [c for node in nodes for c in (node.values() if isinstance(node, dict) else node)]
    if level:
        raise ValueError(f"it nests more than {NESTING} deep")


def check_name(name: str) -> None:
    if len(name) > NAME_LENGTH:
        raise ValueError(f"the name {name[:40]!r}... has more than {NAME_LENGTH} characters")


def check_counts(config: Any, key: str = "") -> None:
    if isinstance(config, Mapping):
        for name, value in config.items():
            check_counts(value, name)
    elif isinstance(config, list):
        for value in config:
            check_counts(value, key)
    elif isinstance(config, int):
        for pattern, limit in _COUNTS.items():
            if config > limit and pattern.search(key):
                raise ValueError(f"{key} is {config}, and the limit is {limit}")


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns any error that a file's content causes in the block into a ValueError that names it."""
    try:
        yield
    except FileNotFoundError as error:
        if error.errno or str(name) in str(error):
            raise
        raise FileNotFoundError(f"{name} cannot be loaded: {error}") from error
    except (ImportError, MemoryError, OSError, Warning, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not isinstance(error, ValueError):
            detail = f"{type(error).__name__}: {error}"
            raise ValueError(f"{name} is damaged ({detail:.500})") from error
        if str(name) in str(error):
            raise
        raise ValueError(f"{name} cannot be loaded: {error}") from error
