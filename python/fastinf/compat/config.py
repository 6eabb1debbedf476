"""DeepSpeed's inference config, reduced to the few settings that mean something here."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastinf.checkpoints.files import read_json

_DTYPES = {
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16", "bfloat"), torch.bfloat16),
}
_ALIASES = {
    "kernel_inject": "replace_with_kernel_inject",
    "tp": "tensor_parallel",
    "tm": "triangular_masking",
    "ckpt_config": "checkpoint_config",
    "injection_dict": "injection_policy",
    "args": "config",
    "max_tokens": "max_out_tokens",
    "min_tokens": "min_out_tokens",
    "mp_size": "tensor_parallel.tp_size",
    "mpu": "tensor_parallel.mpu",
    "ep_size": "moe.ep_size",
    "ep_group": "moe.ep_group",
    "expert_group": "moe.ep_group",
    "moe.expert_group": "moe.ep_group",
    "ep_mp_group": "moe.ep_mp_group",
    "expert_mp_group": "moe.ep_mp_group",
    "moe_experts": "moe.moe_experts",
    "moe.num_experts": "moe.moe_experts",
    "moe_type": "moe.type",
}
_SECTIONS = ("tensor_parallel", "moe", "checkpoint_config")
_HONOURED = ("dtype", "replace_with_kernel_inject", "keep_module_on_host", "checkpoint", "base_dir")
# They tune DeepSpeed's own kernels, or matter only together with something that is refused.
_WITHOUT_EFFECT = (
    "replace_method",
    "max_out_tokens",
    "min_out_tokens",
    "triangular_masking",
    "enable_cuda_graph",
    "use_triton",
    "triton_autotune",
    "return_tuple",
    "transposed_mode",
    "injection_policy",
    "injection_policy_tuple",
    "tensor_parallel.enabled",
    "tensor_parallel.tp_grain_size",
    "moe.enabled",
    "moe.type",
)
_ONE_DEVICE = "fastinf runs a model on one device"
_NO_EXPERTS = "fastinf does not run DeepSpeed-MoE layers"
_NO_QUANTISATION = "fastinf does not quantise"
_USE_SAVE = "call fastinf.save(engine.module, folder) instead"
# Besides None, the values that ask for nothing; and why others are refused.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "tensor_parallel.tp_size": ((1,), _ONE_DEVICE),
    "tensor_parallel.mpu": ((), _ONE_DEVICE),
    "tensor_parallel.tp_group": ((), _ONE_DEVICE),
    "training_mp_size": ((1,), "pass the ranks' files as the checkpoint, and they are joined"),
    "moe.ep_size": ((1,), _NO_EXPERTS),
    "moe.moe_experts": ((1, [1]), _NO_EXPERTS),
    "moe.ep_group": ((), _NO_EXPERTS),
    "moe.ep_mp_group": ((), _NO_EXPERTS),
    "quant": (({},), _NO_QUANTISATION),
    "quantization_setting": ((), _NO_QUANTISATION),
    "zero": (({}, {"stage": 0}), "fastinf neither partitions nor offloads weights"),
    "set_empty_params": ((False,), "build the model on the meta device, and pass a checkpoint"),
    "config": ((), "fastinf reads the model's own config"),
    "save_mp_checkpoint_path": (("",), _USE_SAVE),
    "checkpoint_config.save_mp_checkpoint_path": (("",), _USE_SAVE),
    "checkpoint_config.checkpoint_dir": (("",), "pass it as checkpoint"),
    "checkpoint_config.base_dir": (("",), "pass it as base_dir"),
}
_KEYS = (*_HONOURED, *_WITHOUT_EFFECT, *_REFUSED)


@dataclass(frozen=True)
class Settings:
    dtype: torch.dtype | None
    fused: bool
    on_host: bool
    checkpoint: Any
    base_dir: Any


def parse(config: Any, keywords: Mapping[str, Any]) -> Settings:
    if isinstance(config, str | os.PathLike):
        config = read_json(Path(config).expanduser())
    if not isinstance(config, Mapping | None):
        raise TypeError(
            f"config is a {type(config).__name__}, expected a dict or a JSON file's path"
        )
    values: dict[str, Any] = {}
    for key, value in (*_flatten(config or {}), *_flatten(keywords)):
        if key == "dtype":
            value = _dtype(value)
        elif key.endswith("_size") and isinstance(value, str) and value.isdecimal():
            value = int(value)  # as from WORLD_SIZE
        elif isinstance(value, str) and value == "auto":
            continue
        if values.setdefault(key, value) is not value and values[key] != value:
            raise ValueError(f"{key} is given twice, as {values[key]!r} and as {value!r}")

    if isinstance(quant := values.get("quant"), Mapping) and quant.get("enabled") is False:
        del values["quant"]
    for key, (harmless, reason) in _REFUSED.items():
        if values.get(key) is not None and values[key] not in harmless:
            raise ValueError(f"cannot honour {key}={values[key]!r}: {reason}")
    return Settings(
        dtype=values.get("dtype", torch.float16),
        fused=_flag(values, "replace_with_kernel_inject", default=True),
        on_host=_flag(values, "keep_module_on_host", default=False),
        checkpoint=values.get("checkpoint"),
        base_dir=values.get("base_dir"),
    )


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for given, value in config.items():
        key = _ALIASES.get(f"{prefix}{given}", f"{prefix}{given}")
        if key in _KEYS:
            yield key, value
        elif key not in _SECTIONS:
            raise ValueError(f"init_inference has no key {key!r}{_suggestion(key)}")
        elif isinstance(value, Mapping):
            yield from _flatten(value, f"{key}.")
        elif value not in (None, "auto") and not (key == "moe" and isinstance(value, bool)):
            raise TypeError(f"{key} is {value!r}, expected a dict")


def _suggestion(key: str) -> str:
    known = (*_KEYS, *_SECTIONS, *_ALIASES)
    close = [name for name in known if name.endswith(f".{key}")]
    close += difflib.get_close_matches(key.lower(), known, n=1)
    return f": did you mean {close[0]!r}?" if close else ""


def _dtype(value: Any) -> torch.dtype | None:
    name = str(value).lower().removeprefix("torch.")
    if name == "int8":
        raise ValueError(f"cannot honour dtype={value!r}: {_NO_QUANTISATION}")
    if value is not None and name != "auto" and name not in _DTYPES:
        raise ValueError(f"dtype is {value!r}, expected fp32, fp16, bf16 or such a torch.dtype")
    return _DTYPES.get(name)


def _flag(values: Mapping[str, Any], key: str, *, default: bool) -> bool:
    if values.get(key) is None:
        return default
    spelling = str(values[key]).lower()
    if spelling not in ("true", "1", "false", "0"):
        raise ValueError(f"{key} is {values[key]!r}, expected True or False")
    return spelling in ("true", "1")
