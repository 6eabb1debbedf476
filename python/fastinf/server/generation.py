"""Runs chat and completion requests on the engine, and wraps their choices as replies."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any

from starlette.responses import Response

from fastinf.engine.engine import Engine
from fastinf.engine.errors import ContextLengthError
from fastinf.engine.outputs import Completion, Update
from fastinf.server.chat import ChatJob
from fastinf.server.chat_template import ChatTemplate
from fastinf.server.completions import CompletionJob
from fastinf.server.endpoint import Events, Handler, Json, json_response
from fastinf.server.errors import ApiError
from fastinf.server.job import Job
from fastinf.server.limits import Quota
from fastinf.server.logprobs import Vocabulary
from fastinf.server.metrics import EngineCollector, Metrics
from fastinf.server.protocol import ChatRequest, CompletionRequest, Request


class GenerationService:
    """Serves an engine. Past `max_queue` choices, running or waiting, it answers 429."""

    def __init__(self, engine: Engine, name: str, model_type: str, max_queue: int) -> None:
        self._engine, self.name = engine, name
        self.tokenizer, self.max_context = engine.tokenizer, engine.max_context
        self._choices = Quota(max_queue, "open choices")

        vocabulary, template = Vocabulary(self.tokenizer), ChatTemplate(engine, model_type)
        chat = partial(ChatJob, engine, vocabulary, template)
        completion = partial(CompletionJob, engine, vocabulary)
        self.handlers: Mapping[str, tuple[type[Request], Handler]] = {
            "/v1/chat/completions": (ChatRequest, partial(self._handle, chat)),
            "/v1/completions": (CompletionRequest, partial(self._handle, completion)),
        }

        metrics = self.metrics = Metrics()
        metrics.registry.register(EngineCollector(engine))
        self._finished = metrics.counter(
            "request_success", "Choices that ended.", "finished_reason"
        )
        self._queue_time = metrics.histogram("request_queue_time_seconds", "Time to a first pass.")
        self._first_time = metrics.histogram(
            "time_to_first_token_seconds", "Time to a first token."
        )
        self._gap_time = metrics.histogram("inter_token_latency_seconds", "Time between tokens.")

    @property
    def healthy(self) -> bool:
        return self._engine.healthy

    def close(self) -> None:
        self._engine.close()

    async def _handle(self, make_job: Callable[[Any], Job], request: Any) -> Response | Events:
        job = make_job(request)
        if job.choices > self._choices.limit:
            raise ApiError(
                f"the request asks for {job.choices:,} choices (prompts times n), and the server "
                f"holds {self._choices.limit:,}: split it, or raise --max-queue"
            )
        return self._stream(job) if request.stream else await self._complete(job)

    async def _complete(self, job: Job) -> Response:
        usage = _Usage()
        answers: dict[int, Completion] = {}
        async with aclosing(self._run(job)) as batches:
            async for updates in batches:
                for update in updates:
                    usage.add(update)
                    if update.completion:
                        answers[job.index_of(update)] = update.completion

        def respond() -> Response:
            choices = [job.choice(index, answers[index]) for index in range(job.choices)]
            body = {"choices": choices, "usage": usage.describe()}
            return json_response(self._envelope(job, job.reply_object) | body)

        return await asyncio.to_thread(respond)

    async def _stream(self, job: Job) -> Events:
        usage, options = _Usage(), job.request.stream_options
        envelope = self._envelope(job, job.chunk_object)
        if options.include_usage:
            envelope["usage"] = None

        def chunks(updates: list[Update]) -> list[Json]:
            found = []
            for update in updates:
                usage.add(update)
                for choice in job.deltas(update):
                    found.append({**envelope, "choices": [choice]})
                    if options.continuous_usage_stats:
                        found[-1]["usage"] = usage.describe()
            return found

        async with aclosing(self._run(job)) as batches:
            async for updates in batches:
                yield await asyncio.to_thread(chunks, updates) if job.echoes else chunks(updates)
        if options.include_usage:
            yield [{**envelope, "choices": [], "usage": usage.describe()}]

    def _envelope(self, job: Job, kind: str) -> Json:
        identifier = f"{job.id_prefix}-{uuid.uuid4().hex}"
        model = job.request.model or self.name
        return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}

    async def _run(self, job: Job) -> AsyncGenerator[list[Update], None]:
        """Yields the updates of each pass. Closing or cancelling it frees the job's pages."""

        def submit() -> Any:
            with _as_client_errors():
                return self._engine.astream(job.prompts(), adapter=adapter)

        adapter = None if job.request.model == self.name else job.request.model or None
        start = time.monotonic()
        latest: dict[int, float] = {}  # when each choice last had a token
        # If this is cancelled during `submit`, the stream is dropped, which aborts it too.
        with self._choices.share(job.choices), await asyncio.to_thread(submit) as stream:
            while updates := await stream.read():
                now = time.monotonic()
                for update in updates:
                    index = job.index_of(update)
                    self._observe(update, now - latest.get(index, start), index not in latest)
                    latest[index] = now
                yield updates
        self.metrics.latency.observe(time.monotonic() - start)

    def _observe(self, update: Update, seconds: float, is_first: bool) -> None:
        if is_first:
            self._first_time.observe(seconds)
            self._queue_time.observe(update.prompt.start_time - update.prompt.arrival_time)
        else:
            self._gap_time.observe(seconds)
        if update.completion:
            self._finished.labels(update.completion.finish_reason).inc()


class _Usage:
    """Counts a request's tokens. A prompt counts once, however many choices it has."""

    def __init__(self) -> None:
        self._prompts: set[int] = set()
        self._prompt_tokens = self._cached_tokens = self._new_tokens = 0

    def add(self, update: Update) -> None:
        self._new_tokens += update.token is not None
        if update.index not in self._prompts:
            self._prompts.add(update.index)
            self._prompt_tokens += len(update.prompt.tokens)
            self._cached_tokens += update.prompt.cached_tokens

    def describe(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": self._prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


@contextmanager
def _as_client_errors() -> Iterator[None]:
    """Makes a 400 of the engine's refusal of a request."""
    try:
        yield
    except (TypeError, ValueError) as error:
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        raise ApiError(f"{error!s:.2000}".removeprefix("request 0: "), code=code) from None
