"""`fastinf.Engine`, as it comes, with a clock around the model's part of each pass."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

import fastinf
from benchmarks.contenders.base import Reply, Request, Setup
from benchmarks.contenders.huggingface import load
from fastinf.model.runner import Runner, Step


class Served:
    def __init__(self, setup: Setup, layers: int | None = None) -> None:
        """With `layers`, the model keeps no more than so many."""
        model = load(setup)
        model.model.layers = model.model.layers[:layers]
        model.config.num_hidden_layers = len(model.model.layers)
        self._engine = fastinf.Engine(model.eval())
        self._synchronize = torch.get_device_module(setup.device).synchronize
        self._seconds = self._model_seconds = 0.0

    def serve(self, requests: list[Request]) -> list[Reply]:
        prompts = [{"prompt": prompt, "max_new_tokens": count} for prompt, count in requests]
        replies = [Reply([], []) for _ in requests]
        with self._model_timed():
            for update in self._engine.stream(prompts):
                replies[update.index].tokens.append(update.token)
                replies[update.index].times.append(time.perf_counter())
        return replies

    def scheduling_share(self) -> float:
        """Of the last `serve`: all but the model, so sampling and decoding text count too."""
        if not self._model_seconds:
            raise RuntimeError("no pass was timed")
        return 1 - self._model_seconds / self._seconds

    @contextmanager
    def _model_timed(self) -> Iterator[None]:
        load = Runner.step

        @contextmanager
        def timed(*arguments: Any, **options: Any) -> Iterator[Step]:
            def launch() -> None:
                step.launch()
                self._synchronize()  # as sampling is about to
                self._model_seconds += time.perf_counter() - start

            start = time.perf_counter()
            with load(*arguments, **options) as step:
                yield step._replace(launch=launch)

        self._model_seconds, start = 0.0, time.perf_counter()
        with mock.patch.object(Runner, "step", timed):
            yield
        self._seconds = time.perf_counter() - start
