"""Real text that needs no download, because it comes with Python."""

import importlib
import inspect
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

SOURCES = {
    "prose": ("execmodel", "import", "customization", "types"),  # topics of `help`
    "code": ("argparse", "difflib", "tarfile", "configparser"),  # modules
}


def passages(tokenizer: Any, kind: str, length: int) -> Tensor:
    """[4, length] tokens, from the middle of each source of that kind."""
    rows = []
    for name in SOURCES[kind]:
        text = topics[name] if kind == "prose" else inspect.getsource(importlib.import_module(name))
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if len(ids) < length:
            raise ValueError(f"{name} has {len(ids)} tokens, fewer than {length}")
        rows.append(ids[(len(ids) - length) // 2 :][:length])
    return torch.tensor(rows)
