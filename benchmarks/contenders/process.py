"""Each contender in a process of its own, so that no two share a thread pool or a crash."""

import importlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

from benchmarks.contenders.base import Entry, Setup

_PRELOADED = ["fastinf.api", *(f"transformers.models.{m}.modeling_{m}" for m in ("llama", "bert"))]
_IDLE_INTERVAL = 0.02
_IDLE_TRIES = 100

_contender: Any = None  # in a contender's process


class Failed(Exception):
    """Says which contender is missing or failed, and why."""


class Contender:
    def __init__(self, entry: Entry, setup: Setup) -> None:
        self.entry = entry
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._process = ProcessPoolExecutor(1, context)
        self._ask(_build, entry, setup)

    def call(self, method: str, *arguments: object) -> tuple[Any, float]:
        """The result and its seconds. It returns once the contender's threads are asleep."""
        (result,), seconds = self.repeat(method, [arguments], 0)
        return result, seconds

    def repeat(self, method: str, calls: list[tuple], at_least: float) -> tuple[list[Any], float]:
        """Makes the calls again until `at_least` seconds have passed, and gives the median time."""
        return self._ask(_repeat, method, calls, at_least)

    def close(self) -> None:
        self._process.shutdown()

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self._process.submit(function, *arguments).result()
        except Exception as error:
            self.close()
            if isinstance(error, ModuleNotFoundError):
                raise Failed(f"{self.entry.name} is missing: {error}") from error
            raise Failed(f"{self.entry} failed: {type(error).__name__}: {error}") from error


def _build(entry: Entry, setup: Setup) -> None:
    global _contender
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(setup.threads)
    torch.set_grad_enabled(False)
    module, name = entry.location.split(":")
    _contender = getattr(importlib.import_module(f"{__package__}.{module}"), name)(
        setup, **entry.settings
    )


def _repeat(method: str, calls: list[tuple], at_least: float) -> tuple[list[Any], float]:
    function, seconds = getattr(_contender, method), []
    while not seconds or sum(seconds) < at_least:
        start = time.perf_counter()
        results = [function(*arguments) for arguments in calls]
        seconds.append(time.perf_counter() - start)
    _wait_until_idle()
    return results, statistics.median(seconds)


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their last job."""
    for _ in range(_IDLE_TRIES):
        used = time.process_time()
        time.sleep(_IDLE_INTERVAL)
        if time.process_time() - used < _IDLE_INTERVAL / 10:
            return
    raise RuntimeError("its threads stay busy between calls, which would slow the others")
