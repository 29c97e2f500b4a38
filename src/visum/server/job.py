"""One request's answers, from the queue to the bytes of its reply."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from visum.api.stream import Stream, next_event
from visum.engine.results import Answer, Piece
from visum.server.errors import Refusal, as_refusal, stopping
from visum.server.metrics import Metrics
from visum.server.slots import Slots, Threads
from visum.server.tickets import Ticket


@dataclass(frozen=True)
class Work:
    """What a route wants done. All that is costly happens on the job's thread, so the event loop stays free."""

    open: Callable[[range], Sequence[Stream]]  # a stream for each of these choices
    describe: Callable[[int, Piece | Answer], bytes]  # what to send, if anything, for a choice's next event
    abandon: Callable[[], None]  # from another thread: makes `open` end as soon as it can
    choices: int = 1


@dataclass(frozen=True)
class Errand:
    """Work that asks the model by itself, in one slot."""

    run: Callable[[], bytes]
    abandon: Callable[[], None]  # from another thread: makes `run` end as soon as it can


class Job:
    """While it waits it has no thread, and its pictures are still files. It never waits for its client to read."""

    def __init__(self, work: Work | Errand, ticket: Ticket, slots: Slots, threads: Threads, metrics: Metrics) -> None:
        self._work, self._ticket, self._metrics = work, ticket, metrics
        self._loop = asyncio.get_running_loop()
        self._output: asyncio.Queue[bytes | Refusal | None] = asyncio.Queue()
        self._streams: Sequence[Stream] = ()
        self._closed = False
        self._queued_at = time.perf_counter()
        ticket.jobs += 1
        if ticket.stage == "sending":
            ticket.stage = "waiting"
        self._task = asyncio.create_task(self._run(ticket, slots, threads))

    async def read(self) -> bytes | None:
        """More of the reply, or None at its end. The first call gives nothing: it says that the request is good."""
        output = await self._output.get()
        if isinstance(output, Refusal):
            self._ticket.record.refusal = output
            raise output
        return output

    async def read_all(self) -> bytes:
        parts = []
        while (part := await self.read()) is not None:
            parts.append(part)
        return b"".join(parts)

    def when_done(self, callback: Callable[[], None]) -> None:
        """After its last token, however much of the reply is still unread."""
        self._task.add_done_callback(lambda _task: callback())

    def close(self) -> None:
        self._closed = True
        self._output.put_nowait(stopping())
        self._work.abandon()
        if not (streams := self._streams):
            self._task.cancel()  # it has nothing in the engine, so its slots are free at once
        for stream in streams:
            stream.close()

    async def _run(self, ticket: Ticket, slots: Slots, threads: Threads) -> None:
        width = await slots.take(self._work.choices if isinstance(self._work, Work) else 1)
        try:
            ended = await threads.start(lambda: self._answer(width))
            ticket.stage, ticket.record.began = "running", ticket.record.began or time.perf_counter()
            with self._metrics.running.track_inprogress():
                await ended.wait()
        except Exception as error:
            self._output.put_nowait(as_refusal(error))
        finally:
            slots.give_back(width)
            ticket.jobs -= 1
            if not ticket.jobs:
                ticket.stage = "sending"
        self._output.put_nowait(None)

    def _answer(self, width: int) -> None:
        """The choices run `width` at a time."""
        try:
            if isinstance(work := self._work, Errand):
                self._post(work.run())
                return
            for first in range(0, work.choices, width):
                if not self._closed:
                    self._relay(work, range(work.choices)[first : first + width])
        except Exception as error:
            if not self._closed:
                self._post(as_refusal(error))

    def _relay(self, work: Work, choices: range) -> None:
        self._streams = work.open(choices)
        try:
            if 0 in choices:
                self._post(b"")
            unfinished = dict(zip(choices, self._streams, strict=True))
            while unfinished and not self._closed:
                paced = self._ticket.streaming
                events = [(index, next_event(stream, paced=paced)) for index, stream in unfinished.items()]
                for index, event in events:
                    self._count(event)
                    if isinstance(event, Answer):
                        del unfinished[index]
                if output := b"".join(work.describe(*event) for event in events):
                    self._post(output)
        finally:
            for stream in self._streams:
                stream.close()
            self._streams = ()

    def _count(self, event: Piece | Answer) -> None:
        record = self._ticket.record
        if isinstance(event, Answer):
            self._metrics.count(event)
            record.prompt_tokens, record.cached_tokens = len(event.prompt_ids), event.cached_tokens
            return
        record.completion_tokens += 1  # one by one, as a client may leave before the end
        if record.first_token is None:
            record.first_token = time.perf_counter()
            self._metrics.first_token.observe(record.first_token - self._queued_at)

    def _post(self, output: bytes | Refusal) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._output.put_nowait, output)
