"""Makes requests from prompts and options, in the caller's thread."""

import reprlib
import time
from collections.abc import Mapping
from copy import copy
from typing import Any

from fastinf.engine import checks, text
from fastinf.engine.constraints import ConstraintCompiler
from fastinf.engine.errors import ContextLengthError
from fastinf.engine.outputs import PromptInfo
from fastinf.engine.paged import PagedModel
from fastinf.engine.params import ModelDefaults, SamplingParams
from fastinf.engine.request import Request
from fastinf.engine.sampler import Sampler

_TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs")
_NO_TOKENIZER = (
    "text and stop strings need a tokenizer, and none came with the model: "
    "pass Engine(..., tokenizer=...)"
)


class RequestParser:
    """Makes the requests of one call, and refuses those that could never run."""

    def __init__(
        self,
        model: PagedModel,
        config: Any,
        tokenizer: Any,
        compiler: ConstraintCompiler,
        token_texts: dict[int, str],
        options: Mapping[str, Any],
    ) -> None:
        self._token_texts = token_texts  # which all detokenizers share
        self._model, self._tokenizer, self._compiler = model, tokenizer, compiler
        self._defaults = ModelDefaults(config, model.outputs, has_encoder=model.has_encoder)
        self._decoder_start = _decoder_start(config) if model.has_encoder else None
        self._options = dict(options)
        self._template_options = _take_template_options(self._options)
        self._params = self._defaults.params.updated(self._options, model.outputs)

    def parse(self, index: int, prompt: Any) -> Request:
        """Returns the request for a prompt's first answer, which has the others as `forks`."""
        own: dict[str, Any] = {}
        if isinstance(prompt, Mapping):
            own = dict(prompt)
            if "prompt" not in own:
                raise TypeError(f'"prompt" is not among its keys, {reprlib.repr(list(own))}')
            prompt = own.pop("prompt")
        template_options = self._template_options | _take_template_options(own)
        params = self._params.updated(own, self._model.outputs)
        params = self._defaults.resolve(params, self._options.keys() | own.keys())
        self._model.adapters.check(params.adapter)
        if self._tokenizer is None and params.stop_strings:
            raise ValueError(_NO_TOKENIZER)
        ids = tokenize(self._model, self._tokenizer, prompt, **template_options)
        if not ids:
            raise ValueError("the prompt is empty")

        limit = self._limit(len(ids), params)
        start = self._decoder_start
        if start and params.prompt_logprobs is not None:
            raise ValueError("an encoder-decoder gives its prompt no log-probabilities")
        sampler = Sampler(params, ids, self._compiler.compile(params), start)
        info = PromptInfo(ids, arrival_time=time.monotonic())
        if params.prompt_logprobs is not None:
            info.logprobs = [None]
        detokenizer = None
        if self._tokenizer is not None:
            context, skips = start or ids, params.skip_special_tokens
            detokenizer = text.Detokenizer(self._tokenizer, context, skips, self._token_texts)
        first, *forks = (
            Request(index, n, info, params, limit, sampler.fork(n), copy(detokenizer), start)
            for n in range(params.n)
        )
        first.forks = forks
        return first

    def _limit(self, length: int, params: SamplingParams) -> int:
        """Returns the most new tokens of an answer."""
        most, room = params.max_new_tokens, self._model.room_after(length)
        if most == 0 and params.prompt_logprobs is None:
            raise ValueError("max_new_tokens is 0, which needs prompt_logprobs")
        if most is not None and most < params.min_new_tokens:
            raise ValueError(
                f"min_new_tokens is {params.min_new_tokens}, above max_new_tokens of {most}"
            )
        least = max(params.min_new_tokens, 1) if most is None else most
        if least > room:
            raise ContextLengthError(
                f"{length} tokens of prompt and {least} new do not fit "
                f"{self._model.describe_context()}"
            )
        return (
            min(
                max(self._defaults.new_tokens(len(self._decoder_start or ()) or length), least),
                room,
            )
            if most is None
            else most
        )


def tokenize(
    model: PagedModel,
    tokenizer: Any,
    prompt: Any,
    tools: Any = None,
    chat_template_kwargs: Any = None,
) -> list[int]:
    """Returns the checked ids of text, of chat messages or of ids."""
    is_chat = is_conversation(prompt)
    if (tools or chat_template_kwargs) and not is_chat:
        raise ValueError("tools and chat_template_kwargs need a prompt of chat messages")
    if is_chat or isinstance(prompt, str):
        if tokenizer is None:
            raise ValueError(_NO_TOKENIZER)
        limit = model.max_context
        if is_chat:
            prompt = text.encode_chat(tokenizer, prompt, limit, tools, chat_template_kwargs)
        else:
            prompt = text.encode(tokenizer, prompt, limit)
    return checks.token_ids("the prompt", prompt, model.vocabulary)


def is_conversation(prompt: Any) -> bool:
    """Tells whether this is a list of chat messages, and not of ids or of prompts."""
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Mapping) and "prompt" not in first and "role" in first


def _decoder_start(config: Any) -> list[int]:
    """Returns the tokens that stock's `generate` puts before an encoder-decoder's answer."""
    first = (
        config.bos_token_id
        if config.decoder_start_token_id is None
        else config.decoder_start_token_id
    )
    if not isinstance(first, int):
        raise ValueError(f"the generation config's decoder_start_token_id is {first!r}")
    return [first] if config.forced_bos_token_id is None else [first, config.forced_bos_token_id]


def _take_template_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in _TEMPLATE_OPTIONS if name in options}
