"""Running a job on one model, several items at a time."""

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from typing import TypeVar, Unpack

from visum.api.model import Model
from visum.api.stream import Stream
from visum.batch.job import Job, Line, make_job
from visum.documents.inputs import Inputs, Item
from visum.engine.options import Options
from visum.errors import Error
from visum.media.pages import DEFAULT_DPI, Document
from visum.media.pixels import Pixels

PARALLEL = 8  # as `visum.load` has it
_READERS = 2  # pictures in memory at full size, and items kept ready for a free slot

Source = TypeVar("Source")


def answer_files(
    model: Model,
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    prompt: str | Sequence[str] = (),
    *,
    task: str | None = None,
    system: str | None = None,
    pages: str | None = None,
    dpi: float = DEFAULT_DPI,
    **options: Unpack[Options],
) -> Generator[Line, None, None]:
    """Answer for every picture and page in some files, folders and patterns, in the order in which they finish.

    Each result is a dictionary with `file`, `page`, and `text` or `error`. With a locate `task`, `prompt` holds its
    phrases. A bad path or option raises here, before any work starts. Closing the iterator stops the work.
    """
    job = make_job(prompt, task, system, dpi, options)
    inputs = Inputs(pages)
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        inputs.add(path)
    job.check(model)
    return answer_items(model, job, inputs)


def answer_items(
    model: Model, job: Job, items: Iterable[Item], parallel: int = PARALLEL
) -> Generator[Line, None, None]:
    # A document stays open from page to page: finding a TIFF's pages takes a pass over all of them.
    open_document = lru_cache(_READERS)(Document)
    runner = Runner(model, job, parallel)

    def answer(item: Item) -> Line:
        line = {"file": item.file, "page": item.page}
        if item.page is None:
            return line | {"error": item.error, "path": item.path}
        page = item.page
        found = runner.answer(item.file, lambda: open_document(item.path, item.file).render(page, job.dpi))
        return line | found | {"path": item.path}

    return runner.map(answer, items)


class Runner:
    """Each item has a thread that reads its picture and then waits for the model, whose steps they all share."""

    def __init__(self, model: Model, job: Job, parallel: int = PARALLEL) -> None:
        self._model, self._job, self._threads = model, job, parallel + _READERS
        self._reading = threading.Semaphore(_READERS)
        self._streams: set[Stream] = set()
        self._stopped = False

    def map(self, answer: Callable[[Source], Line], sources: Iterable[Source]) -> Generator[Line, None, None]:
        """Results as they finish. Sources are taken only as threads come free."""
        finished: queue.SimpleQueue[Future[Line]] = queue.SimpleQueue()
        pool = ThreadPoolExecutor(self._threads, "visum-batch")
        sources, running = iter(sources), 0
        try:
            while True:
                for source in islice(sources, self._threads - running):
                    pool.submit(answer, source).add_done_callback(finished.put)
                    running += 1
                if not running:
                    return
                running -= 1
                yield finished.get().result()
        finally:
            self._stopped = True
            for stream in self._streams.copy():
                stream.close()
            pool.shutdown(wait=False, cancel_futures=True)

    def answer(self, name: str, read: Callable[[], Pixels]) -> Line:
        """The keys that hold one picture's answer or error."""
        try:
            with self._reading:
                stream, size = self._start(read)
            self._streams.add(stream)
            try:
                if self._stopped:
                    stream.close()
                return self._job.read(stream.result(), name, size)
            finally:
                self._streams.discard(stream)
        except Error as error:
            return {"error": str(error)}
        except MemoryError:
            return {"error": f"{name} does not fit in memory. Use a smaller picture or a lower dpi."}

    def _start(self, read: Callable[[], Pixels]) -> tuple[Stream, tuple[int, int]]:
        if self._stopped:
            raise CancelledError
        pixels = read()
        return self._job.start(self._model, pixels), (pixels.shape[1], pixels.shape[0])
