"""What a job must have before it runs."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")


class Slots:
    """One for each answer that runs."""

    def __init__(self, count: int) -> None:
        self._queue, self._free = asyncio.Semaphore(count), count

    async def take(self, wanted: int) -> int:
        """Wait for one. More are given only while nobody waits, and never the last that is free."""
        taken = 0
        while not taken or (taken < wanted and self._free > 1 and not self._queue.locked()):
            await self._queue.acquire()
            self._free -= 1
            taken += 1
        return taken

    def give_back(self, count: int) -> None:
        self._free += count
        for _ in range(count):
            self._queue.release()


class Threads:
    """A library call cannot be interrupted, so a thread may outlive its request. It then holds up nothing."""

    def __init__(self, most: int) -> None:
        self._room = asyncio.Semaphore(most)
        self._alive: set[threading.Thread] = set()

    def __len__(self) -> int:
        return len(self._alive)

    async def start(self, work: Callable[[], None]) -> asyncio.Event:
        """The event is set when `work`, which must not raise, has returned."""
        await self._room.acquire()
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def run() -> None:
            try:
                work()
            finally:
                self._alive.remove(thread)
                with suppress(RuntimeError):  # the server has stopped
                    loop.call_soon_threadsafe(self._room.release)
                    loop.call_soon_threadsafe(ended.set)

        self._alive.add(thread := threading.Thread(target=run, name="visum-job", daemon=True))
        try:
            thread.start()
        except RuntimeError:
            self._alive.remove(thread)
            self._room.release()
            raise
        return ended

    async def run(self, work: Callable[[], Result]) -> Result:
        """Not `asyncio.to_thread`, whose threads the server would wait for when it stops."""
        outcome: Future[Result] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        await (await self.start(run)).wait()
        return outcome.result()

    def join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in list(self._alive):
            thread.join(max(deadline - time.monotonic(), 0))
