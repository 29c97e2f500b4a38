"""The thread that turns a scheduler, for as long as some caller waits for it.

Python raises a signal's exception only in the main thread, so Ctrl-C cannot land in the scheduler. A caller shares no
lock with it either: it waits on a queue of its own, and an interrupt there ends only its own request.
"""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from visum.engine.request import Request
from visum.engine.scheduler import Scheduler

_SIGNAL_CHECK_SECONDS = 0.2  # on Windows, Ctrl-C does not end a wait


@dataclass(eq=False)
class _Waiter:
    request: Request
    ready: Callable[[], object]
    one_turn: bool
    wake: Callable[[], object]


class _Turnstile:
    """Keeps the thread between two turns while the process forks or exits, or the model is closed."""

    def __init__(self) -> None:
        self.gate, self.turn = threading.RLock(), threading.RLock()  # the gate keeps the thread from turning again

    def hold(self) -> None:
        self.gate.acquire()
        self.turn.acquire()

    def release(self) -> None:
        for lock in (self.turn, self.gate):
            with contextlib.suppress(RuntimeError):  # an interrupt came before it was taken
                lock.release()


class _Loop:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.waiters: list[_Waiter] = []  # callers append, and only the thread removes
        self.turnstile = _Turnstile()

    def run(self) -> None:
        turned = True
        while turned:
            with self.turnstile.gate:
                self.turnstile.turn.acquire()
            try:
                self.scheduler.retire()
                waiters = [waiter for waiter in list(self.waiters) if not self._wake_if(waiter, waiter.ready())]
                if turned := bool(waiters):
                    self.scheduler.turn()
                    for waiter in waiters:
                        self._wake_if(waiter, waiter.one_turn)
            finally:
                self.turnstile.turn.release()

    def abort(self, error: Callable[[], Exception]) -> None:
        """From any thread: fail every request, and wake every caller."""
        try:
            self.turnstile.hold()
            for request in (*self.scheduler.active, *self.scheduler.waiting.copy()):
                request.error = error()
            self.scheduler.retire()
            for waiter in list(self.waiters):
                self._wake_if(waiter, waiter.ready())
        finally:
            self.turnstile.release()

    def _wake_if(self, waiter: _Waiter, condition: object) -> bool:
        if condition:
            self.waiters.remove(waiter)
            waiter.wake()
        return bool(condition)


def _serve(inbox: "SimpleQueue[weakref.ref[_Loop] | None]") -> None:
    """It holds nothing while it is idle, so a model that is dropped is freed."""
    while reference := inbox.get():
        if loop := reference():
            loop.run()
        del loop
    inbox.put(None)  # for a second thread, if there is one


def wait_for(signals: SimpleQueue[None]) -> None:
    while True:
        with contextlib.suppress(Empty):
            return signals.get(timeout=_SIGNAL_CHECK_SECONDS)


class EngineThread:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._loop = _Loop(scheduler)
        self._inbox: SimpleQueue[weakref.ref[_Loop] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._closed: Callable[[], Exception] | None = None
        weakref.finalize(self, self._inbox.put, None).atexit = False
        _ENGINES.add(weakref.ref(self, _ENGINES.discard))

    def run_until(self, request: Request, ready: Callable[[], object], *, one_turn: bool = False) -> None:
        """Let the model work until `ready()`, which must hold once the request is done, or for just one turn."""
        woken: SimpleQueue[None] = SimpleQueue()
        self.watch(request, ready, partial(woken.put, None), one_turn=one_turn)
        wait_for(woken)

    def watch(
        self, request: Request, ready: Callable[[], object], wake: Callable[[], object], *, one_turn: bool = False
    ) -> None:
        """The same without waiting. `wake` is called once, from another thread, and must neither block nor raise."""
        self._loop.waiters.append(_Waiter(request, ready, one_turn, wake))
        self.nudge()

    def nudge(self) -> None:
        """Have the thread look at its requests: one has been cancelled, or is being waited for."""
        if self._closed:
            self._loop.abort(self._closed)
            return
        if not self._thread:  # a race or an interrupt here starts two threads, which then take turns
            thread = threading.Thread(target=_serve, args=(self._inbox,), name="visum engine", daemon=True)
            thread.start()
            self._thread = thread
        self._inbox.put(weakref.ref(self._loop))

    def close(self, error: Callable[[], Exception]) -> None:
        """Let the turn end, fail every request with `error()`, now or later, and end the thread."""
        self._closed = error
        self._loop.abort(error)
        self._inbox.put(None)
        if self._thread:
            self._thread.join()

    def _after_fork_in_child(self) -> None:
        """The other threads are gone, and the answers that they were waiting for go too."""
        for waiter in self._loop.waiters:
            waiter.request.cancelled = True
        self._loop, self._inbox, self._thread = _Loop(self.scheduler), SimpleQueue(), None
        weakref.finalize(self, self._inbox.put, None).atexit = False


_ENGINES: set[weakref.ref[EngineThread]] = set()  # not a WeakSet, which cannot be copied while others add to it
_held = threading.local()


def _hold_all() -> None:
    _held.engines = [engine for reference in _ENGINES.copy() if (engine := reference())]
    for engine in _held.engines:
        engine._loop.turnstile.hold()


def _release_all() -> None:
    for engine in vars(_held).pop("engines", ()):
        engine._loop.turnstile.release()


def _reset_all() -> None:
    for engine in vars(_held).pop("engines", ()):
        engine._after_fork_in_child()


@atexit.register
def _finish_turns() -> None:
    """After Ctrl-C a thread may still be in the kernels, whose memory the interpreter is about to free."""
    _hold_all()
    _release_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_reset_all)
