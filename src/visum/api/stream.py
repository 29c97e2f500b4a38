"""An answer that is read while it is being written."""

from collections.abc import Callable
from types import TracebackType
from typing import Self, TypeAlias

from visum.engine.request import Request
from visum.engine.results import Answer, Piece
from visum.engine.scheduler import Scheduler
from visum.errors import RequestError

# Called, on the thread that reads the stream, with "wait", "encode" or "prefill" and the share of it that is done.
Progress: TypeAlias = Callable[[str, float], None]


class Stream:
    """An iterator of Pieces. Reading any stream of a model advances all of its streams together."""

    def __init__(
        self, scheduler: Scheduler, request: Request, progress: Progress | None, summarise: Callable[[], Answer]
    ) -> None:
        self._scheduler, self._request, self._progress, self._summarise = scheduler, request, progress, summarise
        self._answer: Answer | None = None
        self._closed = False
        scheduler.submit(request)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        request, unread = self._request, self._request.writer.unread
        try:
            while not (unread or request.done):
                self._scheduler.advance(lambda: unread or request.done)
                if self._progress and not request.passes:
                    self._progress(*request.progress)
        except BaseException:
            self.close()
            raise
        if unread:
            return unread.popleft()
        if request.error:
            raise request.error
        if request.writer.finish_reason and self._answer is None:
            self._answer = self._summarise()
        if not (request.writer.finish_reason or self._closed):
            raise RequestError("the answer was interrupted while another stream was being read. Ask again.")
        raise StopIteration

    def result(self) -> Answer:
        """Read to the end, and return the whole answer."""
        for _ in self:
            pass
        if self._answer is None:
            raise RequestError("the answer was stopped before its end. Ask again.")
        return self._answer

    def close(self) -> None:
        """Stop generating. Safe from any thread; a reader gets the pieces that exist and then the end."""
        self._closed = True
        if not self._request.done:
            self._scheduler.cancel(self._request)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __del__(self) -> None:
        self._request.cancelled = True  # no lock here: the collector may run anywhere. The next turn frees the slot
