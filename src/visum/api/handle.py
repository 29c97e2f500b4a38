"""A caller's hold on a request: waiting for it, with progress, and stopping it."""

from collections.abc import Callable
from types import TracebackType
from typing import Generic, Self, TypeAlias, TypeVar

from visum.engine.engine_thread import EngineThread
from visum.engine.request import Request

# Called, on the thread that waits, with "wait", "encode" or "prefill" and the share of it that is done.
Progress: TypeAlias = Callable[[str, float], None]
Kind = TypeVar("Kind", bound=Request)


class Handle(Generic[Kind]):
    def __init__(self, engine: EngineThread, request: Kind, progress: Progress | None) -> None:
        self._engine, self._request, self._progress = engine, request, progress
        engine.scheduler.submit(request)

    def close(self) -> None:
        """Stop the work. Safe from any thread; a stream's reader gets the pieces that exist and then the end."""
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
