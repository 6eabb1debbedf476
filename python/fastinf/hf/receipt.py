"""A record of a passed self-check, which lets a saved model skip the same check when it loads."""

import hashlib
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

import torch
import transformers
from transformers.utils import ModelOutput

from fastinf import _C
from fastinf.hf.forward import FusedForward
from fastinf.kernels.backends import backend_for
from fastinf.model.runner import Runner
from fastinf.policies.base import Policy

_INCIDENTAL = {"_name_or_path", "architectures", "dtype"}


def receipt_for(fused: FusedForward) -> dict[str, Any]:
    claims = {"output": fused.output_class.__name__, "cached_heads": fused.cached_heads}
    return {"subject": _subject(fused.policy, fused.runner, claims), **claims}


def forward_from_receipt(receipt: Any, policy: Policy, runner: Runner) -> FusedForward | None:
    """Returns the forward, or None unless the receipt fits this config, software and device."""
    if not isinstance(receipt, Mapping):
        return None
    claims = {name: receipt.get(name) for name in ("output", "cached_heads")}
    if receipt.get("subject") != _subject(policy, runner, claims):
        return None
    output = getattr(sys.modules[type(policy.model).__module__], receipt["output"], None)
    if not (isinstance(output, type) and issubclass(output, ModelOutput)):
        return None
    return FusedForward(policy, runner, output, receipt["cached_heads"])


def _subject(policy: Policy, runner: Runner, claims: dict[str, Any]) -> str:
    device = runner.device
    facts = [
        {k: v for k, v in policy.config.to_dict().items() if k not in _INCIDENTAL},
        claims,
        type(policy),
        runner.dtype,
        runner.encoding,
        runner.tp_group and (runner.tp_group.rank, runner.tp_group.size),
        backend_for(device).name,
        backend_for(device).disabled,
        torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        _software(),
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


@cache
def _software() -> list[Any]:
    versions = [torch.__version__, transformers.__version__, _C.build_id()]
    with suppress(metadata.PackageNotFoundError):  # when run from a source tree
        versions.append(metadata.version("fastinf"))
    return versions
