"""The model behind the routes, and the jobs that share it."""

import asyncio
import time

from visum.api.model import Model, may_reason
from visum.api.stream import Stream
from visum.engine.messages import Prompt
from visum.engine.options import Options
from visum.server.errors import Refusal, blaming, stopping
from visum.server.fields import OtherFields
from visum.server.job import Job, Work
from visum.server.metrics import Metrics
from visum.server.options import read_options
from visum.server.requests import Generation
from visum.server.settings import Settings
from visum.server.slots import Slots, Threads
from visum.server.tickets import Ticket, Tickets


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.created = int(time.time())
        self.tickets = Tickets(settings.parallel, settings.queue)
        self.threads = Threads(2 * settings.parallel)  # as many again may be ending work that nobody wants
        self._slots = Slots(settings.parallel)
        self._other_fields = OtherFields()
        self._model: Model | None = None
        self._jobs: set[Job] = set()
        self._stopped = False
        self.metrics.receiving.set_function(lambda: self.tickets.count("receiving"))
        self.metrics.waiting.set_function(lambda: self.tickets.count("waiting"))
        self.metrics.sending.set_function(lambda: self.tickets.count("sending"))
        self.metrics.threads.set_function(lambda: len(self.threads))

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

    async def options(self, request: Generation) -> Options:
        """On a thread: a request may bring a whole vocabulary of biases, or a long schema."""
        self._other_fields.check(request.model_extra or {}, may_reason=may_reason(self.model))
        return await asyncio.to_thread(read_options, request, self.settings.defaults)

    def open(self, prompt: Prompt, options: Options, *, cached: bool = True) -> Stream:
        with blaming(None):
            return self.model.stream(prompt, **(options | Options(cache_prompt=cached)))

    def submit(self, ticket: Ticket, work: Work) -> Job:
        """Queue a job that ends with the ticket at the latest."""
        if self._stopped:
            raise stopping()
        job = Job(work, ticket, self._slots, self.threads, self.metrics)
        self._jobs.add(job)
        ticket.callback(self._jobs.remove, job)
        ticket.callback(job.close)
        return job

    def stop(self) -> None:
        """End every answer now."""
        self._stopped = True
        for job in self._jobs:
            job.close()
