"""Cases and their results, clocks, and the two ceilings that results are held against."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch

Work = Callable[[], object]

# The key of a target that is a share of the copy bandwidth. Any other key is a peer's name.
COPY = "copy"


@dataclass
class Result:
    """One piece of work, timed for fastinf and for each peer."""

    group: str
    name: str
    seconds: float
    peers: dict[str, float] = field(default_factory=dict)
    bytes: int = 0  # that it must move
    flops: int = 0
    tokens: int = 0  # that it generates
    targets: dict[str, float] = field(default_factory=dict)  # on an H100


@dataclass(frozen=True)
class Case:
    """The unit that is selected, and that fails, as one. It needs nothing from another case."""

    name: str
    function: Callable[..., Iterable[Result]]  # takes a clock, and then the arguments
    arguments: tuple = ()

    @classmethod
    def of(cls, function: Callable[..., Iterable[Result]], *arguments: object) -> "Case":
        """A case that is named as its call is."""
        return cls(f"{function.__name__.lstrip('_')}{arguments}", function, arguments)


class Clock:
    """Median times on one device. On the CPU it serves only to try the benchmark out."""

    def __init__(self, toy: bool) -> None:
        self.toy = toy
        self.device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        self._flush = torch.ones(1 << 10 if toy else 1 << 28, device=self.device)

    def random(self, *shape: int, std: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device).normal_(std=std)

    def kernel(self, work: Work, repeats: int = 15) -> float:
        """Device time between two events, from a cold L2.

        The flush reads, and so leaves no dirty lines, and it lasts long enough for the host to
        queue `work` behind it.
        """
        if self.device.type != "cuda":
            return self.call(work, repeats)
        work()
        spans = []
        for _ in range(1 if self.toy else repeats):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._flush.sum()
            start.record()
            work()
            end.record()
            spans.append((start, end))
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in spans) / 1e3

    def call(self, work: Work, repeats: int) -> float:
        """The time that a caller waits, the host's share included."""
        work()
        return statistics.median(self.once(work) for _ in range(1 if self.toy else repeats))

    def once(self, work: Work) -> float:
        self._synchronize()
        start = time.perf_counter()
        work()
        self._synchronize()
        return time.perf_counter() - start

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def in_turns(works: Mapping[str, Work], turns: int, device: torch.device) -> dict[str, float]:
    """Median seconds of each work, after one untimed call. They take turns, to share any noise."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(1 + turns):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            torch.get_device_module(device).synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(own[1:]) for name, own in seconds.items()}


def measure_ceilings(clock: Clock) -> dict[str, float]:
    """Bytes read plus written a second by a large copy, and bf16 FLOP a second by cuBLAS."""
    source = clock.random(1 << 16 if clock.toy else 1 << 30)
    target = torch.empty_like(source)
    side = 64 if clock.toy else 8192
    a, b = clock.random(side, side), clock.random(side, side)
    return {
        "copy_bandwidth": 2 * source.nbytes / clock.kernel(lambda: target.copy_(source)),
        "gemm_rate": 2 * side**3 / clock.kernel(lambda: a @ b.T),
    }
