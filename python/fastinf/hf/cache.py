"""Presents the caller's DynamicCache to the kernels as a `DenseKvCache`.

The caller's cache keeps its stock layers, whose `keys` and `values` become views of the dense
cache. While they are the very views last given out, the next call appends in place. After anything
else (a crop, a beam reorder, a deepcopy, a stock call) it copies them to a new dense cache. So
every cache method is stock's, a failed call changes nothing, and no tensor that a caller holds is
ever overwritten.

The layers that hold a recurrent state are the exception: recurrent_cache.py has those.
"""

import weakref
from copy import copy
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from fastinf.errors import Unsupported
from fastinf.hf.recurrent_cache import check_state_layer, open_states, publish_states
from fastinf.model.kv_cache import DenseKvCache, KvCacheSpec
from fastinf.model.runner import Runner

# By the first of the views last given out: their dense cache, and weak references to all of them.
_PUBLISHED = WeakIdKeyDictionary()


class CacheAdapter:
    """Converts caches for one model, whose stock cache holds each KV head `repeats` times."""

    def __init__(self, runner: Runner, repeats: int) -> None:
        self._runner, self._repeats = runner, repeats
        self._specs = runner.stack.cache_specs
        self._state_specs = runner.stack.state_specs
        cached = (part for part in runner.stack.sublayers if part.cache_spec or part.state_spec)
        self._is_recurrent = [part.state_spec is not None for part in cached]  # for each layer
        self._blank: Any = None

    def empty(self, config: Any) -> Any:
        """Returns the cache that stock makes for a call that brings none."""
        if self._state_specs:  # whose layers hold containers, which a copy would share
            return DynamicCache(config=config)
        if self._blank is None:  # reading a config takes as long as the rest of a short prompt
            self._blank = DynamicCache(config=config)
        cache = copy(self._blank)
        cache.layers = list(map(copy, cache.layers))
        return cache

    def length(self, cache: Any) -> int:
        """Returns the slots in use, or raises `Unsupported` if the kernels cannot continue it."""
        if type(cache) is not DynamicCache or cache.offloading:
            kind = "offloaded cache" if type(cache) is DynamicCache else type(cache).__name__
            raise Unsupported(f"a cache other than a plain DynamicCache ({kind})")
        if not cache.layers and not self._state_specs:
            return 0
        # Layers that share another's keys come last, and some releases give them a placeholder.
        if len(cache.layers) not in (len(self._is_recurrent), self._runner.spec.layers):
            raise Unsupported("a cache with another number of layers than the model")
        causal, (layers, state_layers) = self._runner.spec.causal, self._split(cache)
        for layer in state_layers:
            check_state_layer(layer)
        for layer, spec in zip(layers, self._specs, strict=True):
            if type(layer) is DynamicSlidingWindowLayer:
                fits = layer.sliding_window == spec.window or not causal
            else:
                fits = type(layer) is DynamicLayer
            if not fits:
                raise Unsupported(f"a cache layer that does not fit the model ({layer})")
        length = int(layers[0].get_seq_length())  # a crop by a tensor leaves a tensor
        if length and not causal:
            raise Unsupported("a filled cache under bidirectional attention")
        return length

    def open(self, cache: Any, batch: int, past: int, new: int) -> DenseKvCache:
        """Returns a dense cache with the caller's `past` slots, and room for `new` more."""
        layers, state_layers = self._split(cache)
        dense = self._open_kv(layers, batch, past, new)
        if specs := self._state_specs:
            dense.states = open_states(state_layers, specs, batch, past, self._runner.device)
        return dense

    def publish(self, cache: Any, dense: DenseKvCache) -> None:
        """Makes the caller's layers views of the dense cache."""
        if not cache.layers:
            cache.layers.extend(DynamicLayer() for _ in self._specs)
        layers, state_layers = self._split(cache)
        if dense.states:
            publish_states(state_layers, dense.states, dense.length)
        dense.reserve(dense.length)  # which frees most of a long prompt in the sliding layers
        views = dense.views([_first_kept(layer, dense.length) for layer in layers])
        if self._repeats > 1:
            views = [view.repeat_interleave(self._repeats, 1) for view in views]
        else:
            _PUBLISHED[views[0]] = (dense, list(map(weakref.ref, views)))
        state = {"is_initialized": True, "dtype": self._runner.dtype, "device": self._runner.device}
        for layer, keys, values in zip(layers, views[::2], views[1::2], strict=True):
            vars(layer).update(state, keys=keys, values=values)
            if layer.is_sliding:
                layer.cumulative_length = dense.length

    def _split(self, cache: Any) -> tuple[list[Any], list[Any]]:
        """Returns the cache's layers of keys and values, and those of recurrent states."""
        if not self._state_specs:
            return cache.layers[: len(self._specs)], []
        kinds = list(zip(cache.layers, self._is_recurrent, strict=True))
        return [own for own, state in kinds if not state], [own for own, state in kinds if state]

    def _open_kv(self, layers: list[Any], batch: int, past: int, new: int) -> DenseKvCache:
        specs = self._specs_for(layers)
        if not past:
            return DenseKvCache(specs, batch, 0, new, self._runner.device)
        tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        if (dense := _reclaim(tensors)) and dense.specs == specs:
            self._check(tensors[0], specs[0], batch)
            dense.reserve(past + new)
            return dense

        if any(layer.get_seq_length() != past for layer in layers):
            raise Unsupported("a cache whose layers differ in length")
        for index, tensor in enumerate(tensors):
            self._check(tensor, specs[index // 2], batch)
        dense = DenseKvCache(specs, batch, past, past + new, self._runner.device)
        starts = [
            max(past - layer.keys.size(2), spec.first_needed(past))
            for layer, spec in zip(layers, specs, strict=True)
        ]
        if any(starts):  # what has slid out of a window is masked, but must be finite
            dense.zero(0, max(starts))
        views = dense.views(starts)
        if self._repeats > 1 or any(starts):
            tensors = [
                tensor[:, :: self._repeats, tensor.size(2) - view.size(2) :]
                for tensor, view in zip(tensors, views, strict=True)
            ]
        torch._foreach_copy_(views, tensors)
        return dense

    def _specs_for(self, layers: list[Any]) -> list[KvCacheSpec]:
        """Returns the model's specs, without the window where the caller's layer keeps more."""
        specs = list(self._specs)
        for index, spec in enumerate(specs):
            if spec.window:
                layer = layers[index] if layers and self._runner.spec.causal else None
                if layer is None or not layer.is_sliding or layer.record_past:
                    specs[index] = spec._replace(window=None)
        return specs

    def _check(self, tensor: Tensor, spec: KvCacheSpec, batch: int) -> None:
        found = (*tensor.shape[:2], *tensor.shape[3:], tensor.dtype, tensor.device)
        heads = spec.kv_heads * self._repeats
        if found != (batch, heads, spec.head_dim, spec.dtype, self._runner.device):
            raise Unsupported("a cache of another batch size, shape, dtype or device")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Unsupported("gradients (of the cache)")


def _reclaim(tensors: list[Tensor]) -> DenseKvCache | None:
    """Returns the dense cache of which these are the views last given out, if there is one."""
    # Removing the entry makes any other holder of the same views take a copy.
    dense, given = _PUBLISHED.pop(tensors[0], (None, []))
    intact = len(given) == len(tensors) and all(map(is_, tensors, [view() for view in given]))
    return dense if intact else None


def _first_kept(layer: Any, length: int) -> int:
    """Returns the first slot that stock would leave in this layer, once `length` are in use."""
    if not layer.is_sliding:
        return 0
    if layer.record_past:  # nothing slides out until the next crop
        before = int(layer.cumulative_length)
        return before and before - layer.keys.shape[2]
    return max(length - layer.sliding_window + 1, 0)
