"""The model behind the routes, and the jobs that share it."""

import time

from visum.api.model import Model
from visum.api.profile import profile_of
from visum.server.errors import Refusal, stopping
from visum.server.fields import OtherFields
from visum.server.job import Job, Work
from visum.server.metrics import Metrics
from visum.server.served import Listed, Served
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
        self._listed: Listed | None = None
        self._jobs: set[Job] = set()
        self._stopped = False
        self.metrics.receiving.set_function(lambda: self.tickets.count("receiving"))
        self.metrics.waiting.set_function(lambda: self.tickets.count("waiting"))
        self.metrics.sending.set_function(lambda: self.tickets.count("sending"))
        self.metrics.threads.set_function(lambda: len(self.threads))

    def adopt(self, model: Model) -> None:
        self.metrics.cache_bytes.labels("images").set_function(lambda: model.cache_bytes["images"])
        self.metrics.cache_bytes.labels("prefixes").set_function(lambda: model.cache_bytes["prefixes"])
        profile = profile_of(model)
        self._model = model
        self._listed = Listed(self.settings.alias or model.name, profile, True, None, profile.file_bytes)

    def check_ready(self) -> None:
        if self._listed is None:
            raise Refusal(503, "the model is still loading. Try again shortly.")

    def listing(self) -> list[Listed]:
        """Every model, the default first. None is loaded for it."""
        return [self.find(None)]

    def find(self, name: str | None) -> Listed:
        """The model that a request for `name` would get, or a 404. It is not loaded for it."""
        self.check_ready()
        assert self._listed
        return self._listed

    async def use(self, name: str | None, ticket: Ticket, *, keep_seconds: float | None = None) -> Served:
        """Load the model if need be, and pin it until the ticket ends. Call it once for a ticket.

        `keep_seconds` is Ollama's `keep_alive`: how long it may then be idle. 0 unloads it, and `math.inf` keeps it.
        """
        listed = self.find(name)
        assert self._model
        return Served(listed.name, self._model, self.settings.defaults, self._other_fields)

    async def unload(self, name: str | None) -> None:
        """Have the model leave once its answers have ended. That of `-m` alone stays."""
        self.find(name)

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
