"""Samples and scores the logits of a pass on the device, and reads the results back later."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fastinf.engine.outputs import Logprobs
from fastinf.engine.request import Request
from fastinf.engine.sampler import compute_logprobs, sample
from fastinf.engine.scheduler import Plan
from fastinf.kernels.sampling import upload
from fastinf.model.decoding import LateReader
from fastinf.model.speculation import common_prefix
from fastinf.parallel.group import TPGroup

Scored = dict[Request, list[int]]  # the tokens of each prompt that a pass gives log-probabilities
Drafts = Mapping[Request, Sequence[int]]


def scored_tokens(plan: Plan) -> Scored:
    """Returns the prompts' tokens that a pass predicts, for the requests that want them scored."""
    scored = {}
    for request, size in plan.items():
        first = request.sequence.cached + 1
        if request.is_scoring and (tokens := request.prompt.tokens[first : first + size]):
            scored[request] = tokens
    return scored


def logits_indices(plan: Plan, scored: Scored) -> list[int] | None:
    """Returns the tokens of a pass that need logits, or None if only each chunk's last does.

    The last tokens come first, and then those whose logits score a prompt.
    """
    lasts: list[int] = []
    others: list[int] = []
    start = 0
    for request, size in plan.items():
        others += range(start, start + len(scored.get(request, ())))
        start += size
        lasts.append(start - 1)
    return lasts + others if others else None


class Readout:
    """The results of one pass, on their way to the host. Only `wait` waits for the device.

    `ready` has the requests whose pending tokens the pass completes, each with its place among the
    sampled tokens. With `tp_group`, those tokens are rank 0's. A request with a draft has a row of
    logits, and so a sampled token, more for each drafted one.
    """

    def __init__(
        self, plan: Plan, scored: Scored, drafts: Drafts, logits: Tensor, tp_group: TPGroup | None
    ) -> None:
        self._drafts = drafts
        self._reader = LateReader(logits.device, lag=0)
        self._scored, start = scored, len(plan)
        for request, tokens in scored.items():
            own, top = logits[start : start + len(tokens)], request.params.prompt_logprobs or 0
            self._reader.request(*compute_logprobs(own, tokens, top))
            start += len(tokens)

        self.ready: dict[Request, int] = {}
        rows: list[int] = []
        samplers, row = [], 0
        for request, size in plan.items():
            draft = drafts.get(request, ())
            if size + len(draft) == request.sequence.pending and not request.done:
                self.ready[request] = len(rows)
                rows += range(row, row + 1 + len(draft))
                samplers += request.sampler.along(draft)
            row += 1 + len(draft)

        if _is_leading(rows):
            self._tokens = sample(logits[: len(rows)], samplers)
        else:
            self._tokens = sample(logits, samplers, rows)
        if tp_group and rows:
            tp_group.broadcast(self._tokens)
        reported = [request for request in self.ready if request.params.logprobs is not None]
        self._reported = places = [place for own in reported for place in self._places(own)]
        found: tuple[Tensor, ...] = ()
        if places:
            top = max(request.params.logprobs or 0 for request in reported)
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

    def new_tokens(self) -> Iterator[tuple[Request, int, Logprobs | None]]:
        found = {place: rest for place, *rest in zip(self._reported, *self._logprobs, strict=True)}
        for request, first in self.ready.items():
            for place, token in enumerate(self.tokens_of(request), first):
                logprobs = None
                if place in found:
                    values, ids = found[place]
                    logprobs = _entry(token, values, ids[: request.params.logprobs])
                yield request, token, logprobs

    def _places(self, request: Request) -> range:
        first = self.ready[request]
        return range(first, first + 1 + len(self._drafts.get(request, ())))

    def _take(self, places: list[int]) -> Tensor:
        if _is_leading(places):
            return self._tokens[: len(places)]
        return self._tokens[upload(torch.tensor(places), self._tokens.device)]


def _is_leading(indices: list[int]) -> bool:
    return indices == list(range(len(indices)))


def _entry(token: int, values: list[float], ids: list[int]) -> Logprobs:
    return Logprobs(token, values[0], dict(zip(ids, values[1:], strict=False)))
