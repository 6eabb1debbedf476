"""What a contender is given, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

Precision = Literal["float32", "bfloat16", "int8", "int4"]


@dataclass(frozen=True)
class Setup:
    """The same for all who take part in a comparison."""

    model: str
    precision: Precision
    threads: int
    cache: Path
    device: str = "cpu"
    gguf: str | None = None  # a type of llama.cpp's, whose file fastinf then loads too

    def converted(self, suffix: str) -> Path:
        return self.cache / f"{Path(self.model).name}.{suffix}"


@dataclass(frozen=True)
class Entry:
    """A contender with one choice of its settings.

    The class is built from a `Setup` and the settings. It has some of these methods:

    - `generate(prompts, new_tokens)`: greedy tokens, for prompts of one length
    - `resume(prompts, new_tokens)`: the same for one prompt, whose keys and values it keeps, so
      that only the first call prefills
    - `encode(ids, mask)`: the last hidden states, from and to NumPy
    - `serve(requests)`: a `Reply` to each of the requests, which all wait from the start

    None stops at an end token.
    """

    name: str
    location: str  # module:class, in this package
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in self.settings.items())
        return f"{self.name} ({settings})" if settings else self.name


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


class Reply(NamedTuple):
    tokens: list[int]
    times: list[float]  # of each token, by `time.perf_counter`


def sorted_batches(requests: list[Request], size: int) -> list[list[int]]:
    """Indices in batches of similar prompt lengths, for those who pad to the longest."""
    order = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
    return [order[start : start + size] for start in range(0, len(order), size)]
