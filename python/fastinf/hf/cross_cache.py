"""Presents the caller's EncoderDecoderCache, or an encoder's output, to the kernels.

The self-attention half is an ordinary DynamicCache. The other half is only ever read, so the
kernels take its tensors where they lie, whoever made them.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from fastinf.errors import Unsupported
from fastinf.hf.cache import CacheAdapter
from fastinf.kernels.launch import Kernels
from fastinf.kernels.operands import is_aligned
from fastinf.model.adapters import AdapterSet
from fastinf.model.batch import Integers, spans, to_host
from fastinf.model.cross_kv import CrossKvCache
from fastinf.model.kv_cache import DenseKvCache
from fastinf.model.runner import Runner

ENCODER_ARGUMENTS = ("encoder_hidden_states", "encoder_attention_mask")


class EncoderDecoderAdapter(CacheAdapter):
    """Converts caches for a decoder with cross-attention."""

    def empty(self, config: Any) -> Any:
        return EncoderDecoderCache(DynamicCache(), DynamicCache())

    def length(self, cache: Any) -> int:
        if type(cache) is not EncoderDecoderCache:
            raise Unsupported(f"a cache other than an EncoderDecoderCache ({type(cache).__name__})")
        super().length(self._trimmed(cache.cross_attention_cache))
        return super().length(self._trimmed(cache.self_attention_cache))

    def open(self, cache: Any, batch: int, past: int, new: int) -> DenseKvCache:
        return super().open(self._trimmed(cache.self_attention_cache), batch, past, new)

    def publish(self, cache: Any, dense: DenseKvCache) -> None:
        super().publish(self._trimmed(cache.self_attention_cache), dense)

    def open_cross(
        self, cache: Any, batch: int, arguments: dict[str, Any], adapters: AdapterSet | None
    ) -> CrossKvCache:
        """Returns the keys and values of a call's encoder states: the cache's, if it has them."""
        if cache is not None and arguments.get("use_cache") is False:  # families differ in this
            raise Unsupported("a cache together with use_cache=False")
        starts, stops = real_slots(self._runner, batch, arguments)
        runner, states = self._runner, arguments["encoder_hidden_states"]
        if runner.tp_group:
            runner.tp_group.expect_same("inputs", starts.tobytes() + stops.tobytes())
            runner.tp_group.expect_close("inputs", states)

        tensors = self._cached_cross(cache, batch, states.size(1))
        if tensors is None:
            kernels, states = Kernels(runner.device), states.detach().contiguous()
            parts = runner.stack.cross_sublayers
            tensors = [
                tensor
                for part in parts
                for tensor in part.keys_and_values(kernels, states, adapters)
            ]
        return CrossKvCache(tensors, starts, stops - starts)

    def _cached_cross(self, cache: Any, batch: int, slots: int) -> list[Tensor] | None:
        if cache is None:
            return None
        layers = self._trimmed(cache.cross_attention_cache).layers
        lengths = {layer.get_seq_length() for layer in layers}
        flags = {bool(cache.is_updated.get(index)) for index in range(len(self._specs))}
        if flags == {False} and lengths <= {0}:
            return None
        if flags != {True} or lengths != {slots}:
            raise Unsupported("a cross-attention cache that does not fit encoder_hidden_states")
        tensors = []
        for layer, spec in zip(layers, self._specs, strict=True):
            pair = [layer.keys, layer.values]
            for tensor in pair:
                self._check(tensor, spec, batch)
            if not _is_readable(*pair):
                pair = [tensor.clone(memory_format=torch.contiguous_format) for tensor in pair]
            tensors += pair
        return tensors

    def _trimmed(self, cache: Any) -> Any:
        """Returns the cache without spare layers: T5's has as many as its encoder."""
        if type(cache) is not DynamicCache or len(cache.layers) <= len(self._specs):
            return cache
        trimmed = copy.copy(cache)
        trimmed.layers = cache.layers[: len(self._specs)]
        return trimmed


def publish_cross(cache: Any, cross: CrossKvCache) -> None:
    """Gives the caller's cache the encoder's keys and values, unless it has them."""
    if cache.is_updated.get(0):
        return
    layers, pairs = cache.cross_attention_cache.layers, (cross.tensors[::2], cross.tensors[1::2])
    for index, (keys, values) in enumerate(zip(*pairs, strict=True)):
        if index == len(layers):
            layers.append(DynamicLayer())
        state = {"is_initialized": True, "dtype": keys.dtype, "device": keys.device}
        vars(layers[index]).update(state, keys=keys, values=values)
        cache.is_updated[index] = True


def real_slots(
    runner: Runner, sources: int, arguments: dict[str, Any]
) -> tuple[Integers, Integers]:
    """Checks a decoder's `ENCODER_ARGUMENTS`, and returns where each source starts and stops."""
    states, mask = map(arguments.get, ENCODER_ARGUMENTS)
    if not isinstance(states, Tensor):
        raise Unsupported("a decoder's call without encoder_hidden_states")
    if states.dim() != 3 or states.shape[::2] != (sources, runner.spec.hidden):
        raise Unsupported("encoder_hidden_states that are not [batch, tokens, hidden size]")
    if not (slots := states.size(1)):
        raise Unsupported("an empty input")
    if (states.dtype, states.device) != (runner.dtype, runner.device):
        raise Unsupported("encoder_hidden_states of another dtype or device than the model")
    if states.requires_grad and torch.is_grad_enabled():
        raise Unsupported("gradients (of the input)")
    if mask is None:
        return np.zeros(sources, np.int64), np.full(sources, slots)
    if not isinstance(mask, Tensor) or mask.shape != (sources, slots):
        raise Unsupported("an encoder's attention mask that is not [batch, tokens]")
    (real,) = to_host([mask != 0])
    assert real is not None
    if not real.any(1).all():
        raise Unsupported("an encoder's row of nothing but padding")
    return spans(real)


def _is_readable(keys: Tensor, values: Tensor) -> bool:
    """Whether the tensors' layout is one that a pass, recorded for ours, can read."""
    same_layout = keys.shape == values.shape and keys.stride() == values.stride()
    has_odd_heads = keys.size(3) * keys.itemsize % 16 != 0
    return same_layout and keys.stride(3) == 1 and (has_odd_heads or is_aligned(keys, values))
