"""An answer that is read while it is being written."""

from collections.abc import Callable
from types import TracebackType
from typing import Self, TypeAlias

from visum.engine.engine_thread import EngineThread
from visum.engine.request import Request
from visum.engine.results import Answer, Piece
from visum.errors import RequestError

# Called, on the thread that reads the stream, with "wait", "encode" or "prefill" and the share of it that is done.
Progress: TypeAlias = Callable[[str, float], None]


class Stream:
    """An iterator of Pieces. Reading any stream of a model advances all of its streams together."""

    def __init__(
        self, engine: EngineThread, request: Request, progress: Progress | None, summarise: Callable[[], Answer]
    ) -> None:
        self._engine, self._request, self._progress, self._summarise = engine, request, progress, summarise
        self._answer: Answer | None = None
        engine.scheduler.submit(request)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        request, unread = self._request, self._request.writer.unread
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
        self._wait(lambda: request.done)
        for _ in self:
            pass
        if self._answer is None:
            raise RequestError("the answer was stopped before its end. Ask again.")
        return self._answer

    def close(self) -> None:
        """Stop generating. Safe from any thread; a reader gets the pieces that exist and then the end."""
        if not self._request.done:
            self._request.cancelled = True
            self._engine.nudge()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def _wait(self, ready: Callable[[], object]) -> None:
        request = self._request
        try:
            while not ready():
                self._engine.run_until(request, ready, one_turn=bool(self._progress and not request.passes))
                if self._progress and not request.passes:
                    self._progress(*request.progress)
        except BaseException:
            self.close()
            raise

    def __del__(self) -> None:
        self._request.cancelled = True  # the next turn frees the slot
