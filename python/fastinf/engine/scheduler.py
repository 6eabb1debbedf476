"""Continuous batching with chunked prefill: decides what each pass computes.

No decision depends on a clock or on a hash, so tensor-parallel ranks decide alike.
"""

import time
from bisect import bisect_left, insort
from itertools import count
from operator import attrgetter

from fastinf.engine.outputs import Stats
from fastinf.engine.paged import PagedModel
from fastinf.engine.request import Request

# A CPU's pass takes time in proportion to its prompt tokens, so by default it gets this many for
# each prompt: the first while streams are decoding, and the second while none is.
_SMOOTH_CHUNK = 64
_QUIET_CHUNK = 256

# While the oldest request waits for pages, this many younger ones may start ahead of it.
_MAX_OVERTAKES = 16
# The most logits that a pass computes for prompts' log-probabilities.
MAX_SCORED_LOGITS = 1 << 25

Plan = dict[Request, int]  # the tokens of each request in a pass

_arrival = attrgetter("arrival")


class _Queue:
    """The waiting requests, in order of arrival and in order of the tokens that they need."""

    def __init__(self) -> None:
        self.by_age: list[Request] = []
        self.by_size: list[Request] = []
        self._orders = ((self.by_age, _arrival), (self.by_size, attrgetter("prefill", "arrival")))

    def __len__(self) -> int:
        return len(self.by_age)

    def add(self, request: Request) -> None:
        for order, key in self._orders:
            insort(order, request, key=key)

    def discard(self, request: Request) -> None:
        for order, key in self._orders:
            at = bisect_left(order, key(request), key=key)
            if at < len(order) and order[at] is request:
                del order[at]


class Scheduler:
    """Plans passes. The oldest request always advances and is never preempted, so none starves.

    With `smooth`, a pass takes fewer prompt tokens than `max_tokens` allows unless many wait.
    """

    def __init__(
        self, model: PagedModel, max_tokens: int, max_sequences: int, stats: Stats, *, smooth: bool
    ) -> None:
        self._model, self._pool, self._stats = model, model.pool, stats
        self._max_tokens, self._smooth = max_tokens, smooth
        self._max_scored = max(MAX_SCORED_LOGITS // model.outputs, 1)
        self.max_running = min(max_sequences, max_tokens)
        self.running: dict[Request, None] = {}
        self.waiting = _Queue()
        self._arrivals = count(1)

    def add(self, request: Request) -> None:
        """Queues a request. Its forks keep its place in line, for `enqueue` to add them later."""
        for answer in (request, *request.forks):
            answer.arrival = next(self._arrivals)
        self.enqueue(request)

    def enqueue(self, request: Request) -> None:
        cached = len(self._match(request)) // self._pool.groups * self._pool.size
        request.prefill = request.sequence.pending - cached + len(request.sequence.source)
        self.waiting.add(request)

    def remove(self, request: Request) -> None:
        """Forgets a request, and frees its pages."""
        if request in self.running:
            del self.running[request]
        else:
            self.waiting.discard(request)
        self._pool.rewind(request.sequence)

    def preempt(self, request: Request) -> None:
        """Requeues a running request. It later recomputes what the prefix cache has lost."""
        self.remove(request)
        if request.is_scoring:
            request.prompt.logprobs = [None]
        self.enqueue(request)
        self._stats.preemptions += 1

    def must_preempt(self) -> bool:
        """Tells whether the next plan will take pages from a running request."""
        free = self._pool.free
        return free < len(self.running) and free < len(self._growing())

    def plan(self) -> Plan:
        """Plans a token for each decoding request, and then chunks of prompts."""
        for request in self._growing():
            while not self._pool.free and request in self.running:
                self.preempt(max(self.running, key=_arrival))
            if request in self.running:
                self._pool.reserve({request.sequence: []})
        plan = {request: 1 for request in self.running if request.sequence.pending == 1}
        begun = []
        if len(plan) < len(self.running):
            begun = [r for r in self.running if r not in plan and r.sequence.pending > 1]
        if begun or self.waiting:
            self._plan_prompts(plan, begun)
        return plan

    def _growing(self) -> list[Request]:
        """Returns the running requests whose next token needs a new page."""
        # `PagePool.lacking` is positive, without a call for each request at each step.
        groups, size = self._pool.groups, self._pool.size
        return [
            request
            for request in self.running
            if len(request.sequence.tokens) * groups > len(request.sequence.pages) * size
        ]

    def _plan_prompts(self, plan: Plan, begun: list[Request]) -> None:
        """Gives half of the budget to the oldest prompt, and the rest to the shortest first."""
        budget = self._prompt_budget(plan, len(begun) + len(self.waiting))

        def give(request: Request, share: int = 1) -> None:
            nonlocal budget
            if request.is_scoring:
                budget = min(budget, self._max_scored)
            planned = plan.get(request, 0)
            size = min(request.sequence.pending - planned, -(-budget // share))
            plan[request] = planned + size
            is_new = not (planned or request.sequence.cached)  # so its encoder runs too
            budget = max(budget - size - is_new * len(request.sequence.source), 0)

        blocked = None
        oldest = min([*begun, *self.waiting.by_age[:1]], key=_arrival)
        if oldest not in self.running:
            if self._admit(oldest):
                begun.append(oldest)
            else:
                blocked = oldest
        if begun:
            give(min(begun, key=_arrival), share=2)

        begun.sort(key=attrgetter("sequence.pending", "arrival"), reverse=True)
        admitting = True
        while budget:
            admitting = admitting and not (blocked and blocked.overtaken >= _MAX_OVERTAKES)
            new = self.waiting.by_size[0] if admitting and self.waiting else None
            if new and not (begun and begun[-1].sequence.pending <= new.prefill):
                if admitting := self._admit(new):
                    give(new)
                    if blocked:
                        blocked.overtaken += 1
            elif begun:
                give(begun.pop())
            else:
                break

    def _prompt_budget(self, decodes: Plan, prompts: int) -> int:
        """Returns the prompt tokens of a pass. They grow as prompts outnumber the open streams."""
        room = self._max_tokens - len(decodes)
        if not self._smooth:
            return room
        streams = sum(request.outbox.streamed for request in decodes)
        chunk = _SMOOTH_CHUNK * max(prompts // streams, 1) if streams else _QUIET_CHUNK * prompts
        return min(max(chunk, len(decodes)), room)

    def _admit(self, request: Request) -> bool:
        """Starts a waiting request if there is room for it, and returns whether there was."""
        if len(self.running) == self.max_running:
            return False
        pool, sequence = self._pool, request.sequence
        matches = {sequence: self._match(request)}
        # With no page left for each of the others, it would soon be preempted, its work wasted.
        if pool.cost(matches) + len(self.running) > pool.free or not pool.has_slots(matches):
            return False
        self.waiting.discard(request)
        self.running[request] = None
        pool.reserve(matches)
        if request.parent:
            self._model.copy_pages(pool.inherit(sequence, request.parent))
            request.parent = None
        elif not request.prompt.start_time:
            request.prompt.start_time = time.monotonic()
            request.prompt.cached_tokens = sequence.cached
            self._stats.prefix_queries += len(sequence.tokens)
            self._stats.prefix_hits += sequence.cached
        return True

    def _match(self, request: Request) -> list[int]:
        """Returns the request's cached pages. Scoring a prompt needs the logits of all of it."""
        return [] if request.is_scoring else self._pool.match(request.sequence)
