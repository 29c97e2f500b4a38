"""An answer for an event loop. It has no thread of its own: the engine's thread wakes the loop."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Self

from visum.api.handle import Progress
from visum.api.runner import READERS
from visum.api.stream import Stream, stopped_error, work_of
from visum.engine.results import Answer, Piece


class _Queue:
    """One model's answers in one event loop. Until its turn, an answer's pictures are still files."""

    def __init__(self, parallel: int) -> None:
        self.reading = asyncio.Semaphore(READERS)
        # Held only until the first token, so that streams which are opened and then left keep nobody out.
        self.starting = asyncio.Semaphore(parallel + READERS)


_queues: weakref.WeakValueDictionary[tuple[object, asyncio.AbstractEventLoop], _Queue] = weakref.WeakValueDictionary()


class AsyncStream:
    """An async iterator of Pieces. Work begins, and a bad request raises, when it is first read.

    Cancelling a task that is reading it stops the answer.
    """

    def __init__(self, start: Callable[[], Stream], progress: Progress | None, engine: object, parallel: int) -> None:
        """`start` may block. Streams with the same `engine` wait in one queue."""
        self._start, self._progress, self._engine, self._parallel = start, progress, engine, parallel
        self._opening = asyncio.Lock()
        self._stream: Stream | None = None
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        stream = await self._read(whole=False)
        if stream is None or (piece := next(stream, None)) is None:
            raise StopAsyncIteration
        return piece

    async def result(self) -> Answer:
        """Read to the end, and return the whole answer."""
        if (stream := await self._read(whole=True)) is None:
            raise stopped_error()
        return stream.result()

    def close(self) -> None:
        """Stop the work. Safe from any thread; a reader gets the pieces that exist and then the end."""
        self._closed = True
        if self._stream:
            self._stream.close()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _read(self, *, whole: bool) -> Stream | None:
        """The stream, once reading its next piece, or all of it, will not block. None if it was closed unopened."""
        try:
            async with self._opening:
                if not (self._stream or self._closed):
                    await self._open()
            if self._stream:
                work_of(self._stream)[1].paced = not whole
                await self._wait(self._stream, whole=whole)
        except BaseException as fault:
            if self._stream or not isinstance(fault, Exception):  # a bad request raises again at the next reading
                self.close()
            raise
        return self._stream

    async def _open(self) -> None:
        queue = _queues.setdefault((self._engine, asyncio.get_running_loop()), _Queue(self._parallel))
        async with queue.starting:
            async with queue.reading:
                await asyncio.to_thread(self._begin)
            if self._stream:
                await self._wait(self._stream, whole=False)

    def _begin(self) -> None:
        if not self._closed:
            self._stream = self._start()
        if self._closed:  # while its pictures were being read
            self.close()

    async def _wait(self, stream: Stream, *, whole: bool) -> None:
        (engine, request), loop = work_of(stream), asyncio.get_running_loop()

        def ready() -> object:
            return request.done or (not whole and request.writer.unread)

        while not ready():
            woken = asyncio.Event()
            one_turn = bool(self._progress and not request.passes)
            engine.watch(request, ready, partial(_wake, loop, woken), one_turn=one_turn)
            await woken.wait()
            if self._progress and not request.passes:
                self._progress(*request.progress)


def _wake(loop: asyncio.AbstractEventLoop, woken: asyncio.Event) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has been closed
        loop.call_soon_threadsafe(woken.set)
