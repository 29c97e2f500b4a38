"""The models behind the routes, and the jobs that share them."""

import math
import time
from collections.abc import Sequence
from functools import partial

from visum.checkpoint.catalogue import long_name
from visum.server.errors import Refusal, stopping
from visum.server.fields import OtherFields
from visum.server.job import Errand, Job, Work
from visum.server.metrics import Metrics
from visum.server.offers import Offer, name_key
from visum.server.residency import Residency, Resident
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
        self._residency = Residency(settings.memory_bytes or math.inf, settings.idle_seconds, self.metrics)
        self._alone = False
        self._jobs: set[Job] = set()
        self._stopped = False
        self.metrics.receiving.set_function(lambda: self.tickets.count("receiving"))
        self.metrics.waiting.set_function(lambda: self.tickets.count("waiting"))
        self.metrics.sending.set_function(lambda: self.tickets.count("sending"))
        self.metrics.threads.set_function(lambda: len(self.threads))
        self.metrics.models_bytes.set_function(lambda: self._residency.taken_bytes)
        for cache in ("images", "prefixes"):
            self.metrics.cache_bytes.labels(cache).set_function(partial(self._cache_bytes, cache))

    @property
    def has_threads(self) -> bool:
        """Whether a job or a load is at work."""
        return bool(self.threads or self._residency.threads)

    def adopt(self, offers: Sequence[Offer], *, alone: bool = False) -> None:
        """The first is the default. One that is served `alone` stays loaded, and answers to any name."""
        self._alone = alone
        self._residency.offer(offers, stay=alone)
        for resident in self._residency.residents:
            self.metrics.loaded.labels(resident.offer.name).set_function(partial(_is_loaded, resident))

    def check_ready(self) -> None:
        if not self._residency.residents:
            raise Refusal(503, "the model is still loading. Try again shortly.")

    def listing(self) -> list[Listed]:
        """Every model, the default first. None is loaded for it."""
        self.check_ready()
        return list(map(_listed, self._residency.residents))

    def find(self, name: str | None, *, only_its_own: bool = False) -> Listed:
        """The model that a request for `name` would get, or a 404. It is not loaded for it.

        With `only_its_own`, no model stands in for a name that is unknown or empty.
        """
        return _listed(self._named(name or "") if only_its_own else self._resident(name))

    async def use(self, name: str | None, ticket: Ticket, *, keep_seconds: float | None = None) -> Served:
        """Load the model if need be, and pin it until the ticket, or its `pin`, ends.

        Call it once for a ticket: one that held a model while it waited for another could wait for ever.
        `keep_seconds` is Ollama's `keep_alive`: how long it may then be idle. 0 unloads it, and `math.inf` keeps it.
        """
        assert ticket.record.model is None
        resident = self._resident(name)
        ticket.record.model = resident.offer.name
        if self._stopped:
            raise stopping()
        model = await self._residency.pin(resident, ticket.pin, None if self._alone else keep_seconds)
        return Served(resident.offer.name, model, resident.offer.defaults, self._other_fields)

    async def unload(self, name: str | None) -> None:
        """Have the model leave once its answers have ended. That of `-m` alone stays."""
        resident = self._resident(name)
        if not self._alone:
            self._residency.dismiss(resident)

    def submit(self, ticket: Ticket, work: Work | Errand) -> Job:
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
        self._residency.stop()
        for job in self._jobs:
            job.close()

    def _resident(self, name: str | None) -> Resident:
        self.check_ready()
        return self._residency.residents[0] if self._alone or not name else self._named(name)

    def _named(self, name: str) -> Resident:
        """A request's name is only ever compared with the operator's."""
        self.check_ready()
        residents = self._residency.residents
        known = {name_key(r.offer.hub_name): r for r in residents if r.offer.hub_name}
        known |= {name_key(r.offer.name): r for r in residents}
        if found := known.get(key := name_key(name)) or known.get(name_key(long_name(key))):
            return found
        names = ", ".join(resident.offer.name for resident in residents)
        raise Refusal(404, f"there is no model {name[:100]!r}. This server has {names}.", "model")

    def _cache_bytes(self, cache: str) -> int:
        return sum(resident.model.cache_bytes[cache] for resident in self._residency.residents if resident.model)


def _is_loaded(resident: Resident) -> bool:
    return resident.state == "in"


def _listed(resident: Resident) -> Listed:
    offer = resident.offer
    return Listed(offer.name, offer.profile, _is_loaded(resident), resident.expires, offer.memory_bytes)
