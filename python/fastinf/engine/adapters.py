"""The LoRA adapters among which an engine's requests choose."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastinf.errors import Unsupported
from fastinf.hf.adapters import LiveAdapters, read_adapter
from fastinf.hf.language import LanguageModel
from fastinf.hf.selfcheck import run_probes
from fastinf.model.adapters import Adapter
from fastinf.model.batch import Integers
from fastinf.policies.lora import active_adapter, named_adapter
from fastinf.probes.tables import LORA_PROBES

BASE = "__base__"  # PEFT's name for no adapter

Sources = Mapping[str, str | os.PathLike[str]]  # folders or hub names, by the adapters' names


class Adapters:
    """Those read from `sources`, which the engine owns, and any that PEFT has put in the model.

    A request that names none gets what the model's own `forward` would add.
    """

    def __init__(self, model: Any, found: LanguageModel, sources: Sources) -> None:
        self._model, self._has_encoder = model, found.encoder is not None
        if sources and self._has_encoder:
            raise Unsupported("an encoder-decoder's requests cannot choose an adapter")
        for name in sources:
            if not (name and isinstance(name, str)) or name in (BASE, *self._in_model()):
                raise ValueError(f"{name!r} cannot name an adapter: it is empty, or is taken")
        backbone, runner = found.backbone, found.runner
        self._own = {
            name: read_adapter(source, model, backbone.module, backbone.shard_specs)
            for name, source in sources.items()
        }
        if sources and runner.device.type == "cuda":
            run_probes(LORA_PROBES, runner.device, [runner.dtype])

    def __contains__(self, name: str | None) -> bool:
        """Whether a pass can now run it. A merged adapter is in all the model's requests."""
        return name in self._indices

    def check(self, name: str | None) -> None:
        """Raises unless a request may name this adapter. Any thread may call it."""
        names = [] if self._has_encoder else [BASE, *self._own, *self._in_model()]
        if name is not None and name not in names:
            listed = ", ".join(map(repr, names)) or "none, as the model has an encoder"
            raise ValueError(f"adapter is {name!r:.100}, and the engine has {listed}")

    def are_current(self, live: LiveAdapters) -> bool:
        return live.switches() == self._switches

    def follow(self, found: LanguageModel) -> None:
        """Builds the tables for the model as it is now."""
        layers = found.adapters.layers
        named: dict[str | None, Adapter] = {None: active_adapter(layers)}
        named |= self._own.items()
        if not any(layer.merged for layer in layers.values()):
            named = named | {
                name: named_adapter(layers, name) for name in (BASE, *self._in_model())
            }
        self.set = found.runner.stack.adapter_set(list(named.values()))
        self._indices = {name: index for index, name in enumerate(named)}
        self._switches = copy.deepcopy(found.adapters.switches())

    def indices(self, names: Sequence[str | None]) -> Integers:
        """Returns each adapter's index in `set`, or none at all if no name adapts anything."""
        found = [self._indices[name] for name in names] if self.set else []
        is_used = self.set and any(self.set.adapters[index] for index in found)
        return np.array(found if is_used else [], np.int64)

    def _in_model(self) -> list[str]:
        return list(getattr(self._model, "peft_config", None) or ())
