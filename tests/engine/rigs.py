"""Engines on tiny models, and on a fake whose logits are a function of what its pages hold."""

import random
import zlib
from collections import Counter
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from models import zoo

from fastinf import Engine
from fastinf.hf.language import language_model
from fastinf.model.kv_cache import PagedKvCache

PAGE = 16


def engine_on(model, pages=64, **options):
    """Its pages start as NaN, so that a slot that is read before it is written shows."""
    runner = language_model(model).runner
    stack = runner.stack
    size = pages * len(stack.page_groups) * PagedKvCache.page_bytes(stack.cache_specs, PAGE)
    if states := sum(spec.nbytes for spec in stack.state_specs):  # as many as fit in half
        size += min(size // states, options.get("max_sequences", 256)) * states
    engine = Engine(model, cache_bytes=size, block_size=PAGE, **options)
    cache = engine._model._cache
    cache.buffer.fill_(-1 if cache.is_int8 else torch.nan)  # four such bytes are a NaN
    return engine


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, zoo.VOCABULARY), k=length)


def alone(stock, ids, count, **options):
    """Stock's new tokens for one prompt."""
    inputs = torch.tensor([ids], device=stock.device)
    mask = torch.ones_like(inputs)
    found = stock.generate(inputs, attention_mask=mask, max_new_tokens=count, **options)
    return found[0, len(ids) :].tolist()


def fake_logits(tokens):
    seed = zlib.crc32(np.asarray(tokens, np.int64).tobytes())
    return np.random.default_rng(seed).standard_normal(zoo.VOCABULARY, np.float32)


def fake_answer(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(fake_logits(tokens).argmax()))
    return tokens[-count:]


@cache
def _shell():
    return zoo.pair("llama")[1]


class Fake:
    """Stands in for the runner. It caches each token itself, in the slot that the tables name."""

    def __init__(self, monkeypatch, pages=64, logits=fake_logits, overlaps=False, **options):
        self.model = _shell()
        self.engine = engine_on(self.model, pages, **options)
        self.engine._model.overlaps = overlaps  # as on a GPU
        self.pages, self.passes = pages, []
        self.before_pass = lambda: None
        self._logits, self._slots = logits, np.full(pages * PAGE, -1)
        monkeypatch.setattr(language_model(self.model).runner, "step", self._step)
        monkeypatch.setattr(self.engine._model, "copy_pages", self._copy_pages)

    def _copy_pages(self, pairs):
        for source, target in pairs:
            self._slots.reshape(-1, PAGE)[target] = self._slots.reshape(-1, PAGE)[source]

    @contextmanager
    def _step(self, batch, cache, head, **_):
        places, written = [], []
        for (first, rows, cached, _), table in zip(
            batch.sequences, batch.page_tables[0], strict=True
        ):
            index = np.arange(cached + rows)
            assert batch.positions[first : first + rows].tolist() == index[cached:].tolist()
            places.append(table[index // PAGE] * PAGE + index % PAGE)
            written.append(places[-1][cached:])
        self._slots[np.concatenate(written)] = -1
        self.before_pass()
        known = [] if batch.device_ids is None else batch.device_ids.tolist()
        self._slots[np.concatenate(written)] = [*known, *batch.ids[len(known) :]]
        self.passes.append(batch.sequences[:, 1].tolist())
        ends = zip(places, batch.sequences[:, 2], strict=True)
        pasts = [(own, end) for own, cached in ends for end in range(cached, len(own))]
        if batch.logits_indices is not None:
            pasts = [pasts[index] for index in batch.logits_indices]
        logits = np.stack([self._logits(self._slots[own[: end + 1]]) for own, end in pasts])
        yield SimpleNamespace(run=lambda: torch.from_numpy(logits))

    def check_pages(self):
        """Each page is held by just the sequences that list it, or idle, or blank."""
        self.engine._loop.call(self._check_pages)

    def _check_pages(self):
        pool, core = self.engine._model.pool, self.engine._core
        assert not any(request.sequence.pages for request in core.scheduler.waiting.by_age)
        sequences = [
            *core.ragged._sequences.values(),
            *(r.sequence for r in core.scheduler.running),
        ]
        held = Counter(page for sequence in sequences for page in sequence.pages)
        assert held == pool._holders
        assert pool.free == self.pages - len(held)
        assert sorted([*held, *pool._idle, *pool._blank]) == list(range(pool._touched))
        for sequence in sequences:
            slots = self._slots.reshape(-1, PAGE)[sequence.pages].ravel()
            assert slots[: sequence.cached].tolist() == sequence.tokens[: sequence.cached]
            assert all(held[page] == 1 for page in sequence.pages[sequence.cached // PAGE :])
