"""A backbone's `forward` on the stack: transformers' arguments in, its output class out."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import ModelOutput, output_capturing

from fastinf.errors import Unsupported
from fastinf.hf.adapters import LiveAdapters
from fastinf.hf.cache import CacheAdapter
from fastinf.hf.cross_cache import ENCODER_ARGUMENTS, EncoderDecoderAdapter, publish_cross
from fastinf.hf.indices import INDICES, Indices, check_positions, read_indices
from fastinf.hf.masks import packed_blocks, read_masks
from fastinf.hf.override import bound_signature
from fastinf.hf.padding import Reader, check_computable, check_skippable, current_reader, is_read
from fastinf.model.batch import Batch, Integers, pack, pack_with_padding
from fastinf.model.kv_cache import DenseKvCache
from fastinf.model.multimodal import Multimodal
from fastinf.model.runner import Runner
from fastinf.policies.base import Policy

# transformers renamed `past_key_values`, and still takes the old name.
CACHE = (
    "cache" if "cache" in {f.name for f in fields(BaseModelOutputWithPast)} else "past_key_values"
)

_INPUTS = {*INDICES, "inputs_embeds", CACHE, "use_cache"}
_REFUSED_FLAGS = ("output_attentions", "output_router_logits")
_FLAGS = {"output_hidden_states", "output_attentions", "return_dict"}
# Task models pass these to every backbone, and one that does not name them ignores them.
_PASSED_DOWN = {
    "cache_position",
    "ignore_index",
    "logits_to_keep",
    "num_items_in_batch",
    "position_ids",
    "shift_labels",
    "token_type_ids",
    "tokenizer",
    "use_cache",
}


class FusedForward:
    """Checks a call's arguments, packs its tokens, runs them and builds stock's output.

    `output_class` is the class that stock returns, and `cached_heads` how many its cache holds.
    """

    def __init__(
        self, policy: Policy, runner: Runner, output_class: type[ModelOutput], cached_heads: int
    ) -> None:
        self.policy, self.runner = policy, runner
        self.output_class, self.cached_heads = output_class, cached_heads
        self.adapters = LiveAdapters(policy, runner.stack)
        adapter = EncoderDecoderAdapter if runner.stack.cross_sublayers else CacheAdapter
        self.cache = adapter(runner, cached_heads // runner.stack.cache_specs[0].kv_heads)

        self._parameters = list(bound_signature(type(policy.model).forward).parameters)[:-1]
        self._honoured = {*_INPUTS, *policy.embed_arguments}.intersection(self._parameters) | _FLAGS
        if policy.encoder:
            self._honoured -= {CACHE, "use_cache"}
        if runner.stack.cross_sublayers:
            self._honoured.update(set(ENCODER_ARGUMENTS).intersection(self._parameters))
        self._honoured.difference_update(policy.ignored_arguments)
        self._ignored = _PASSED_DOWN.union(policy.ignored_arguments)
        config = policy.config
        self._defaults = {name: getattr(config, name) for name in _FLAGS}
        if policy.router:
            self._honoured.add("output_router_logits")
            self._defaults["output_router_logits"] = config.output_router_logits
        self._defaults["use_cache"] = not policy.encoder and config.use_cache
        tie = getattr(config, "tie_last_hidden_states", None)
        self._ties_last_state = policy.final_norm_in_states if tie is None else tie

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs a call of the self-check, which skips a decoder's padding as that is on the left."""
        return self.run(args, kwargs, skip_padding=not self.policy.encoder)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], skip_padding: bool) -> Any:
        """Returns the call's output. If it raises `Unsupported`, the cache is as it was."""
        return self._forward(self._bind(args, kwargs), skip_padding)

    def _forward(self, arguments: dict[str, Any], skip_padding: bool) -> Any:
        wanted = self._wanted_states(arguments["output_hidden_states"])
        cache = arguments.get(CACHE)
        if cache is None and arguments["use_cache"]:
            cache = self.cache.empty(self.policy.config)
        past = 0 if cache is None else self.cache.length(cache)

        embeds = self.policy.embed(arguments)
        size = self._size(arguments.get("input_ids"), embeds)
        arguments, images = self._read_masks(arguments, size, past)
        layer_inputs, stack = self._layer_inputs(arguments, size), self.runner.stack
        indices = read_indices(self.policy, stack, arguments, size, past, cached=cache is not None)
        kv_cache, cross, adapters = None, None, self.adapters.active()
        if isinstance(self.cache, EncoderDecoderAdapter):
            cross = self.cache.open_cross(cache, size[0], arguments, adapters)
        may_read = self.policy.pools_padding or not skip_padding
        if may_read and self._reads_padding(indices, past, bool(wanted)):
            if images:
                raise Unsupported("outputs at padding that can be read, and images")
            batch = self._pack_with_padding(indices, past, arguments, cache)
        else:
            batch = self._pack(indices, size, past, cached=cache is not None or bool(images))
            if cache is not None:
                kv_cache = self.cache.open(cache, size[0], past, size[1])
            elif images:  # which attend a second time, to a cache
                kv_cache = DenseKvCache(stack.cache_specs, size[0], 0, size[1], stack.device)
        if kv_cache and batch.unpad_indices is not None:
            kv_cache.zero(past, past + size[1])  # stock may read the padding later

        states: list[Tensor] | None = [] if wanted else None
        if kv_cache and size[1] > 1 and not wanted and Reader.NATIVE_LOOP in current_reader():
            batch.logits_indices = batch.sequences[:, :2].sum(1) - 1
        batch.cross, batch.multimodal = cross, _multimodal(batch, indices, images, layer_inputs)
        batch.adapters = adapters
        batch.embeds = None if embeds is None else embeds.flatten(0, 1)
        with self.runner.turn:
            hidden = self.runner.forward(batch, size, kv_cache, states)

        found: dict[str, Any] = self.policy.outputs(hidden, arguments)
        if states:
            if self._ties_last_state:
                states[-1] = hidden
            found["hidden_states"] = tuple(s if i in wanted else None for i, s in enumerate(states))
        if kv_cache and cache is not None:
            kv_cache.length += size[1]
            self.cache.publish(cache, kv_cache)
            if cross:
                publish_cross(cache, cross)
        if cache is not None:
            found[CACHE] = cache
        output = self.output_class(last_hidden_state=hidden, **found)
        return output if arguments["return_dict"] else output.to_tuple()

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(self._parameters, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            raise Unsupported("arguments that do not fit the model's forward")
        arguments = dict(self._defaults)
        for name, value in given.items():
            if name == "past_key_values":
                name = CACHE
            if value is not None and name in self._honoured:
                arguments[name] = value
            elif value is not None and name not in self._ignored:
                raise Unsupported(f"the argument {name}")
        for flag in _REFUSED_FLAGS:
            if arguments.get(flag):
                raise Unsupported(flag)
        if self.policy.words is None and self.policy.model.main_input_name not in arguments:
            raise Unsupported(f"a call without {self.policy.model.main_input_name}")
        return arguments

    def _wanted_states(self, request: Any) -> range | set[int]:
        count = self.runner.spec.layers + 1
        if not request or request is True:
            return range(count if request else 0)
        if not (
            hasattr(output_capturing, "selected_hidden_states")
            and self.policy.model._can_record_outputs
        ):
            raise Unsupported("a selection of hidden states")
        selected = output_capturing.selected_hidden_states(request) or []
        if not all(-count <= index < count for index in selected):
            raise Unsupported("a selection of hidden states that the model lacks")
        return {index % count for index in selected}

    def _size(self, ids: Any, embeds: Any) -> tuple[int, int]:
        runner, stack = self.runner, self.runner.stack
        if (ids is None) == (embeds is None):
            raise Unsupported("a call without exactly one of input_ids and inputs_embeds")
        given = ids if embeds is None else embeds
        if not isinstance(given, Tensor) or given.dim() != (2 if embeds is None else 3):
            raise Unsupported("an input that is not [batch, tokens]")
        if given.numel() == 0:
            raise Unsupported("an empty input")
        if embeds is not None:
            width = runner.spec.hidden if stack.words is None else stack.words.shape[1]
            if (embeds.shape[2], embeds.dtype, embeds.device) != (
                width,
                runner.dtype,
                runner.device,
            ):
                raise Unsupported("inputs_embeds of another width, dtype or device than the model")
            if embeds.requires_grad and torch.is_grad_enabled():
                raise Unsupported("gradients (of the input)")
        return given.shape[0], given.shape[1]

    def _reads_padding(self, indices: Indices, past: int, wants_states: bool) -> bool:
        if indices.mask is None or (mask := indices.mask[:, past:]).all():
            return False
        return is_read(self.policy, self.runner, mask, indices.ids, wants_states)

    def _pack(self, indices: Indices, size: tuple[int, int], past: int, *, cached: bool) -> Batch:
        batch = pack(size, past, *indices[:4], cached=cached)
        if indices.mask is not None and batch.unpad_indices is not None:
            check_skippable(indices.mask[:, past:], encoder=self.policy.encoder)
        check_positions(batch, self.runner.stack)
        return batch

    def _pack_with_padding(
        self, indices: Indices, past: int, arguments: dict[str, Any], cache: Any
    ) -> Batch:
        """Packs for a pass without a cache. A second pass fills a bidirectional model's cache."""
        assert indices.mask is not None
        is_dropped = Reader.TOKEN_HEAD in current_reader() and CACHE not in arguments
        fills_cache = cache is not None and (
            not is_dropped or self.policy.config.is_encoder_decoder
        )
        needs_cache = fills_cache and self.runner.spec.causal
        check_computable(self.policy, self.runner, indices.mask[:, past:], needs_cache=needs_cache)
        batch = pack_with_padding(indices.mask, *indices[1:4])
        check_positions(batch, self.runner.stack)
        if fills_cache:
            self._forward(arguments | {CACHE: cache}, skip_padding=True)
        return batch

    def _read_masks(
        self, arguments: dict[str, Any], size: tuple[int, int], past: int
    ) -> tuple[dict[str, Any], dict[bool, Integers]]:
        """Returns the arguments with a mask of padding alone, and the images of `read_masks`."""
        masks = arguments.get("attention_mask")
        if not (isinstance(masks, dict) and self.runner.spec.causal):
            return arguments, {}
        window = max(spec.window or 0 for spec in self.runner.stack.cache_specs)
        mask, images = read_masks(masks, size, past, window)
        return arguments | {"attention_mask": mask}, images

    def _layer_inputs(self, arguments: dict[str, Any], size: tuple[int, int]) -> Tensor | None:
        given, runner = self.policy.layer_inputs(arguments), self.runner
        if given is None:
            return None
        if (given.shape[:2], given.dtype, given.device) != (size, runner.dtype, runner.device):
            raise Unsupported(
                "inputs of layers that differ from the tokens in size, dtype or device"
            )
        if given.requires_grad and torch.is_grad_enabled():
            raise Unsupported("gradients (of the input)")
        return given.flatten(0, 1).contiguous()


def _multimodal(
    batch: Batch, indices: Indices, images: dict[bool, Integers], layer_inputs: Tensor | None
) -> Multimodal:
    """Packs what images add to a call, as the batch's tokens are packed."""
    found, real = Multimodal(layer_inputs=layer_inputs), batch.unpad_indices
    if (by_axis := indices.axis_positions) is not None:
        by_axis = by_axis.reshape(len(by_axis), -1)
        found.axis_positions = (by_axis if real is None else by_axis[:, real]).copy()
    if layer_inputs is not None and real is not None:
        found.layer_inputs = layer_inputs[torch.from_numpy(real).to(layer_inputs.device)]
    new = None if indices.mask is None else indices.mask[:, -indices.positions.shape[1] :]
    found.blocks = {kind: packed_blocks(own, batch, new) for kind, own in images.items()}
    return found
