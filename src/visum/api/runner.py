"""Running a job's items on one model, several at a time."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from itertools import islice
from typing import Protocol, TypeVar

PARALLEL = 8  # as `visum.load` has it
READERS = 2  # pictures in memory at full size, and items kept ready for a free slot

Source = TypeVar("Source")
Result = TypeVar("Result")
Outcome = TypeVar("Outcome", covariant=True)


class Pending(Protocol[Outcome]):
    """An answer or a choice that the model has been asked for."""

    def result(self) -> Outcome: ...

    def close(self) -> None: ...


class Runner:
    """Each item has a thread that reads its picture and then waits for the model, whose steps they all share."""

    def __init__(self, parallel: int = PARALLEL) -> None:
        self._threads = parallel + READERS
        self.reading = threading.Semaphore(READERS)
        self._streams: set[Pending[object]] = set()
        self._stopped = False

    def map(self, work: Callable[[Source], Result], sources: Iterable[Source]) -> Generator[Result, None, None]:
        """Results as they finish. Sources are taken only as threads come free."""
        finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
        pool = ThreadPoolExecutor(self._threads, "visum-batch")
        sources, running = iter(sources), 0
        try:
            while True:
                for source in islice(sources, self._threads - running):
                    pool.submit(work, source).add_done_callback(finished.put)
                    running += 1
                if not running:
                    return
                running -= 1
                yield finished.get().result()
        finally:
            self.stop()
            pool.shutdown(wait=False, cancel_futures=True)

    def stop(self) -> None:
        """From any thread: the answers that are running end, and no other starts."""
        self._stopped = True
        for stream in self._streams.copy():
            stream.close()

    def answer(self, start: Callable[[], Pending[Result]]) -> Result:
        """`start` reads the pictures and asks the model. The answer is stopped if the job is."""
        with self.reading:
            if self._stopped:
                raise CancelledError
            stream = start()
        self._streams.add(stream)
        try:
            if self._stopped:
                stream.close()
            return stream.result()
        finally:
            self._streams.discard(stream)
