"""The override of `generate`: stock prepares the call and prefills, and our loop does the rest."""

import threading
from collections import Counter
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.generation import GenerateDecoderOnlyOutput, GenerationConfig, GenerationMode

from fastinf.errors import Unsupported, warn
from fastinf.hf import generate_inputs
from fastinf.hf.adapters import unwrapped
from fastinf.hf.backbone import Backbone
from fastinf.hf.beam_search import SteppedModel
from fastinf.hf.forward import CACHE, FusedForward
from fastinf.hf.guard import check_hooks
from fastinf.hf.head import head_weights
from fastinf.hf.native_loop import NativeLoop
from fastinf.hf.override import Override, bound_signature
from fastinf.hf.padding import Reader, read_by
from fastinf.hf.speculative_loop import (
    Drafter,
    LookupDrafter,
    ModelDrafter,
    SpeculativeLoop,
    check_speculation,
)
from fastinf.hf.suppression import with_quick_suppression
from fastinf.model.batch import Integers
from fastinf.model.continuation import Continuation
from fastinf.model.cross_kv import CrossKvCache
from fastinf.model.decoding import Prompt, beam_decoding, decoding
from fastinf.model.runner import Runner
from fastinf.model.speculation import PassCost
from fastinf.model.weights import Linear
from fastinf.policies.base import Policy, is_patched, policy_for
from fastinf.policies.composites import Finish, finish_for, is_composite, is_language_model

# transformers does not pass these to a custom loop, or has a loop of its own for them.
_STOCK_ARGUMENTS = ("assistant_tokenizer", "custom_generate", "synced_gpus")
_TEXT_ARGUMENTS = {"attention_mask", "position_ids", "inputs_embeds"}

_counting = threading.Lock()


class Declined(Exception):
    """Unwinds stock's `generate` before anything has run, so that it can start again."""


class Generate(Override):
    """A model's `generate`. It counts the calls on the native loop, and the others by reason."""

    method = "generate"
    output_class: ClassVar[type] = GenerateDecoderOnlyOutput

    backbone: Backbone

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.native_calls = 0
        self.stock_calls: Counter[str] = Counter()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"native_calls": 0, "stock_calls": Counter()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(*args, **kwargs)
        if not (tp_group := self.backbone.tp_group):
            return self._generate(args, kwargs)
        with tp_group.turn:
            tp_group.share_random_state(self.backbone.module.device)
            with self.backbone.together():
                return self._generate(args, kwargs)

    def check_model(self) -> None:
        """Raises if a module around the backbone adds to a step, since the loop would skip it."""
        model, backbone = self.module, self.backbone.module
        for name in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation"):
            if not getattr(model, name).__module__.startswith("transformers."):
                raise Unsupported(f"a custom {name}")
        around = {model, model.base_model, backbone, model.get_output_embeddings()}
        if backbone is not model.base_model and backbone not in model.base_model.children():
            raise Unsupported("a backbone that has been swapped")
        forwards = [vars(module)["forward"] for module in around if "forward" in vars(module)]
        if any(not isinstance(forward, Override) or forward.previous for forward in forwards):
            raise Unsupported("a wrapped forward")
        if any(map(is_patched, around)):
            raise Unsupported("a class whose forward is patched")
        check_hooks(list(map(vars, around)))

    def _generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with read_by(Reader.GENERATE):
            try:
                native_kwargs = self._native_arguments(args, kwargs)
                return self.stock(*args[:1], **native_kwargs)
            except Declined as declined:
                self._count_stock(str(declined))
            return self.stock(*args, **kwargs)

    def _count_stock(self, reason: str) -> None:
        with _counting:
            self.stock_calls[reason] += 1

    def _native_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns the keywords that make stock's `generate` end in our loop, after `args[0]`."""
        model, policy = self.module, policy_for(self.backbone.module)
        for name in _STOCK_ARGUMENTS:
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise Declined(f"the argument {name}")
        named = dict(zip([*self.__signature__.parameters][1:4], args[1:], strict=False))
        if len(args) > 4 or named.keys() & kwargs or kwargs.get("cache_implementation") == "paged":
            raise Declined("an unusual call")
        if self.previous or not type(model).generate.__module__.startswith("transformers."):
            raise Declined("a custom generate")
        if not (policy and is_language_model(model, policy)):
            raise Declined(f"the model class {type(model).__name__}")
        try:
            kwargs = generate_inputs.without_tokenizer(model, named | kwargs)
        except Unsupported as obstacle:
            raise Declined(str(obstacle)) from None
        assistant = kwargs.pop("assistant_model", None)  # the caller's dict is another
        # The streamer hears nothing until our loop has accepted the call.
        has_cache = any(kwargs.get(name) is not None for name in (CACHE, "past_key_values"))
        loop = partial(self._loop, kwargs.get("streamer"), assistant, has_cache)
        return kwargs | {"streamer": None, "custom_generate": loop}

    def _loop(
        self,
        streamer: Any,
        assistant: Any,
        has_cache: bool,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Any:
        """Runs a call that stock has prepared. `has_cache` says that the caller gave the cache."""
        config, (batch, length) = generation_config, input_ids.shape
        mode = config.get_generation_mode(assistant)
        has_beams = mode in generate_inputs.BEAM_MODES
        try:
            fused = self.backbone.fused_forward()
            head, finish = self.head(fused.policy, fused.runner)
            self.check_model()
            if has_beams and (streamer is not None or hasattr(model, "_reorder_cache")):
                raise Unsupported("beams with a streamer, or with a custom _reorder_cache")
            generate_inputs.use_dynamic_cache(fused, config, model_kwargs)
            generate_inputs.check_settings(fused, config, input_ids, model_kwargs)
            padding, last_positions = self._read_prompt(fused, input_ids, model_kwargs)
            runner, cache, adapters = fused.runner, model_kwargs[CACHE], fused.adapters.active()
            processors = with_quick_suppression(logits_processor, len(head.weight), runner.device)
            loop = (SpeculativeLoop if mode == GenerationMode.ASSISTED_GENERATION else NativeLoop)(
                config,
                processors,
                stopping_criteria,
                streamer,
                length,
                head.weight,
                runner.tp_group,
            )
            if isinstance(loop, SpeculativeLoop):
                check_speculation(fused, config, batch)
                drafter = _drafter(loop, config, assistant, runner, head)
        except Unsupported as obstacle:
            raise Declined(str(obstacle)) from None

        steps, limit = loop.max_steps, runner.stack.max_positions
        if has_beams:
            steps = max(config.max_length - length, 1)
        if limit is not None:
            steps = min(steps, limit - int(last_positions.max()))
        if streamer is not None:
            streamer.put(input_ids.cpu())

        logits, cross = self._prefill(fused, input_ids, config, model_kwargs)
        past, keeps_cache = fused.cache.length(cache), has_cache or config.return_dict_in_generate
        kv_cache = fused.cache.open(cache, batch, past, 0)
        prompt = Prompt(input_ids, kv_cache, padding, last_positions, cross, adapters)
        if has_beams:
            with beam_decoding(runner, head, prompt, steps) as beams:
                stepped = SteppedModel(model, beams, logits, finish, steps, limit)
                call = (input_ids, processors, stopping_criteria, config)
                output = type(model)._beam_search(stepped, *call, **model_kwargs)
                if keeps_cache:
                    beams.settle()
            taken, passes, ended = beams.steps + 1, beams.steps, True
        elif isinstance(loop, SpeculativeLoop):
            target = Continuation(runner, head, prompt)
            output, ended = loop.speculate(target, drafter, prompt, logits, steps, finish)
            taken, passes = output.size(1) - length, target.passes
        else:
            # A step too many can be taken back from keys and values, but not from a state.
            may_lag = runner.asynchronous and not (kv_cache.states and keeps_cache)
            with decoding(runner, head, prompt, steps, loop.stop_ids, loop.pad_id) as decoder:
                taken, ended = loop.run(decoder, logits, steps, finish, may_lag=may_lag)
                output, passes = decoder.ids(taken), taken - 1
        if config.return_dict_in_generate and not has_beams:
            output = self.output_class(output, loop.scores, loop.logits, **{CACHE: cache})
        kv_cache.length = past + taken - 1
        fused.cache.publish(cache, kv_cache)

        self.backbone.count_fused(passes)
        with _counting:
            self.native_calls += 1
        if limit is not None and not ended and taken < loop.max_steps:
            raise IndexError(f"position {limit} is out of range: the model has {limit}")
        if streamer is not None:
            streamer.end()
        return output

    def head(self, policy: Policy, runner: Runner) -> tuple[Linear, Finish]:
        """Returns the head's weights, and what the model then does to the logits."""
        model = self.module
        head = head_weights(model.get_output_embeddings(), runner.dtype, runner.device)
        return head, finish_for(model, runner.spec)

    def _read_prompt(
        self, fused: FusedForward, input_ids: Tensor, model_kwargs: dict[str, Any]
    ) -> tuple[Integers, Integers]:
        """Checks the model's arguments, and returns each row's left padding and last position."""
        known = _TEXT_ARGUMENTS
        if is_composite(self.module):  # whose other arguments describe the prompt's images
            known = known | bound_signature(type(self.module).forward).parameters.keys()
        generate_inputs.check_arguments(model_kwargs, known - {"labels"})
        mask, positions = model_kwargs.get("attention_mask"), model_kwargs.get("position_ids")
        if positions is None and not fused.runner.spec.alibi:
            raise Unsupported("a model that takes no position_ids")
        embeds = model_kwargs.get("inputs_embeds")
        prompt = input_ids if embeds is None else embeds
        return generate_inputs.read_prompt(fused, prompt, model_kwargs.get(CACHE), mask, positions)

    def _prefill(
        self,
        fused: FusedForward,
        input_ids: Tensor,
        config: GenerationConfig,
        model_kwargs: dict[str, Any],
    ) -> tuple[Tensor, CrossKvCache | None]:
        """Fills the caller's cache. Returns each row's last logits, and any encoder's keys.

        A text runs once, although `generate` has repeated it for every beam or answer.
        """
        cache, copies = model_kwargs[CACHE], max(config.num_beams, config.num_return_sequences)
        has_axes = getattr(model_kwargs.get("position_ids"), "ndim", 2) > 2
        if copies == 1 or has_axes or is_composite(self.module) or fused.cache.length(cache):
            return self._run_prompt(input_ids, config, model_kwargs), None
        logits = self._run_prompt(input_ids[::copies], config, every(copies, model_kwargs))
        cache.reorder_cache(torch.arange(len(input_ids), device=input_ids.device) // copies)
        return logits.repeat_interleave(copies, 0), None

    def _run_prompt(self, ids: Tensor, config: Any, model_kwargs: dict[str, Any]) -> Tensor:
        with read_by(Reader.NATIVE_LOOP):
            outputs = self.module._prefill(ids, config, model_kwargs, not config.is_assistant)
        return outputs.logits[:, -1]


def _drafter(
    loop: SpeculativeLoop, config: Any, assistant: Any, runner: Runner, head: Linear
) -> Drafter:
    """Returns the call's source of drafts. As in stock, a lookup goes before an assistant."""
    cost = PassCost.of(runner, head)
    if config.prompt_lookup_num_tokens is not None:
        return LookupDrafter(config, cost)
    if (generate := Generate.find(unwrapped(assistant))) is None:
        warn("assistant_model is not replaced, so generate keeps its stock loop: replace it too")
        raise Unsupported("an assistant_model that is not replaced")
    fused = generate.backbone.fused_forward()
    check_speculation(fused, None, 1)
    generate.check_model()
    own_head, finish = generate.head(fused.policy, fused.runner)
    if (len(own_head.weight), fused.runner.device) != (len(head.weight), runner.device):
        raise Unsupported("an assistant_model with another vocabulary or device")
    most = config.num_assistant_tokens or assistant.generation_config.num_assistant_tokens
    return ModelDrafter(loop, cost, fused, own_head, finish, most)


def every(step: int, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments for one row in every `step`."""
    return {k: v[::step] if isinstance(v, Tensor) else v for k, v in model_kwargs.items()}
