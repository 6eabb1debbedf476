"""`Engine`, which checks callers' input and hands it to the loop."""

import reprlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from fastinf.checkpoints.companions import load_tokenizer
from fastinf.checkpoints.dtypes import Dtype
from fastinf.checkpoints.sources import Source
from fastinf.engine import checks
from fastinf.engine.adapters import Sources
from fastinf.engine.constraints import ConstraintCompiler
from fastinf.engine.core import EngineCore
from fastinf.engine.drafting import Drafter, LookupDrafter, ModelDrafter
from fastinf.engine.loop import Loop
from fastinf.engine.outputs import Completion, Stats, Update
from fastinf.engine.paged import PagedModel
from fastinf.engine.parser import RequestParser, is_conversation, tokenize
from fastinf.engine.ragged import SchedulingResult, Uid, read_uid, read_uids
from fastinf.engine.request import Outbox
from fastinf.engine.stream import AsyncStream, OnError, StepQueue, Stream, parse_all
from fastinf.engine.warmup import allocate_caches, batch_tokens
from fastinf.hf.adapters import unwrapped
from fastinf.hf.generate import Generate
from fastinf.hf.loading import load_model
from fastinf.hf.surgery import activate
from fastinf.hf.weight_plan import update_weights
from fastinf.kernels.weight import Quantization

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Engine:
    """Runs many sequences at once on a causal language model, over a paged cache.

    `model` is a model, which is replaced in place if it is not yet, or anything that `load` takes.
    `device`, `dtype`, `quantize` and `tp_group` are as there.

    The cache takes at most `cache_bytes`. Without that, it takes 2 GiB on a CPU, and on a GPU
    `cache_fraction`, by default 0.9, of the memory that the largest pass leaves free. A page holds
    `block_size` tokens. The cache keeps the model's dtype, or with ``kv_cache_dtype="int8"`` fits
    more tokens at a small cost in accuracy.

    A pass computes at most `max_batch_tokens` tokens, of at most `max_sequences` sequences. By
    default that is 8,192 on an H100 and 2,048 on smaller GPUs. On a CPU it is 768, and fewer while
    streams are decoding.

    `adapters` maps names to the folders or hub names of LoRA adapters, for a request's `adapter`.
    Drafts come from the smaller `assistant_model`, which takes a fifth of the cache, or are up to
    `prompt_lookup_num_tokens` of a request's own text. They change its speed, not its answer.

    Any thread may call it. Passes run on a thread of the engine's own, and serve all callers.
    """

    def __init__(
        self,
        model: nn.Module | Source,
        *,
        tokenizer: Any = None,
        device: torch.device | str | int | None = None,
        dtype: Dtype | None = None,
        quantize: Quantization | None = None,
        tp_group: "ProcessGroup | None" = None,
        cache_bytes: int | None = None,
        cache_fraction: float | None = None,
        block_size: int = 32,
        max_batch_tokens: int | None = None,
        max_sequences: int = 256,
        kv_cache_dtype: Literal["auto", "int8"] = "auto",
        adapters: Sources | None = None,
        assistant_model: nn.Module | Source | None = None,
        prompt_lookup_num_tokens: int | None = None,
    ) -> None:
        if prompt_lookup_num_tokens is not None:
            checks.integer("prompt_lookup_num_tokens", prompt_lookup_num_tokens, 1)
            if assistant_model is not None:
                raise ValueError("give either prompt_lookup_num_tokens or assistant_model")
        if not isinstance(adapters, Mapping | None):
            raise TypeError(
                f"adapters is {reprlib.repr(adapters)}, expected a dict of names to folders"
            )
        if kv_cache_dtype not in ("auto", "int8"):
            raise ValueError(f"kv_cache_dtype is {kv_cache_dtype!r}, expected 'auto' or 'int8'")
        if cache_bytes is not None:
            cache_bytes = int(checks.number("cache_bytes", cache_bytes))
        if cache_fraction is not None:
            cache_fraction = checks.number("cache_fraction", cache_fraction, 1)
        if checks.integer("block_size", block_size, 0) not in (16, 32, 64, 128, 256):
            raise ValueError(f"block_size is {block_size}, expected 16, 32, 64, 128 or 256")
        if max_batch_tokens is not None:
            max_batch_tokens = checks.integer("max_batch_tokens", max_batch_tokens, 1)
        max_sequences = checks.integer("max_sequences", max_sequences, 1)
        if tokenizer is not None and not hasattr(tokenizer, "decode"):
            raise TypeError(f"tokenizer is a {type(tokenizer).__name__}, expected a tokenizer")

        self._module = _replaced(model, device, dtype=dtype, quantize=quantize, tp_group=tp_group)
        if tokenizer is not None:
            self.tokenizer = tokenizer
        layout = int(block_size), max_sequences, kv_cache_dtype == "int8"
        self._model = PagedModel(self._module, *layout, adapters)
        models = self._models = [self._model]
        if assistant_model is not None:
            models.append(PagedModel(_replaced(assistant_model, self._module.device), *layout))
        max_tokens = max_batch_tokens or batch_tokens(self._model)
        allocate_caches(models, max_tokens, cache_bytes, cache_fraction)
        drafter: Drafter | None = ModelDrafter(*models) if assistant_model is not None else None
        if prompt_lookup_num_tokens:
            drafter = LookupDrafter(self._model, int(prompt_lookup_num_tokens))
        smooth = max_batch_tokens is None and self._model.device.type == "cpu"
        self._core = EngineCore(self._model, max_tokens, max_sequences, drafter, smooth=smooth)
        self._loop = Loop(self._core)
        self._steps = StepQueue(self._loop)
        # A tokenizer, and what its requests share: the constraints' compiler and tokens' texts.
        self._per_tokenizer: tuple[Any, ConstraintCompiler, dict[int, str]] | None = None
        weakref.finalize(self, self._loop.close)  # which also runs when Python exits
        self._loop.start()

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer that was given, else the one that came with the model, else None."""
        return load_tokenizer(self._module)

    @property
    def block_size(self) -> int:
        """The number of tokens in a page."""
        return self._model.pool.size

    @property
    def max_context(self) -> int:
        """The length limit of a sequence: the model's, or the cache's if that is less."""
        return self._model.max_context

    @property
    def free_blocks(self) -> int:
        """The number of pages that no sequence holds, counting those kept for prefix caching."""
        return self._loop.call(partial(getattr, self._model.pool, "free"))

    @property
    def healthy(self) -> bool:
        """Whether it takes requests: it is not closed, and neither its GPU nor a rank has died."""
        return not self._loop.closing

    def stats(self) -> Stats:
        """Returns the load after the last pass, and totals. It never waits for a pass."""
        return replace(self._loop.stats)

    def tokenize(
        self, prompt: Any, *, tools: Any = None, chat_template_kwargs: Any = None
    ) -> list[int]:
        """Returns the ids that a prompt stands for, which is text, chat messages or ids."""
        return tokenize(self._model, self.tokenizer, prompt, tools, chat_template_kwargs)

    def generate(self, prompts: Iterable[Any], **options: Any) -> list[Completion]:
        """Returns `n` answers for each prompt, in order. It takes what `stream` takes."""
        with self._stream(list(_several(prompts)), Outbox(streamed=False), None, options) as stream:
            updates = sorted(stream, key=attrgetter("index", "sample"))
        return [update.completion for update in updates if update.completion]

    def stream(
        self, prompts: Iterable[Any], *, on_error: OnError | None = None, **options: Any
    ) -> Stream:
        """Returns an iterator with an `Update` for each new token of each prompt.

        A prompt is text, token ids, chat messages, or a dict of one as "prompt" and of its own
        options. These are the fields of `SamplingParams`, and the keywords of `tokenize`.

        A list is checked now, and any other iterable as it is read. A request that cannot run
        raises, or is left out and passed to `on_error(index, error)`.
        """
        return self._stream(_several(prompts), Outbox(), on_error, options)

    def astream(self, prompts: Iterable[Any], **options: Any) -> AsyncStream:
        """Starts the prompts, and returns their updates for `async for`. It never waits for a pass.

        It takes what `generate` takes. If it refuses one prompt, none starts.
        """
        if self._model.lockstep_group:
            raise RuntimeError(
                "under tensor parallelism, astream needs lead() on the first rank and follow() on "
                "the others"
            )
        requests = list(parse_all(_several(prompts), self._parser(options), None))
        return AsyncStream(self._loop, self, requests)

    def add_request(self, prompt: Any, **options: Any) -> int:
        """Queues a prompt for `step`, and returns its id, which is its updates' `index`."""
        with self._refusing_together():
            return self._steps.add(prompt, self._parser(options))

    def abort(self, request_id: int) -> None:
        """Ends a request of `add_request`, if it is unfinished. It gives no more updates."""
        self._steps.cancel(request_id)

    def step(self) -> list[Update]:
        """Runs passes until requests of `add_request` have updates, and returns those.

        The list is empty once all have ended. If one has failed, this raises, and the others go on.
        """
        return self._steps.step()

    def close(self, drain: bool = False) -> None:
        """Refuses new requests, stops the engine's thread and frees the cache.

        With `drain`, the requests that have been submitted run to their ends first. Otherwise their
        readers get `EngineClosed`.
        """
        self._loop.close(drain=drain, timeout=None)
        for model in self._models if self._loop.stopped else ():
            model.release()

    def lead(self) -> None:
        """Makes this rank, the first, the only one that takes calls. The others must `follow`."""
        if group := self._model.tp_group:
            if group.rank:
                raise RuntimeError(f"rank {group.rank} cannot lead: call follow()")
            self._loop.call(self._model.lead)

    def follow(self) -> None:
        """Runs this rank's part of the first rank's passes, until that closes its engine."""
        if not (self._model.tp_group and self._model.tp_group.rank):
            raise RuntimeError("only a tensor-parallel rank other than the first can follow")
        self._loop.close(timeout=None)
        with torch.no_grad():
            self._model.follow()
        self.close()

    def put(self, uids: Iterable[Uid], token_tensors: Iterable[Any]) -> Tensor:
        """Appends tokens to sequences in one pass, and returns the last logits of each.

        An unknown uid starts a sequence. If it raises, every sequence is as it was.
        """
        with self._refusing_together():
            keys, tensors = read_uids(uids), list(token_tensors)
        core, stream, abandoned = self._core, self._model.current_stream(), False

        def confirm() -> None:
            if abandoned:
                raise CancelledError

        def run() -> Tensor:
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                return core.put(keys, tensors, confirm)

        try:
            return self._loop.call(run)
        finally:
            abandoned = True

    def can_schedule(self, uids: Iterable[Uid], lengths: Iterable[int]) -> SchedulingResult:
        """Tells whether `put` would take `lengths` more tokens, with no cached prefix."""
        keys, counts = read_uids(uids), list(lengths)
        return self._loop.call(partial(self._core.ragged.can_schedule, keys, counts))

    def query(self, uid: Uid, max_request_tokens: int, max_request_blocks: int) -> tuple[int, int]:
        """Returns how many more tokens the sequence can take, and the new pages they need."""
        tokens = checks.integer("max_request_tokens", max_request_tokens, 0)
        pages = checks.integer("max_request_blocks", max_request_blocks, 0)
        return self._loop.call(partial(self._core.ragged.query, read_uid(uid), tokens, pages))

    def flush(self, uid: Uid) -> None:
        """Frees the sequence, if there is one."""
        self._loop.post(partial(self._core.ragged.flush, read_uid(uid)))

    def _stream(
        self,
        prompts: Iterable[Any],
        outbox: Outbox,
        on_error: OnError | None,
        options: dict[str, Any],
    ) -> Stream:
        with self._refusing_together():
            return Stream(self._loop, outbox, self, prompts, self._parser(options), on_error)

    def _parser(self, options: dict[str, Any]) -> RequestParser:
        if self._loop.closing:
            raise self._loop.closed_error()
        model, tokenizer = self._model, self.tokenizer
        if not (shared := self._per_tokenizer) or shared[0] is not tokenizer:
            compiler = ConstraintCompiler(tokenizer, model.outputs)
            shared = self._per_tokenizer = tokenizer, compiler, {}
        return RequestParser(model, self._module.generation_config, *shared, options)

    @contextmanager
    def _refusing_together(self) -> Iterator[None]:
        """Makes input that this rank refuses an error on the others, which would wait for it."""
        try:
            yield
        except Exception as error:
            if self._model.lockstep_group:
                self._loop.call(partial(_raise_together, self._model, error))
            raise


def _replaced(model: nn.Module | Source, device: Any, **changes: Any) -> Any:
    """Returns a replaced language model: loaded, or the given one with `changes` made in place."""
    changes = {name: value for name, value in changes.items() if value is not None}
    if not isinstance(model, nn.Module):
        return activate(load_model(model, device=device, **changes, causal=True), strict=True)
    module = unwrapped(model)
    if not hasattr(module, "generate"):
        raise TypeError(f"{type(module).__name__} is not a causal language model")
    if device is not None:
        module.to(device)
    if changes or not Generate.find(module):
        update_weights(module, **changes)
        activate(module)
    return module


def _raise_together(model: PagedModel, error: Exception) -> None:
    with model.together():
        raise error


def _several(prompts: Any) -> Iterable[Any]:
    if isinstance(prompts, str | Mapping) or is_conversation(prompts):
        return [prompts]
    if not isinstance(prompts, Iterable):
        raise TypeError(f"prompts is {reprlib.repr(prompts)}, expected a list or other iterable")
    return prompts
