"""An answer that is read while it is being written."""

from collections.abc import Callable
from typing import Self

from visum.api.handle import Handle, Progress
from visum.engine.answering import Answering
from visum.engine.engine_thread import EngineThread
from visum.engine.results import Answer, Piece
from visum.errors import RequestError


class Stream(Handle[Answering]):
    """An iterator of Pieces. Reading any stream of a model advances all of its streams together."""

    def __init__(
        self, engine: EngineThread, request: Answering, progress: Progress | None, summarise: Callable[[], Answer]
    ) -> None:
        super().__init__(engine, request, progress)
        self._summarise = summarise
        self._answer: Answer | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        return self._next(paced=True)

    def _next(self, *, paced: bool) -> Piece:
        request, unread = self._request, self._request.writer.unread
        request.paced = paced
        self._wait(lambda: unread or request.done)
        if unread:
            return unread.popleft()
        if request.error:
            raise request.error
        if request.writer.finish_reason and self._answer is None:
            self._answer = self._summarise()
        raise StopIteration

    def result(self) -> Answer:
        """Read to the end, and return the whole answer."""
        request = self._request  # not `self`, which the engine's thread must not keep alive
        request.paced = False
        self._wait(lambda: request.done)
        for _ in self:
            pass
        if self._answer is None:
            raise stopped_error()
        return self._answer


def stopped_error() -> RequestError:
    return RequestError("the answer was stopped before its end. Ask again.")


def work_of(stream: Stream) -> tuple[EngineThread, Answering]:
    """For those who wait for a stream without blocking. It is no part of the public interface."""
    return stream._engine, stream._request


def next_event(stream: Stream, *, paced: bool) -> Piece | Answer:
    """For the server, which also gathers whole replies from pieces. Those need no steady pace."""
    try:
        return stream._next(paced=paced)
    except StopIteration:
        return stream.result()
