"""The state of one answer, and the outbox through which its tokens reach the caller."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from fastinf.engine.outputs import Completion, Logprobs, PromptInfo, Update
from fastinf.engine.pages import Sequence
from fastinf.engine.params import SamplingParams
from fastinf.engine.sampler import Sampler
from fastinf.engine.text import Detokenizer, StopStrings


class Failure(NamedTuple):
    """The error that ended the request at `index`."""

    index: int  # type: ignore[assignment]
    error: BaseException
    is_own: bool  # the request caused it, and not the model or the device


@dataclass(eq=False, slots=True)
class Outbox:
    """A caller's results. The loop appends to `items`, and the caller takes from the other end."""

    eager: bool = False  # its requests get passes even while the caller is not waiting for one
    streamed: bool = True  # otherwise it gets only the last update of each answer
    closed: bool = False
    items: deque[Update | Failure] = field(default_factory=deque)
    # The unfinished answers to each prompt. Only the loop reads or writes this.
    requests: dict[int, dict["Request", None]] = field(default_factory=dict)


class Request:
    """One answer to a prompt. A caller makes it, and from then on only the loop touches it."""

    outbox: Outbox

    def __init__(
        self,
        index: int,
        sample: int,
        prompt: PromptInfo,
        params: SamplingParams,
        limit: int,
        sampler: Sampler,
        detokenizer: Detokenizer | None,
        decoder_start: list[int] | None,
    ) -> None:
        self.index, self.sample, self.prompt = index, sample, prompt
        self.params, self.limit, self.sampler = params, limit, sampler
        self.sequence = Sequence((decoder_start or prompt.tokens).copy(), adapter=params.adapter)
        if decoder_start:  # the prompt is then an encoder's
            self.sequence.source = prompt.tokens
        self._start = len(self.sequence.tokens)
        self.generated = 0
        self.done = False
        # Under `n`, the first answer computes the prompt. The others start from its pages.
        self.forks: list[Request] = []
        self.parent: Sequence | None = None
        # The scheduler's notes.
        self.arrival = self.prefill = self.overtaken = 0

        self._detokenizer = detokenizer
        self._stops = StopStrings(params.stop_strings) if params.stop_strings else None
        self._ends = () if params.ignore_eos else params.eos_token_id
        self._texts: list[str] = []
        self._logprobs: list[Logprobs] | None = None if params.logprobs is None else []

    @property
    def is_scoring(self) -> bool:
        """Whether the prompt's log-probabilities are wanted, and some are still to be computed."""
        scores = self.prompt.logprobs
        return scores is not None and len(scores) < len(self.prompt.tokens)

    def expect_token(self) -> None:
        """Holds a place for a token that is still on the device, so that a pass can be planned."""
        if self.generated + 1 < self.limit:
            self.sequence.tokens.append(0)

    def accept(self, token: int, logprobs: Logprobs | None) -> Update:
        """Appends the token, and returns its update. Raises if the sampler found no token."""
        is_complete = self.sampler.accept(token)
        self.sequence.tokens[self._start + self.generated :] = (token,)
        self.generated += 1
        if logprobs and self._logprobs is not None:
            self._logprobs.append(logprobs)
        is_end = token in (self.params.eos_token_id if is_complete else self._ends)
        text = self._detokenizer.add(token) if self._detokenizer and not is_end else ""
        stopped = is_end or is_complete
        if self._stops and self._detokenizer and not is_end:
            special = "" if text else self._detokenizer.special_text(token)
            may_stop = self.generated >= self.params.min_new_tokens
            text, at_stop = self._stops.add(text or special, may_stop=may_stop, hidden=not text)
            stopped |= at_stop
        last = stopped or self.generated == self.limit
        if last and self._stops:
            text += self._stops.held
        self._texts.append(text)
        completion = self._completion(stopped) if last else None
        return Update(self.index, token, text, completion, self.sample, logprobs, self.prompt)

    def empty_answer(self) -> Update:
        """Returns the only update of a request for no new tokens."""
        return Update(self.index, None, "", self._completion(False), self.sample, None, self.prompt)

    def _completion(self, stopped: bool) -> Completion:
        text, tokens = "".join(self._texts), self.sequence.tokens[self._start :]
        return Completion(
            text, tokens, "stop" if stopped else "length", self._logprobs, self.prompt
        )
