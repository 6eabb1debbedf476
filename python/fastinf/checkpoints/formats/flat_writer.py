"""Writes the weight files and the manifest of the flat format, which `flat` reads."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fastinf.checkpoints import ownership
from fastinf.checkpoints.files import require, write_safetensors
from fastinf.checkpoints.formats.flat import MANIFEST, VERSION, Entry
from fastinf.checkpoints.staging import sync
from fastinf.kernels.weight import QUANTIZATIONS, swapped
from fastinf.model.weights import are_encoded_alike, fuse
from fastinf.parallel.sharding import ShardSpec
from fastinf.policies.binding import is_transposed
from fastinf.policies.layout import fused_groups
from fastinf.quant.parameters import QuantizedWeight

# Saving an unreplaced model makes fused copies of its weights, which last until a file is written.
_FILE_BYTES = 1 << 30


def write_weights(
    model: nn.Module, specs: Mapping[str, ShardSpec], rank: int, stem: str
) -> list[Entry]:
    """Writes this rank's files, whose paths start with `stem`, and returns its manifest entries."""
    state = model.state_dict(keep_vars=True)
    groups = list(_groups(model, state, specs))
    whole = [parts for parts in groups if rank == 0 and "cut" not in parts[0]]
    shards = [parts for parts in groups if "cut" in parts[0]]
    return _write_files(state, whole, stem) + _write_files(state, shards, f"{stem}-rank{rank}")


def write_manifest(ranks: list[Entry], wrapper: str | None, stage: Path, folder: Path) -> None:
    """Writes the manifest into `stage`, which must hold all the other files of the save."""
    written = {weight["file"] for rank in ranks for weight in rank["weights"]}
    require([stage / name for name in written], "a rank wrote it, and rank 0 does not see it")
    digests = ownership.digests(stage, folder, ownership.reconcile(stage, folder))
    files = sorted(written | {name for name in digests if "/" not in name})
    # Version 1 says all that there is to say of most models, and earlier releases read it.
    encodings = {weight["encoding"] for rank in ranks for weight in rank["weights"]}
    version = 1 if encodings <= {"plain", *QUANTIZATIONS} else VERSION
    manifest = {"format": "fastinf", "version": version, "files": files, "ranks": ranks}
    manifest |= {"digests": digests} | ({"wrapper": wrapper} if wrapper else {})
    if len(ranks) == 1:
        manifest["receipts"] = ranks[0].pop("receipts")
    (stage / MANIFEST).write_text(json.dumps(manifest) + "\n", encoding="utf-8")


def _groups(
    model: nn.Module, state: Mapping[str, Tensor], specs: Mapping[str, ShardSpec]
) -> Iterator[list[Entry]]:
    """Yields, for each tensor to write, the manifest's `parts`: the parameters fused in it."""
    aliases: dict[int, list[str]] = {}
    for name, tensor in state.items():
        aliases.setdefault(id(tensor), []).append(name)
    for names in fused_groups(model):
        transposed, start, parts = is_transposed(model, names[0]), 0, []
        for name in names:
            stop = start + swapped(state[name].shape, transposed=transposed)[0]
            tied = aliases.pop(id(state[name]))
            part: Entry = {"names": tied, "rows": [start, stop], "transposed": transposed}
            if spec := specs.get(name):
                spans = [[span.start, span.stop] for span in spec.spans]
                part["cut"] = {"dim": spec.dim, "spans": spans, "length": spec.length}
            parts.append(part)
            start = stop
        yield parts
    for names in aliases.values():
        yield [{"names": names}]


def _write_files(state: Mapping[str, Any], groups: list[list[Entry]], stem: str) -> list[Entry]:
    entries: list[Entry] = []
    pending: dict[str, Tensor] = {}
    count = 0
    for parts in groups:
        path = Path(f"{stem}-{count}.safetensors")
        entries.append({"file": path.name, **_add_tensors(parts, state, pending), "parts": parts})
        if parts is groups[-1] or sum(t.nbytes for t in pending.values()) >= _FILE_BYTES:
            write_safetensors(path, pending)
            sync(path)  # now, as the rank that commits may be on another machine
            pending, count = {}, count + 1
    return entries


def _add_tensors(parts: list[Entry], state: Mapping[str, Any], file: dict[str, Tensor]) -> Entry:
    """Adds a group's fused tensor, and any scales, to `file`. Returns their manifest fields."""
    names, transposed = [part["names"][0] for part in parts], parts[0].get("transposed", False)
    # `fuse` re-points what it is given, so it must not get the model's own parameters.
    name, weights = "+".join(names), [state[name].detach() for name in names]
    if not are_encoded_alike(weights):
        raise ValueError(f"{', '.join(names)} are not quantised alike, so they cannot be saved")
    first, entry = (
        weights[0],
        {"tensor": name, "encoding": getattr(weights[0], "encoding", "plain")},
    )
    if not isinstance(first, QuantizedWeight):
        file[name] = fuse(weights, transposed=transposed) if weights[1:] or transposed else first
        return entry
    rows = (*first.shape[:-2], -1)
    file[name] = fuse([weight.codes for weight in weights]).unflatten(0, rows)
    file[f"{name}:scales"] = fuse([weight.scales for weight in weights]).unflatten(0, rows)
    if first.order is not None:
        entry["order"], file[f"{name}:order"] = f"{name}:order", first.order
    return entry | {"scales": f"{name}:scales", "columns": first.matrix.depth}
