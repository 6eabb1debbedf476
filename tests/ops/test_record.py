import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastinf import ops
from fastinf.kernels.launch import Kernels
from fastinf.kernels.recording import record
from ops.accuracy import assert_same_bits
from ops.chain import Chain


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    """BLAS sums in another order than the kernels of a recording."""
    monkeypatch.setattr(Kernels, "_prefers_blas", lambda *_: False)


@pytest.mark.parametrize("batch", [1, 3])
def test_one_recording_follows_its_tables_and_equals_eager(backend, dtype, batch):
    chain = Chain(backend.device, dtype, batch)
    replay = record(backend.device, chain.launch)
    for slots, cached in [(8, [0, 7, 2]), (700, [650, 3, 100]), (48, [20, 47, 0])]:
        cache = torch.randn(2, 2, batch, 2, slots, 16, device=backend.device).to(dtype)
        chain.start_step([5, slots % 100, 9][:batch], cached[:batch])
        results = []
        for run in (replay, lambda: chain.launch(Kernels(backend.device))):
            chain.use_cache(cache.clone())
            chain.out.fill_(torch.nan)
            run()
            results.append((chain.out.clone(), chain.cache))
        assert chain.out.isfinite().all()
        assert not torch.equal(chain.cache, cache)
        for replayed, eager in zip(*results, strict=True):
            assert_same_bits(replayed, eager)


def test_recording_runs_nothing_and_each_replay_runs_once(backend):
    x, total = torch.ones(1, 8, device=backend.device), torch.zeros(1, 8, device=backend.device)
    weight = torch.eye(8, device=backend.device)
    replay = record(backend.device, lambda ops: ops.linear(total, x, weight, residual=total))
    assert (total == 0).all()
    replay()
    replay()
    assert (total == 2).all()


def test_a_recording_owns_its_tensors_until_it_goes(backend):
    x, out = torch.ones(1, 8, device=backend.device), torch.empty(1, 8, device=backend.device)
    weights = [torch.eye(8, device=backend.device)]
    storage = weakref.ref(weights[0].untyped_storage())
    replay = record(backend.device, lambda ops: ops.linear(out, x, weights.pop()))
    assert storage() is not None
    replay()
    assert (out == 1).all()
    del replay
    assert storage() is None


def test_an_empty_recording_replays(backend):
    empty = torch.empty(0, 8, device=backend.device)
    assert record(backend.device, lambda k: k.norm(empty, empty, ops.Norm("rms")))() is None


def test_threads_share_a_back_end(backend):
    chains = [Chain(backend.device, torch.bfloat16, batch) for batch in (1, 2, 3)]

    def step(chain):
        chain.start_step([1] * len(chain.ids), [30] * len(chain.ids))
        for _ in range(3):
            chain.launch(Kernels(backend.device))
        return chain.out.clone()

    alone = [step(chain) for chain in chains]
    with ThreadPoolExecutor(len(chains)) as pool:
        for together, expected in zip(pool.map(step, chains), alone, strict=True):
            assert_same_bits(together, expected)
