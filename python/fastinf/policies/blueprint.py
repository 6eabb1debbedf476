"""Compares a backbone with its blueprint: the modules that its config builds.

A policy reads the config, and stock runs the modules. Where the two disagree, the kernels would run
another model, and in 16 bits no comparison of outputs is sharp enough to show it.
"""

import copy
import inspect
from collections.abc import Mapping, Sized
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten
from transformers import PreTrainedConfig, PreTrainedModel

from fastinf.errors import Unsupported
from fastinf.parallel.sharding import ShardSpec
from fastinf.policies.base import Policy, forward_owner, policy_for
from fastinf.policies.lora import base_layer

# Attributes that cannot make inference differ between stock and the kernels.
_INERT = {
    *vars(nn.Module()),
    # Descriptions, which pruning, resizing and edits of the config leave out of date.
    *("in_features", "out_features", "intermediate_size", "num_embeddings", "vocab_size"),
    *("max_position_embeddings", "max_target_positions"),
    # Training and memory.
    *("gradient_checkpointing", "_gradient_checkpointing_func", "layerdrop", "jitter_noise"),
    *("scale_grad_by_freq", "sparse", "inplace", "chunk_size_feed_forward"),
    # Where these count, the policy reads them at each call.
    *("padding_idx", "eos_token_id"),
    # transformers' own records.
    *("_is_hf_initialized", "_attn_implementation", "_kernel_funcs", "kernel_config"),
    *("name_or_path", "loss_type", "all_tied_weights_keys", "generation_config"),
}
# Entries of a config that no layer computes with. A composite model gives each of its backbones a
# copy of that one's config, which differs in these from the original that the layers keep.
_CONFIG_RECORDS = {
    *("model_type", "architectures", "dtype", "transformers_version", "id2label", "label2id"),
    *("_name_or_path", "_commit_hash", "_experts_implementation_internal"),
}
_IDLE_CLASSES = (nn.Dropout, nn.Identity)
_SEQUENCES = (nn.ModuleList, nn.Sequential)

# A buffer may have been through bfloat16, or float16's subnormals.
_BUFFER_TOLERANCE = {"rtol": 2**-7, "atol": 2**-24}


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Returns the module's plain attributes that can change what it computes."""
    if type(module) in _IDLE_CLASSES:
        return {}
    is_model = isinstance(module, PreTrainedModel)
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _INERT
        and not (name.endswith("dropout") and not callable(value))
        and (name == "config" or name not in _inherited_names(is_model))
    }


def shadows_of(module: nn.Module) -> list[str]:
    """Returns the settings that hide a method or another attribute of the module's class."""
    return [n for n in settings_of(module) if n != "config" and hasattr(type(module), n)]


def check_blueprint(policy: Policy, cuts: Mapping[str, ShardSpec]) -> None:
    """Raises `Unsupported`, naming the first difference that the kernels would not honour.

    `policy.spec()` must have been called. `cuts` say which parameters are one rank's slices.
    """
    if (blueprint := _build(policy.model)) is not None:
        _Comparison(policy, blueprint, cuts).compare("", policy.model, blueprint)


def check_sizes(model: nn.Module, cuts: Mapping[str, ShardSpec]) -> None:
    """Raises `Unsupported` unless the model's weights would load into what its config builds."""
    if (blueprint := _build(model)) is None:
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, built in blueprint.named_modules():
        if isinstance(built, _SEQUENCES) and isinstance(found := modules.get(path), _SEQUENCES):
            _compare_lengths(path, found, built)
        if path in modules:
            _compare_shapes(f"{path}.".lstrip("."), modules[path], built, cuts)


def _build(model: Any) -> Any:
    """Returns the blueprint, on the meta device; None if the config alone does not decide it."""
    cls = forward_owner(model) if policy_for(model) else type(model)
    if not cls.__module__.startswith("transformers."):
        formal = inspect.signature(cls).parameters.values()
        if sum(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in formal) != 1:
            return None
    try:
        with torch.device("meta"):
            return cls(copy.deepcopy(model.config))
    except Exception as error:
        raise Unsupported(f"a config that builds no {cls.__name__} ({error})") from None


class _Comparison:
    def __init__(self, policy: Policy, blueprint: Any, cuts: Mapping[str, ShardSpec]) -> None:
        self._policy, self._blueprint, self._cuts = policy, blueprint, cuts
        # The kernels take these modules' sizes from their weights.
        self._tables = (policy.words, policy.types, policy.positions)
        self._mlps = tuple(f".{path}" for path in (*policy.mlp_in, policy.mlp_out))

    def compare(self, path: str, found: Any, built: Any) -> None:
        if path in self._policy.stock_modules:
            return
        found = base_layer(found)
        if path and type(found) is not type(built):
            if type(found) in _IDLE_CLASSES and type(built) in _IDLE_CLASSES:
                return
            raise _differs(path, type(found).__name__, type(built).__name__)
        at = f"{path}.".lstrip(".")
        for name in shadows_of(found):
            if name not in vars(built):
                raise _failure(f"{at}{name} is overridden")
        if path not in self._policy.rotary_paths:  # which the policy has read as they are
            self._compare_settings(at, found, built)
            self._compare_buffers(at, found, built)
        if path not in self._tables and not path.endswith(self._mlps):
            _compare_shapes(at, found, built, self._cuts)
        if isinstance(built, _SEQUENCES):
            _compare_lengths(path, found, built)
        for name, child in built._modules.items():
            if child is not None:
                self.compare(at + name, getattr(found, name, None), child)

    def _compare_settings(self, at: str, found: Any, built: Any) -> None:
        for name, expected in settings_of(built).items():
            value = getattr(found, name, None)
            if expected is self._blueprint.config:
                expected = self._policy.config
            if name == "layer_idx" and self._policy.encoder:
                continue  # it only finds a layer's cache
            if at + name not in self._policy.stock_modules and not _is_same(value, expected):
                if isinstance(expected, PreTrainedConfig):
                    raise _failure(f"{at}{name} is not the model's config")
                raise _differs(at + name, f"{value!r:.60}", f"{expected!r:.60}")

    @torch.no_grad()
    def _compare_buffers(self, at: str, found: Any, built: Any) -> None:
        """Compares buffers with what `_init_weights` computes, as it does for a loaded model."""
        names = [n for n in built._non_persistent_buffers_set if built._buffers[n] is not None]
        for name in names:
            if not isinstance(buffer := getattr(found, name, None), Tensor):
                raise _differs(at + name, buffer, "a tensor")
            built._buffers[name] = buffer.clone()
        if names:
            self._blueprint._init_weights(built)
        for name in names:
            buffer, expected = getattr(found, name), built._buffers.pop(name)
            if buffer.is_floating_point():
                same = buffer.allclose(expected.to(buffer), **_BUFFER_TOLERANCE)
            else:
                same = buffer.equal(expected.to(buffer))
            if not same:
                raise _failure(f"{at}{name} has other values than the config gives")


def _compare_lengths(path: str, found: Sized, built: Sized) -> None:
    if len(found) != len(built):
        raise Unsupported(f"{len(found)} {path} where the config has {len(built)}")


def _compare_shapes(
    at: str, found: nn.Module, built: nn.Module, cuts: Mapping[str, ShardSpec]
) -> None:
    for name, weight in found.named_parameters(recurse=False):
        if (like := built._parameters.get(name)) is None:
            continue  # the binder reads it, or declines it
        expected = list(like.shape)
        if cut := cuts.get(at + name):
            expected[cut.dim] += sum(map(len, cut.spans)) - cut.length
        if list(weight.shape) != expected:
            raise _differs(at + name, list(weight.shape), expected)


def _differs(name: str, found: object, expected: object) -> Unsupported:
    return _failure(f"{name} is {found}, where the config gives {expected}")


def _failure(difference: str) -> Unsupported:
    return Unsupported(f"a failed self-check: {difference}")


def _is_same(found: Any, built: Any) -> bool:
    """Whether two attributes agree, where one may be a fresh copy of a function or an object."""
    if found is built:
        return True
    if isinstance(built, PreTrainedConfig) and isinstance(found, PreTrainedConfig):
        return _options_of(found) == _options_of(built)
    if isinstance(built, Tensor):  # on the meta device, so it has no values
        return isinstance(found, Tensor) and found.shape == built.shape
    if isinstance(built, list | tuple | dict) and type(built).__module__ == "builtins":
        (ours, our_form), (theirs, their_form) = tree_flatten(found), tree_flatten(built)
        return our_form == their_form and all(map(_is_same, ours, theirs))
    if isinstance(built, partial) and isinstance(found, partial):
        return _is_same(*([own.func, own.args, own.keywords] for own in (found, built)))
    if hasattr(built, "__code__"):
        return getattr(found, "__code__", None) is built.__code__
    if type(built).__eq__ is object.__eq__ and not callable(built):
        return type(found) is type(built)
    return not isinstance(found, Tensor) and torch.as_tensor(found == built).all().item() is True


def _options_of(config: PreTrainedConfig) -> dict[str, Any]:
    return {name: value for name, value in vars(config).items() if name not in _CONFIG_RECORDS}


@cache
def _inherited_names(is_model: bool) -> frozenset[str]:
    return frozenset(dir(PreTrainedModel if is_model else nn.Module))
