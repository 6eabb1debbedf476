"""All of an engine's changing state, and its step. Only the loop's thread touches it."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastinf.engine.drafting import Drafter
from fastinf.engine.edit_pool import EditPool
from fastinf.engine.outputs import Logprobs, Stats, Update
from fastinf.engine.paged import PagedModel
from fastinf.engine.pages import Chunk
from fastinf.engine.ragged import Ragged, SchedulingError, SchedulingResult, Uid
from fastinf.engine.readout import Drafts, Readout, logits_indices, scored_tokens
from fastinf.engine.request import Failure, Outbox, Request
from fastinf.engine.scheduler import Plan, Scheduler
from fastinf.errors import Unsupported

_NOT_FINITE = "the logits are not finite: try float32 or bfloat16"


class EngineCore:
    """Runs the scheduler's passes, and posts their results to the requests' outboxes.

    If the model `overlaps`, a step launches its pass before it reads the previous pass's tokens,
    which reach it on the device. So the host plans and detokenises while the device computes.
    Drafts need every token on the host, so passes do not overlap while the load allows drafts.
    """

    def __init__(
        self,
        model: PagedModel,
        max_tokens: int,
        max_sequences: int,
        drafter: Drafter | None = None,
        *,
        smooth: bool,
    ) -> None:
        self.model, self._drafter, self._totals = model, drafter, Stats()
        self._max_tokens, limits = max_tokens, (max_tokens, max_sequences)
        self.scheduler = Scheduler(model, *limits, self._totals, smooth=smooth)
        self.ragged = Ragged(model, *limits)
        self.touched: set[Outbox] = set()  # those with news, until the loop has seen it
        self._unread: Readout | None = None
        self._edits = EditPool()
        self._arrived: list[Request] = []  # since the last step, and with an adapter of their own
        self._thorough = False  # whether the next check of the weights samples their values

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def stats(self, loop_seconds: float) -> Stats:
        """Returns a copy of the statistics."""
        pool, scheduler = self.model.pool, self.scheduler
        return replace(
            self._totals,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_usage=1 - pool.free / pool.count,
            loop_seconds=loop_seconds,
        )

    def add(self, outbox: Outbox, requests: list[Request], *, check_weights: bool) -> None:
        self._thorough |= check_weights
        self.touched.add(outbox)
        for request in () if outbox.closed else requests:
            answers = outbox.requests[request.index] = dict.fromkeys([request, *request.forks])
            for answer in answers:
                answer.outbox = outbox
            self.scheduler.add(request)
            if request.params.adapter is not None:
                self._arrived.append(request)

    def abort(self, outbox: Outbox, index: int | None = None) -> None:
        """Ends one request of an outbox or all of them, and frees their pages."""
        for one in list(outbox.requests) if index is None else [index]:
            for request in list(outbox.requests.get(one, ())):
                self._retire(request)

    def put(self, uids: list[Uid], tensors: list[Any], confirm: Callable[[], None]) -> Tensor:
        if self.model.has_encoder:
            raise Unsupported("put cannot run an encoder-decoder: use generate or stream")
        with self.model.together():
            self._follow_weights(thorough=any(uid not in self.ragged for uid in uids))
            return self.ragged.put(uids, tensors, confirm)

    def step(self) -> None:
        """Runs one pass. It raises only if the device or a rank has failed for good."""
        try:
            self._follow_weights(thorough=self._thorough)
        except Exception as error:
            self._fail_all([*self.scheduler.running, *self.scheduler.waiting.by_age], error)
            return
        self._thorough = False
        self._fail_without_adapter(self._arrived)
        self._arrived.clear()
        may_draft = bool(self._drafter) and self.model.cost.has_room(len(self.scheduler.running))
        if may_draft or self.scheduler.must_preempt():  # which needs every token on the host
            self._deliver()
        if plan := self.scheduler.plan():
            self._run(plan, may_draft and all(request.sequence.pending == 1 for request in plan))
        elif self._unread:
            self._deliver()
        elif self.scheduler.waiting:
            self._fail_oldest()

    def _run(self, plan: Plan, may_draft: bool) -> None:
        previous = self._unread
        carried = list(filter(previous.ready.__contains__, plan)) if previous else []
        plan = dict.fromkeys(carried, 1) | plan  # tokens that are still on the device come first
        scored = scored_tokens(plan)
        drafts: Drafts = {}

        def read(logits: Tensor) -> Readout:
            self._deliver()  # first, as penalties and constraints depend on the tokens so far
            return Readout(plan, scored, drafts, logits, self.model.lockstep_group, self._edits)

        start, seconds = time.perf_counter(), self._totals.pass_seconds
        try:
            ids = previous.device_ids(carried) if previous and carried else None
            drafts = self._append_drafts(plan) if may_draft else {}
            chunks = [(request.sequence, size) for request, size in plan.items()]
            wanted = logits_indices(plan, scored)
            if drafts:
                chunks = [(request.sequence, request.sequence.pending) for request in plan]
                wanted = list(range(sum(size for _, size in chunks)))
            readout = self.model.run(chunks, read, wanted, ids, repeats=bool(drafts))
            if drafts:
                chunks = self._settle_drafts(drafts, readout)
        except BaseException as error:
            for request in drafts:
                self.model.pool.truncate(request.sequence, request.sequence.cached + 1)
            # A prompt is the likely cause, as of running out of memory. The rest try again.
            prompts = [r for r, size in plan.items() if size > 1 or not r.prompt.first_token_time]
            self._fail_all(prompts or plan, error)
            for request in plan if self.model.pool.slots else ():
                if not request.done:  # the pass may have changed some of its states
                    self.scheduler.preempt(request)
            return
        self._totals.pass_seconds = seconds + time.perf_counter() - start
        self._totals.passes += 1
        for request, chunk in zip(plan, chunks, strict=True):
            if not request.done:
                self.model.pool.commit(chunk)
        for request in readout.ready:
            request.expect_token()
        self._unread = readout
        if drafts or not self.model.overlaps:
            self._deliver()

    def _append_drafts(self, plan: Plan) -> Drafts:
        assert self._drafter
        drafts = self._drafter.propose(list(plan), self._max_tokens - len(plan))
        for request, draft in drafts.items():
            request.sequence.tokens += draft
            self.model.pool.reserve({request.sequence: []})
        return drafts

    def _settle_drafts(self, drafts: Drafts, readout: Readout) -> list[Chunk]:
        """Drops the drafted tokens that were wrong, and returns the pass's chunks without them."""
        readout.wait()
        chunks = [(own.sequence, len(readout.tokens_of(own))) for own in readout.ready]
        for sequence, size in chunks:
            self.model.pool.truncate(sequence, sequence.cached + size)
            self._totals.accepted_tokens += size - 1
        self._totals.drafted_tokens += sum(map(len, drafts.values()))
        return chunks

    def _deliver(self) -> None:
        """Reads the results of the last pass, if they are unread, and posts their updates."""
        if not (readout := self._unread):
            return
        readout.wait()
        self._unread = None
        for request, scores in readout.prompt_scores():
            if request.done:
                continue
            if any(math.isnan(score.logprob) for score in scores):
                self._fail(request, RuntimeError(_NOT_FINITE), is_own=True)
            elif request.prompt.logprobs:
                request.prompt.logprobs += scores
        for request, token, logprobs in readout.new_tokens():
            try:
                if not request.done:
                    self._accept(request, token, logprobs)
            except Exception as error:  # a tokenizer's or a constraint's; the others go on
                self._fail(request, error, is_own=True)

    def _accept(self, request: Request, token: int, logprobs: Logprobs | None) -> None:
        if logprobs and token >= 0 and math.isnan(logprobs.logprob):
            raise RuntimeError(_NOT_FINITE)
        if not request.generated and not self._begin_answers(request):
            return
        self._post(request, request.accept(token, logprobs))
        self._totals.generated_tokens += 1

    def _begin_answers(self, request: Request) -> bool:
        """Starts the forks of a request whose prompt has run. Returns whether it wants tokens."""
        if not request.prompt.first_token_time:
            request.prompt.first_token_time = time.monotonic()
            self._totals.prompt_tokens += len(request.prompt.tokens)
        forks, request.forks = request.forks, []
        if not request.limit:
            for answer in (request, *forks):
                self._post(answer, answer.empty_answer())
            return False
        for fork in forks:
            fork.parent = request.sequence
            self.scheduler.enqueue(fork)
        return True

    def _post(self, request: Request, update: Update) -> None:
        if update.completion or request.outbox.streamed:
            request.outbox.items.append(update)
            self.touched.add(request.outbox)
        if update.completion:
            self._retire(request)

    def _retire(self, request: Request) -> None:
        request.done = True
        self.scheduler.remove(request)
        if self._drafter:
            self._drafter.forget(request)
        unfinished = request.outbox.requests
        del unfinished[request.index][request]
        if not unfinished[request.index]:
            del unfinished[request.index]
        self.touched.add(request.outbox)

    def _fail(self, request: Request, error: BaseException, *, is_own: bool) -> None:
        """Ends every answer to the request's prompt."""
        if not request.done:
            request.outbox.items.append(Failure(request.index, error, is_own))
            self.abort(request.outbox, request.index)

    def _fail_all(self, requests: Iterable[Request], error: BaseException) -> None:
        self.model.check_alive()
        self._deliver()
        for request in requests:
            self._fail(request, error, is_own=False)

    def _fail_oldest(self) -> None:
        """Fails the request that cannot start although no other is running."""
        pool, request = self.model.pool, self.scheduler.waiting.by_age[0]
        message = (
            f"it needs {pool.blocks_for(len(request.sequence.tokens))} pages, but the "
            f"sequences of `put` hold {pool.count - pool.free} of {pool.count}: flush some"
        )
        if not pool.has_slots([request.sequence]):
            message = f"the sequences of `put` hold all {pool.slots} recurrent states: flush some"
        error = SchedulingError(message, SchedulingResult.KVCacheLimitExceeded)
        self._fail(request, error, is_own=True)

    def _follow_weights(self, *, thorough: bool) -> None:
        """Drops every page if the model's weights have changed."""
        if self.model.changed(thorough=thorough):
            self._deliver()
            for request in list(self.scheduler.running):
                self.scheduler.preempt(request)
            self.ragged.drop_pages()
            self.model.pool.forget()
            self._fail_without_adapter([*self.scheduler.waiting.by_age])

    def _fail_without_adapter(self, requests: list[Request]) -> None:
        for request in requests:
            if (name := request.params.adapter) not in self.model.adapters:
                error = ValueError(f"the adapter {name!r} is gone, or one is merged into the model")
                self._fail(request, error, is_own=True)
