"""Samples and scores the logits of a pass on the device, and reads the results back later."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from fastinf.engine.constraints import consume_tokens
from fastinf.engine.edit_pool import EditPool
from fastinf.engine.outputs import Logprobs
from fastinf.engine.request import Request
from fastinf.engine.sampler import Sampler, compute_logprobs, sample
from fastinf.engine.scheduler import Plan
from fastinf.kernels.transfer import upload
from fastinf.model.decoding import LateReader
from fastinf.model.speculation import common_prefix
from fastinf.parallel.group import TPGroup

Scored = dict[Request, list[int]]  # the tokens of each prompt that a pass gives log-probabilities
Drafts = Mapping[Request, Sequence[int]]


def scored_tokens(plan: Plan) -> Scored:
    """Returns the prompts' tokens that a pass predicts, for the requests that want them scored."""
    scored = {}
    for request, size in plan.items():
        if request.params.prompt_logprobs is not None and request.is_scoring:
            first = request.sequence.cached + 1
            if tokens := request.prompt.tokens[first : first + size]:
                scored[request] = tokens
    return scored


def logits_indices(plan: Plan, scored: Scored) -> list[int] | None:
    """Returns the tokens of a pass that need logits, or None if only each chunk's last does.

    The last tokens come first, and then those whose logits score a prompt.
    """
    if not scored:
        return None
    lasts: list[int] = []
    others: list[int] = []
    start = 0
    for request, size in plan.items():
        others += range(start, start + len(scored.get(request, ())))
        start += size
        lasts.append(start - 1)
    return lasts + others


class Readout:
    """The results of one pass, on their way to the host. Only `wait` waits for the device.

    `ready` has the requests whose pending tokens the pass completes, each with its place among the
    sampled tokens. With `tp_group`, those tokens are rank 0's. A request with a draft has a row of
    logits, and so a sampled token, more for each drafted one.
    """

    def __init__(
        self,
        plan: Plan,
        scored: Scored,
        drafts: Drafts,
        logits: Tensor,
        tp_group: TPGroup | None,
        edits: EditPool,
    ) -> None:
        self._drafts = drafts
        self._reader = LateReader(logits.device, lag=0)
        self._scored, start = scored, len(plan)
        for request, tokens in scored.items():
            own, top = logits[start : start + len(tokens)], request.params.prompt_logprobs or 0
            self._reader.request(*compute_logprobs(own, tokens, top))
            start += len(tokens)

        self.ready: dict[Request, int] = {}
        rows, samplers = self._list_drafted_draws(plan) if drafts else self._list_draws(plan)
        if not rows or rows[-1] == len(rows) - 1:  # they ascend, so these are the first
            self._tokens = sample(logits[: len(rows)], samplers, None, edits)
        else:
            self._tokens = sample(logits, samplers, rows, edits)
        if tp_group and rows:
            tp_group.broadcast(self._tokens)
        # The places whose log-probabilities are wanted, each with its number of alternatives.
        self._reported = {
            place: count
            for request in self.ready
            if (count := request.params.logprobs) is not None
            for place in self._places(request)
        }
        found: tuple[Tensor, ...] = ()
        if places := list(self._reported):
            top = max(self._reported.values())
            found = compute_logprobs(logits, self._take(places), top, [rows[at] for at in places])
        self._reader.request(self._tokens, *found)

    def device_ids(self, requests: list[Request]) -> Tensor:
        """Returns the requests' new tokens on the device, as inputs for the next pass."""
        # A draw that failed is negative. Its request ends before that pass's result is used.
        return self._take([self.ready[request] for request in requests]).clamp_min(0)

    def wait(self) -> None:
        """Waits until the results are on the host, for `prompt_scores` and `new_tokens`."""
        if results := list(self._reader.collect(drain=True)):
            *self._scores, sampled = results
            self._sampled, *self._logprobs = (tensor.tolist() for tensor in sampled)

    def tokens_of(self, request: Request) -> list[int]:
        """Returns a request's new tokens: those that its draft foresaw, and the one after."""
        first, draft = self.ready[request], self._drafts.get(request, ())
        tokens = self._sampled[first : first + len(draft) + 1]
        return tokens[: common_prefix(draft, tokens) + 1] if draft else tokens

    def prompt_scores(self) -> Iterator[tuple[Request, list[Logprobs]]]:
        for (request, tokens), (values, ids) in zip(
            self._scored.items(), self._scores, strict=True
        ):
            yield request, list(map(_entry, tokens, values.tolist(), ids.tolist()))

    def new_tokens(self) -> Iterable[tuple[Request, int, Logprobs | None]]:
        """Returns the tokens for the requests to accept. Call it once: it moves constraints on."""
        sampled, ready = self._sampled, self.ready
        consume_tokens(
            [
                (constraint, sampled[place])
                for request, place in ready.items()
                if (constraint := request.sampler.constraint) and not request.done
            ]
        )
        logprobs: list[Logprobs | None] = [None] * len(sampled)
        for (place, top), values, ids in zip(self._reported.items(), *self._logprobs, strict=True):
            logprobs[place] = _entry(sampled[place], values, ids[:top])
        if not self._drafts:
            return zip(ready, sampled, logprobs, strict=True)
        return [
            (request, token, logprobs[place])
            for request, first in ready.items()
            for place, token in enumerate(self.tokens_of(request), first)
        ]

    def _list_draws(self, plan: Plan) -> tuple[list[int], list[Sampler]]:
        """Fills `ready`, and returns each draw's row of the logits, and its sampler."""
        requests = list(plan)
        rows = [
            row
            for row, (request, size) in enumerate(plan.items())
            if size == request.sequence.pending and not request.done
        ]
        if len(rows) < len(requests):
            requests = [requests[row] for row in rows]
        self.ready = dict(zip(requests, range(len(rows)), strict=True))
        return rows, [request.sampler for request in requests]

    def _list_drafted_draws(self, plan: Plan) -> tuple[list[int], list[Sampler]]:
        """As `_list_draws`, with a draw more for each drafted token."""
        rows: list[int] = []
        samplers, row = [], 0
        for request, size in plan.items():
            draft = self._drafts.get(request, ())
            if size + len(draft) == request.sequence.pending and not request.done:
                self.ready[request] = len(rows)
                rows += range(row, row + 1 + len(draft))
                samplers += request.sampler.along(draft)
            row += 1 + len(draft)
        return rows, samplers

    def _places(self, request: Request) -> range:
        first = self.ready[request]
        return range(first, first + 1 + len(self._drafts.get(request, ())))

    def _take(self, places: list[int]) -> Tensor:
        if places == list(range(len(places))):
            return self._tokens[: len(places)]
        return self._tokens[upload(np.array(places, np.int64), self._tokens.device)]


def _entry(token: int, values: list[float], ids: list[int]) -> Logprobs:
    return Logprobs(token, values[0], dict(zip(ids, values[1:], strict=False)))
