"""Speculative decoding in the engine: the drafts that a pass of decoding requests checks.

The pass samples each position with the request's own noise, so an answer has the tokens that it
would have had with no draft. A draft model samples with that noise too, and so mostly agrees.
"""

from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor

from fastinf.engine.edit_pool import EditPool
from fastinf.engine.paged import PagedModel
from fastinf.engine.pages import Sequence
from fastinf.engine.request import Request
from fastinf.engine.sampler import sample
from fastinf.errors import Unsupported
from fastinf.model.speculation import (
    MAX_DRAFT,
    Acceptance,
    PromptLookup,
    choose_lengths,
    common_prefix,
)

# The tokens that a draft model catches up on in one step, which the running streams wait for.
_CATCH_UP_TOKENS = 512
# Models of one tokenizer pad their vocabularies to different sizes.
_VOCABULARY_SLACK = 512


class Drafter(ABC):
    """Proposes drafts of up to `most` tokens for the requests of `model`."""

    def __init__(self, model: PagedModel, most: int = MAX_DRAFT) -> None:
        if model.pool.slots:
            raise Unsupported("a recurrent state cannot be rewound, so it takes no drafts")
        self._model, self._most = model, min(most, MAX_DRAFT)

    def propose(self, requests: list[Request], budget: int) -> dict[Request, list[int]]:
        """Returns the drafts that are likely to pay, within `budget` tokens and the free pages."""
        pool, limits = self._model.pool, []
        # A draft needs at most one block more, and must leave the others theirs.
        has_pages = pool.free > 2 * len(requests)
        for request in requests:
            tokens = len(request.sequence.tokens)
            room = (
                self._most if has_pages else pool.blocks_of(request.sequence) * pool.size - tokens
            )
            most = min(
                self._most, room, budget // len(requests), request.limit - request.generated - 1
            )
            limits.append(most if request.generated and not request.params.constraint else 0)
        drafts = zip(requests, self._drafts(requests, limits), strict=True)
        return {request: draft for request, draft in drafts if draft}

    @abstractmethod
    def forget(self, request: Request) -> None:
        """Frees what is kept for a request that has ended."""

    @abstractmethod
    def _drafts(self, requests: list[Request], limits: list[int]) -> list[list[int]]: ...


class LookupDrafter(Drafter):
    """Drafts from each request's own prompt and answer."""

    def __init__(self, model: PagedModel, most: int) -> None:
        super().__init__(model, most)
        self._lookups: dict[Request, PromptLookup] = {}

    def forget(self, request: Request) -> None:
        self._lookups.pop(request, None)

    def _drafts(self, requests: list[Request], limits: list[int]) -> list[list[int]]:
        drafts, chances = [], []
        for request, limit in zip(requests, limits, strict=True):
            if request not in self._lookups:
                self._lookups[request] = PromptLookup()
            sequence = request.sequence
            tokens = sequence.source + sequence.tokens if sequence.source else sequence.tokens
            draft, own = self._lookups[request].propose(tokens, limit)
            drafts.append(draft)
            chances.append(own)
        lengths = choose_lengths(chances, self._model.cost)
        return [draft[:length] for draft, length in zip(drafts, lengths, strict=True)]


class _Follower:
    """A request as the draft model knows it."""

    def __init__(self) -> None:
        self.sequence, self.acceptance = Sequence(), Acceptance()
        self.draft: list[int] = []  # the last, all but whose last token are in the cache


class ModelDrafter(Drafter):
    """Drafts with a smaller model, which reads a prompt only once a draft is likely to pay."""

    def __init__(self, model: PagedModel, draft: PagedModel) -> None:
        super().__init__(model)
        if model.has_encoder or draft.has_encoder or draft.pool.slots or draft.tp_group:
            raise Unsupported(
                "assistant_model takes two decoders with no encoder and no recurrent state, and "
                "is not sharded itself"
            )
        if abs(model.outputs - draft.outputs) > _VOCABULARY_SLACK or model.device != draft.device:
            raise ValueError(
                f"assistant_model has {draft.outputs} tokens on {draft.device}, and the model "
                f"{model.outputs} on {model.device}: they must share a tokenizer and a device"
            )
        self._draft, self._pool, self._edits = draft, draft.pool, EditPool()
        self._followers: dict[Request, _Follower] = {}

    def forget(self, request: Request) -> None:
        if follower := self._followers.pop(request, None):
            self._pool.rewind(follower.sequence)

    def _drafts(self, requests: list[Request], limits: list[int]) -> list[list[int]]:
        if self._draft.changed(thorough=False):
            for request in list(self._followers):
                self.forget(request)
            self._pool.forget()
        followers = list(map(self._follow, requests))
        chances = [
            [own.acceptance.rate] * min(limit, self._draft.max_context - len(own.sequence.tokens))
            for own, limit in zip(followers, limits, strict=True)
        ]
        lengths = choose_lengths(chances, self._model.cost, self._draft.cost)
        wanted = sorted(zip(requests, lengths, strict=True), key=lambda pair: -pair[1])
        try:
            ready = {request: n for request, n in wanted if n and self._prepare(request, n)}
            if ready:
                self._run(ready)
        except BaseException:
            for request in requests:
                self.forget(request)
            raise
        return [follower.draft for follower in followers]

    def _follow(self, request: Request) -> _Follower:
        """Brings a follower up to the request's tokens, and keeps what its last draft got right."""
        if request not in self._followers:
            self._followers[request] = _Follower()
        follower, last = self._followers[request], self._draft.vocabulary - 1
        sequence = follower.sequence
        new = [min(token, last) for token in request.sequence.tokens[len(sequence.tokens) :]]
        sequence.tokens += new
        follower.acceptance.observe(follower.draft, new)
        if follower.draft:
            self._pool.commit((sequence, common_prefix(follower.draft[:-1], new[:-1])))
        follower.draft = []
        return follower

    def _prepare(self, request: Request, length: int) -> bool:
        """Reserves pages for a draft, and reads some of a long backlog. Says if it can start."""
        sequence, pool = self._followers[request].sequence, self._pool
        matches = {sequence: [] if sequence.pages else pool.match(sequence)}
        known = len(sequence.tokens)
        sequence.tokens += [0] * (length - 1)
        if fits := pool.cost(matches) <= pool.free:
            pool.reserve(matches)
        del sequence.tokens[known:]
        if fits and sequence.pending > _CATCH_UP_TOKENS:
            self._draft.run([chunk := (sequence, _CATCH_UP_TOKENS)], lambda _: None)
            pool.commit(chunk)
            return False
        return fits

    def _run(self, lengths: dict[Request, int]) -> None:
        """Drafts for these requests, longest first. The host waits only for the last pass."""

        def pick(step: int, logits: Tensor) -> Tensor:
            samplers = [request.sampler.ahead(step) for request in lengths][: len(logits)]
            shared = logits[:, : self._model.outputs]
            return sample(shared, samplers, pool=self._edits).clamp_min_(0)

        sequences = [self._followers[request].sequence for request in lengths]
        chunks = [(sequence, sequence.pending) for sequence in sequences]
        is_short = all(size <= MAX_DRAFT for _, size in chunks)
        steps = [self._draft.run(chunks, partial(pick, 0), repeats=is_short)]
        for chunk in chunks:
            self._pool.commit(chunk)
        for step in range(1, max(lengths.values())):
            # Stand-ins, so that no page is published with tokens that may prove wrong.
            chunks = [
                (Sequence(own.tokens + [0] * step, own.pages, own.cached + step - 1), 1)
                for own, length in zip(sequences, lengths.values(), strict=True)
                if length > step
            ]
            steps.append(
                self._draft.run(chunks, partial(pick, step), None, steps[-1][: len(chunks)])
            )
        tokens = torch.nn.utils.rnn.pad_sequence(steps)
        if group := self._model.lockstep_group:
            group.broadcast(tokens)
        for (request, length), draft in zip(lengths.items(), tokens.tolist(), strict=True):
            self._followers[request].draft = draft[:length]
