"""The engine's own thread: its callers, its fairness and its end, on the fake model."""

import asyncio
import gc
import multiprocessing
import random
import signal
import threading

import pytest

from engine.rigs import Fake, fake_answer, prompt

SECONDS = 60  # after which something that should happen at once counts as hung


def drain(engine):
    """Steps until every request has ended, and returns each one's tokens."""
    found = {}
    while updates := engine.step():
        for update in updates:
            found.setdefault(update.index, []).append(update.token)
    return found


def hold_passes(fake):
    """Returns an event that is set as a pass begins, and one that lets passes end."""
    begun, released = threading.Event(), threading.Event()
    fake.before_pass = lambda: (begun.set(), released.wait(SECONDS))
    return begun, released


@pytest.mark.parametrize("overlaps", [False, True])
def test_requests_are_added_stepped_and_aborted(monkeypatch, overlaps):
    engine = Fake(monkeypatch, overlaps=overlaps).engine
    assert engine.step() == []
    kept, aborted = (engine.add_request(prompt(20, n), max_new_tokens=5) for n in range(2))
    first = engine.step()
    assert [update.index for update in first] == [kept, aborted]
    engine.abort(aborted)
    late = engine.add_request([3], max_new_tokens=2)
    assert drain(engine) == {kept: fake_answer(prompt(20), 5)[1:], late: fake_answer([3], 2)}
    assert engine.free_blocks == 64


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.01, "frequency_penalty": 0.01}])
def test_the_next_pass_starts_before_this_ones_token_is_read(monkeypatch, options):
    fake, seen = Fake(monkeypatch, overlaps=True), []
    fake.before_pass = lambda: seen.append(fake.engine._core._totals.generated_tokens)
    assert fake.engine.generate([[3]], max_new_tokens=4, **options)[0].tokens == fake_answer([3], 4)
    assert seen == [0, 0, 1, 2]


def test_submitting_and_cancelling_never_wait_for_a_pass(monkeypatch):
    fake = Fake(monkeypatch)
    begun, released = hold_passes(fake)

    async def main():
        first = fake.engine.astream([[3]], max_new_tokens=3)
        assert begun.wait(SECONDS)
        second = fake.engine.astream([[4], [5]], max_new_tokens=3)
        second.cancel(0)
        fake.engine.abort(fake.engine.add_request([6]))
        fake.engine.stats()
        with pytest.raises(asyncio.TimeoutError):  # and a wait that times out loses nothing
            await asyncio.wait_for(anext(first), 0.01)
        assert not fake.passes
        released.set()
        return [update.token async for update in first], [update.token async for update in second]

    assert asyncio.run(main()) == (fake_answer([3], 3), fake_answer([5], 3))
    assert fake.engine.free_blocks == 64


def test_signals_at_any_moment_leave_the_engine_whole(monkeypatch):
    fake, rng, interrupted = Fake(monkeypatch, pages=12), random.Random(0), 0
    bystander = fake.engine.stream([prompt(15)], max_new_tokens=60)
    tokens = [next(bystander).token]

    def alarm(_, frame):
        while frame and frame.f_code.co_name not in ("__del__", "attempt"):
            frame = frame.f_back
        if frame and frame.f_code.co_name == "attempt":  # Python would drop it in a finaliser
            raise TimeoutError

    def attempt(n):
        ids = prompt(20, n % 3)
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-3))
        if n % 4:
            assert fake.engine.generate([ids], max_new_tokens=4)[0].tokens == fake_answer(ids, 4)
        else:
            fake.engine.put([0], [ids])

    previous = signal.signal(signal.SIGALRM, alarm)
    try:
        for n in range(300):
            try:
                attempt(n)
            except TimeoutError:
                interrupted += 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            fake.engine.flush(0)
            fake.check_pages()
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert interrupted
    assert tokens + [update.token for update in bystander] == fake_answer(prompt(15), 60)
    gc.collect()
    assert fake.engine.free_blocks == 12


def test_a_short_request_overtakes_a_long_prompt_which_still_advances(monkeypatch):
    fake = Fake(monkeypatch, max_batch_tokens=16)
    fake.engine.add_request(prompt(120), max_new_tokens=1)
    for n in range(1, 40):  # more short ones than every pass could take
        fake.engine.add_request(prompt(4, n), max_new_tokens=1)
    order = list(drain(fake.engine))
    assert order[:2] == [1, 2]
    assert [max(sizes) for sizes in fake.passes[:15]] == [8] * 15
    assert order.index(0) <= 30


def test_short_requests_cannot_keep_a_long_one_from_its_pages(monkeypatch):
    engine = Fake(monkeypatch, pages=8).engine
    for n in range(2):
        engine.add_request(prompt(4, n), max_new_tokens=3 + n)
    engine.step()
    long, ended = engine.add_request(prompt(120), max_new_tokens=1), []
    for n in range(40):
        engine.add_request(prompt(4, n), max_new_tokens=3)
        ended += [update.index for update in engine.step() if update.completion]
    assert ended.index(long) < 20


@pytest.mark.parametrize(("limit", "chunk"), [(None, 64), (768, 120)])
def test_by_default_a_cpu_takes_short_chunks_beside_a_stream(monkeypatch, limit, chunk):
    fake = Fake(monkeypatch, max_batch_tokens=limit)
    fake.engine.add_request([3], max_new_tokens=9)
    fake.engine.step()
    fake.engine.add_request(prompt(120), max_new_tokens=1)
    drain(fake.engine)
    assert fake.passes[1] == [1, chunk]
    fake.engine.put(range(6), [prompt(128, n + 1) for n in range(6)])
    assert sum(fake.passes[-1]) == 768


def test_a_failed_pass_fails_its_prompts_and_spares_the_decodes(monkeypatch):
    def fail_once():
        fake.before_pass = lambda: None
        raise MemoryError

    fake = Fake(monkeypatch)
    stream = fake.engine.stream([[3]], max_new_tokens=5)
    tokens = [next(stream).token]
    fake.before_pass = fail_once
    with pytest.raises(MemoryError):
        fake.engine.generate([prompt(30)])
    assert tokens + [update.token for update in stream] == fake_answer([3], 5)
    assert fake.engine.healthy


@pytest.mark.parametrize("drains", [False, True])
def test_closing(monkeypatch, drains):
    engine = Fake(monkeypatch).engine
    stream = engine.stream([[3]], max_new_tokens=5)
    next(stream)
    engine.close(drain=drains)
    if drains:
        assert [update.token for update in stream] == fake_answer([3], 5)[1:]
    else:
        with pytest.raises(RuntimeError, match="it has been closed"):
            next(stream)
    assert not engine.healthy
    for call in (lambda: engine.generate([[3]]), lambda: engine.put([0], [[3]])):
        with pytest.raises(RuntimeError, match="it has been closed"):
            call()


def test_a_dropped_engine_takes_its_thread_along_but_not_before_its_streams(monkeypatch):
    fake = Fake(monkeypatch)
    stream, thread = fake.engine.stream([[3]], max_new_tokens=3), fake.engine._loop._thread
    del fake.engine
    gc.collect()
    assert [update.token for update in stream] == fake_answer([3], 3)
    del stream
    gc.collect()
    assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_a_working_engine(monkeypatch):
    engine = Fake(monkeypatch).engine

    def check():
        assert engine.generate([[3]], max_new_tokens=3)[0].tokens == fake_answer([3], 3)

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(SECONDS)
    assert child.exitcode == 0
    check()
