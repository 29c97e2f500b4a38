"""The model behind the routes: its slots, their queue, and the threads that read its streams."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from visum.api.model import Model
from visum.api.stream import Stream
from visum.engine.messages import Prompt
from visum.engine.options import Options
from visum.engine.results import Answer, Piece
from visum.server.errors import Refusal, as_refusal, blaming
from visum.server.guard import Ticket
from visum.server.metrics import Metrics
from visum.server.settings import Settings

Event: TypeAlias = tuple[int, Piece | Answer]  # of the choice with this index; its Answer comes last
Opener: TypeAlias = Callable[[], Sequence[Stream]]


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.created = int(time.time())
        self.slots = asyncio.Semaphore(settings.parallel)
        self.threads = ThreadPoolExecutor(settings.parallel, "visum-slot")
        self._model: Model | None = None
        self._jobs: set[Job] = set()
        self._stopped = False

    @property
    def model(self) -> Model:
        if self._model is None:
            raise Refusal(503, "the model is still loading. Try again shortly.")
        return self._model

    @property
    def name(self) -> str:
        return self.settings.alias or self.model.name

    def adopt(self, model: Model) -> None:
        self.metrics.cache_bytes.labels("images").set_function(lambda: model.cache_bytes["images"])
        self.metrics.cache_bytes.labels("prefixes").set_function(lambda: model.cache_bytes["prefixes"])
        self._model = model

    def open(self, prompt: Prompt, options: Options, *, cached: bool = True) -> Stream:
        with blaming(None):
            return self.model.stream(prompt, **(options | Options(cache_prompt=cached)))

    def submit(self, ticket: Ticket, opener: Opener, *, live: bool = False) -> "Job":
        """Queue a job that ends with the ticket at the latest."""
        if self._stopped:
            raise _stopping()
        job = Job(self, opener, live)
        self._jobs.add(job)
        ticket.callback(self._jobs.remove, job)
        ticket.callback(job.close)
        return job

    def stop(self) -> None:
        """End every answer now."""
        self._stopped = True
        for job in self._jobs:
            job.close()


class Job:
    """One request's answers. While it waits it has no thread, and its pictures are still files.

    Unless it is `live`, its events all come at the end, so that no token wakes the event loop.
    """

    def __init__(self, service: Service, opener: Opener, live: bool) -> None:
        self._metrics, self._live = service.metrics, live
        self._loop = asyncio.get_running_loop()
        self._batches: asyncio.Queue[list[Event] | Refusal | None] = asyncio.Queue()
        self._streams: Sequence[Stream] = ()
        self._closed = self._has_slot = False
        self._queued_at = time.perf_counter()
        self._task = asyncio.create_task(self._run(service, opener))

    async def read(self) -> list[Event] | None:
        """The next events, or None at the end. The first call gives none: it says that the request was accepted."""
        batch = await self._batches.get()
        if isinstance(batch, Refusal):
            raise batch
        return batch

    async def read_all(self) -> list[Event]:
        events = []
        while (batch := await self.read()) is not None:
            events += batch
        return events

    def close(self) -> None:
        self._closed = True
        self._batches.put_nowait(_stopping())
        if not self._has_slot:
            self._task.cancel()
        for stream in self._streams:
            stream.close()

    async def _run(self, service: Service, opener: Opener) -> None:
        with self._metrics.waiting.track_inprogress():
            await service.slots.acquire()
        self._has_slot = True
        try:
            with self._metrics.running.track_inprogress():
                await self._loop.run_in_executor(service.threads, self._work, opener)
        except Exception as error:
            if not self._closed:
                self._batches.put_nowait(as_refusal(error))
        finally:
            service.slots.release()
        self._batches.put_nowait(None)

    def _work(self, opener: Opener) -> None:
        self._streams = opener()
        try:
            self._post([])
            self._relay()
        finally:
            for stream in self._streams:
                stream.close()
            self._streams = ()

    def _relay(self) -> None:
        unfinished = dict(enumerate(self._streams))
        events: list[Event] = []
        first = True
        while unfinished and not self._closed:
            for index, stream in list(unfinished.items()):
                if piece := next(stream, None):
                    events.append((index, piece))
                else:
                    events.append((index, answer := unfinished.pop(index).result()))
                    self._metrics.count(answer)
                if first and piece:
                    self._metrics.first_token.observe(time.perf_counter() - self._queued_at)
                    first = False
            if self._live or not unfinished:
                self._post(events)
                events = []

    def _post(self, events: list[Event]) -> None:
        self._loop.call_soon_threadsafe(self._batches.put_nowait, events)


def _stopping() -> Refusal:
    return Refusal(503, "the server is stopping. Try again when it is back.")
