"""The engine's thread. Callers post functions to it, and wait for it to fill their outboxes.

Python runs signal handlers on the main thread alone, so nothing interrupts the loop. A caller
shares no lock with it, and each thing that a caller does to it is one atomic `SimpleQueue.put`. So
an exception at any point in a caller leaves the engine whole.
"""

import asyncio
import logging
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch

from fastinf.engine.core import EngineCore
from fastinf.engine.errors import EngineClosed
from fastinf.engine.request import Outbox, Request

# An idle first rank contacts the others this often, so that it notices one that has died.
_HEARTBEAT_SECONDS = 1.0
# How long dropping an engine, or leaving Python, waits for a pass to end.
_EXIT_SECONDS = 60.0

Result = TypeVar("Result")
Waiter = SimpleQueue[None] | asyncio.Future[None]
_Action = Callable[[], object]


class Loop:
    """Runs an `EngineCore` on a thread of its own. Any thread may call the public methods.

    It runs passes while a caller waits for one, or while an eager outbox has requests.
    """

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.stats = core.stats(0.0)  # replaced as a whole, so that any thread may read it
        self.closing = self.stopped = False
        self._reason = "it has been closed"
        self._must_stop = False
        self._seconds = 0.0
        self._eager: set[Outbox] = set()
        self._reset()
        _loops.add(self)

    def start(self) -> None:
        self._thread.start()

    def post(self, action: _Action, otherwise: _Action = lambda: None) -> None:
        """Queues an action, which must not raise. If the loop has stopped, calls `otherwise`."""
        if not self.stopped:
            self._inbox.put((action, otherwise))
        if self.stopped:
            otherwise()

    def call(self, function: Callable[[], Result]) -> Result:
        """Runs a function between two passes, and returns or raises what it does."""
        replies: SimpleQueue[list[Any]] = SimpleQueue()
        threads = torch.get_num_threads()

        def run() -> None:
            try:
                _use_threads(threads)
                replies.put([function(), None])
            except BaseException as error:
                replies.put([None, error])

        self.post(run, lambda: replies.put([None, self.closed_error()]))
        reply = replies.get()
        if reply[1]:
            raise reply.pop()  # which leaves no cycle through this frame
        return reply[0]

    def submit(self, outbox: Outbox, requests: list[Request], *, is_new_call: bool) -> None:
        if self.closing:
            raise self.closed_error()
        self.core.model.follow_caller()
        self.post(partial(self._add, outbox, requests, is_new_call, torch.get_num_threads()))

    def abort(self, outbox: Outbox, index: int | None = None) -> None:
        self.post(partial(self.core.abort, outbox, index))

    def notify(self, outbox: Outbox, waiter: Waiter) -> None:
        """Wakes the waiter once the outbox has items or no requests, or the loop has stopped."""
        self.post(partial(self._add_waiter, outbox, waiter), partial(_wake, [waiter]))

    def close(self, *, drain: bool = False, timeout: float | None = _EXIT_SECONDS) -> None:
        """Stops the loop: at once or, with `drain`, when its requests have ended."""
        self.post(partial(self._close, drain))
        self.closing = True
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def closed_error(self) -> EngineClosed:
        return EngineClosed(f"the engine has stopped, as {self._reason}")

    def _reset(self) -> None:
        self._inbox: SimpleQueue[tuple[_Action, _Action]] = SimpleQueue()
        self._waiters: defaultdict[Outbox, list[Waiter]] = defaultdict(list)
        self._draining = False
        self._thread = threading.Thread(target=self._run, name="fastinf-engine", daemon=True)

    def _run(self) -> None:
        try:
            self.core.model.adopt_thread()
            with torch.no_grad():
                while self._turn():
                    pass
            self.core.model.finish()
        except BaseException as error:
            self._reason = f"it failed with {type(error).__name__}: {error}"
            logging.getLogger("fastinf").exception("fastinf: the engine has stopped")
        self.closing = self.stopped = True
        while self._waiters:
            _wake(self._waiters.popitem()[1])
        while not self._inbox.empty():
            self._inbox.get()[1]()

    def _turn(self) -> bool:
        """Reads the inbox, and then runs a pass or sleeps. Returns whether to go on."""
        start = time.perf_counter()
        for _ in range(self._inbox.qsize()):  # and no more, or callers could starve the passes
            self._inbox.get()[0]()
        self.stats = self.core.stats(self._seconds)
        self._wake_readers()
        if self._must_stop or (self._draining and not self.core.busy):
            return False
        if wanted := self._waiters or self._eager or self._draining:
            self.core.step()
        self._seconds += time.perf_counter() - start
        if not wanted:
            self._sleep()
        return True

    def _sleep(self) -> None:
        model = self.core.model
        action: _Action = model.check_alive
        timeout = None
        if model.followers:  # from the last message, or calls that keep coming would put it off
            timeout = model.followers.last_message + _HEARTBEAT_SECONDS - time.monotonic()
        if timeout is None or timeout > 0:
            with suppress(Empty):
                action, _ = self._inbox.get(timeout=timeout)
        action()

    def _wake_readers(self) -> None:
        woken: list[Waiter] = []
        while self.core.touched:
            outbox = self.core.touched.pop()
            if not outbox.requests:
                self._eager.discard(outbox)
            if outbox.items or not outbox.requests:
                woken += self._waiters.pop(outbox, ())
        _wake(woken)

    def _add(
        self, outbox: Outbox, requests: list[Request], is_new_call: bool, threads: int
    ) -> None:
        _use_threads(threads)
        # The thorough check waits for the device, which a busy server cannot do for each request.
        check_weights = is_new_call and not (outbox.eager and self.core.busy)
        self.core.add(outbox, requests, check_weights=check_weights)
        if outbox.eager:
            self._eager.add(outbox)

    def _add_waiter(self, outbox: Outbox, waiter: Waiter) -> None:
        self._waiters[outbox].append(waiter)
        self.core.touched.add(outbox)

    def _close(self, drain: bool) -> None:
        self._draining = True
        if not drain:
            self._must_stop = True
            scheduler = self.core.scheduler
            for outbox in {r.outbox for r in (*scheduler.running, *scheduler.waiting.by_age)}:
                self.core.abort(outbox)

    def _pause(self, resumed: SimpleQueue[None]) -> None:
        """Returns when the loop is between two passes, where it stays until `resumed` is set."""
        paused: SimpleQueue[None] = SimpleQueue()

        def hold() -> None:
            paused.put(None)
            resumed.get()

        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self.post(hold, partial(paused.put, None))
            paused.get()

    def _restart_in_child(self) -> None:
        self._reset()
        model = self.core.model
        if model.tp_group or model.device.type != "cpu":
            self._reason = "neither CUDA nor a process group survives a fork"
            self.closing = True
        self.stopped = self.closing
        if not self.stopped:
            for outbox in self._eager:  # their readers' event loops are the parent's
                self.abort(outbox)
            self.start()


def _use_threads(count: int) -> None:
    """Follows a caller's `torch.set_num_threads`, which OpenMP keeps for each thread."""
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


def _wake(waiters: Iterable[Waiter]) -> None:
    """Wakes each event loop once, however many of the waiters are its own."""
    futures = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, SimpleQueue):
            waiter.put(None)
        else:
            futures[waiter.get_loop()].append(waiter)
    for event_loop, own in futures.items():
        with suppress(RuntimeError):  # the event loop has been closed
            event_loop.call_soon_threadsafe(_resolve, own)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


# A fork waits for every loop to pause, so that the child gets whole state, and a new thread for it.
_loops: weakref.WeakSet[Loop] = weakref.WeakSet()
_paused: defaultdict[int, list[SimpleQueue[None]]] = defaultdict(list)  # by the forking thread


def _before_fork() -> None:
    for loop in list(_loops):
        resumed: SimpleQueue[None] = SimpleQueue()
        _paused[threading.get_ident()].append(resumed)
        loop._pause(resumed)


def _after_fork_in_parent() -> None:
    _wake(_paused.pop(threading.get_ident(), ()))


def _after_fork_in_child() -> None:
    _paused.clear()
    for loop in list(_loops):
        loop._restart_in_child()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
