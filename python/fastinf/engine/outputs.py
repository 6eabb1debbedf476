"""What the engine gives its callers."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(slots=True)
class Logprobs:
    """A token's log-probability under the model, before temperature, penalties and constraints."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at its position, best first


@dataclass(slots=True)
class PromptInfo:
    """A request's prompt, which all its outputs share. Times are those of `time.monotonic`."""

    tokens: list[int] = field(default_factory=list)
    cached_tokens: int = 0  # how many came from the prefix cache
    logprobs: list[Logprobs | None] | None = None  # the first token has none
    arrival_time: float = 0.0
    start_time: float = 0.0  # when it left the queue
    first_token_time: float = 0.0


@dataclass(slots=True)
class Completion:
    """An answer. `tokens` ends with the token that ended it; `text` has no end token or stop."""

    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length"]
    logprobs: list[Logprobs] | None = None
    prompt: PromptInfo = field(default_factory=PromptInfo, compare=False, repr=False)


@dataclass(slots=True)
class Update:
    """One new token of an answer to the request at `index`. The last has the `completion` too."""

    index: int
    token: int | None  # None only under `max_new_tokens=0`
    text: str
    completion: Completion | None
    sample: int = 0  # which of the request's `n` answers
    logprobs: Logprobs | None = None
    prompt: PromptInfo = field(default_factory=PromptInfo, compare=False, repr=False)


@dataclass(slots=True)
class Stats:
    """The engine's load after its last pass, and its totals since it was made."""

    running: int = 0  # sequences that hold pages
    waiting: int = 0
    cache_usage: float = 0.0  # the share of pages that sequences hold
    preemptions: int = 0
    prefix_queries: int = 0  # prompt tokens looked up in the prefix cache
    prefix_hits: int = 0  # and those found there
    prompt_tokens: int = 0
    generated_tokens: int = 0
    passes: int = 0
    pass_seconds: float = 0.0  # in the model and the sampler
    loop_seconds: float = 0.0  # all of the loop's work, passes included
    drafted_tokens: int = 0  # that passes have checked
    accepted_tokens: int = 0  # and found right
