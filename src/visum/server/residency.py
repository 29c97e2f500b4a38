"""Which models are in memory. For the event loop's use only."""

import asyncio
import itertools
import logging
import math
import time
import traceback
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

from visum.api.model import Model
from visum.errors import Error
from visum.server.errors import Refusal, stopping
from visum.server.metrics import Metrics
from visum.server.offers import Offer
from visum.server.slots import Threads

FOR_EVER = 1e9  # seconds
_log = logging.getLogger("visum.server")


@dataclass(eq=False)
class Resident:
    offer: Offer
    idle_seconds: float  # for which it may be unused
    state: Literal["out", "loading", "in", "leaving"] = "out"
    model: Model | None = None  # while it is in
    users: int = 0
    turn: int = 0  # rises each time that it is given to a request
    timer: asyncio.TimerHandle | None = None  # while it is idle
    idle_since: float = 0  # in seconds since the epoch

    @property
    def expires(self) -> float | None:
        if self.state != "in" or self.idle_seconds >= FOR_EVER:
            return None
        return (self.idle_since if self.timer else time.time()) + self.idle_seconds


@dataclass(eq=False)
class _Claim:
    resident: Resident
    idle_seconds: float | None
    outcome: asyncio.Future[Model]
    granted: bool = False


class Residency:
    """Models get room in the order of their requests, and the least recently used make it.

    One that must leave while it answers takes no new request until it has been out. So its users come to an end, and
    the request that waits for its room cannot starve. A user waits for nothing here, so there is no deadlock.
    """

    def __init__(self, budget: float, idle_seconds: float, metrics: Metrics) -> None:
        self._budget, self._idle_seconds, self._metrics = budget, idle_seconds, metrics
        self.residents: list[Resident] = []
        self.threads = Threads(0)
        self._claims: list[_Claim] = []  # that wait
        self._turns = itertools.count(1)
        self._tasks: set[asyncio.Task[None]] = set()

    def offer(self, offers: Sequence[Offer], *, stay: bool) -> None:
        """Once, from any thread. With `stay` they are loaded now, and never leave."""
        residents = [Resident(offer, math.inf if stay else self._idle_seconds) for offer in offers]
        for resident in residents if stay else ():
            resident.state, resident.model = "in", resident.offer.load()
        self.threads = Threads(len(residents))
        self.residents = residents

    @property
    def taken_bytes(self) -> int:
        return _size(resident for resident in self.residents if resident.state != "out")

    async def pin(self, resident: Resident, until: ExitStack, idle_seconds: float | None = None) -> Model:
        """`idle_seconds` holds for as long as the model is in, or until another request gives its own."""
        claim = _Claim(resident, idle_seconds, asyncio.get_running_loop().create_future())
        self._claims.append(claim)
        until.callback(self._release, claim)
        self._arrange()
        return await claim.outcome

    def dismiss(self, resident: Resident) -> None:
        """Have it leave as soon as it is idle."""
        if resident.state in ("loading", "in"):
            resident.idle_seconds = 0
        if resident.state == "in" and not resident.users:
            self._unload(resident, "on request")

    def stop(self) -> None:
        self._refuse(self._claims, stopping)

    def _release(self, claim: _Claim) -> None:
        if claim.granted:
            claim.resident.users -= 1
            self._rest(claim.resident)
        elif claim in self._claims:
            self._claims.remove(claim)
        self._arrange()

    def _arrange(self) -> None:
        """After every change: start the loads that have room, make room for the next, and grant what can be."""
        needed: list[Resident] | None = None  # by the first claim that lacks room. No later one may take any
        for claim in list(self._claims):
            resident = claim.resident
            if resident.state == "in" and resident not in (needed or ()):
                self._grant(claim)
            elif needed is None and resident.state == "leaving":
                needed = []
            elif needed is None and resident.state == "out":
                if self.taken_bytes + resident.offer.memory_bytes > self._budget:
                    needed = self._make_room(resident)
                else:
                    resident.state, resident.turn = "loading", next(self._turns)
                    resident.idle_seconds = self._idle_seconds
                    self._start(self._load(resident))

    def _make_room(self, newcomer: Resident) -> list[Resident]:
        """Gives the models whose room is needed. Those that are idle leave now."""
        present = [resident for resident in self.residents if resident.state in ("loading", "in")]
        present.sort(key=lambda resident: (resident.state == "loading" or resident.users > 0, resident.turn))
        needed = []
        while _size([newcomer, *present]) > self._budget:
            needed.append(resident := present.pop(0))
            if resident.state == "in" and not resident.users:
                self._unload(resident, f"to make room for {newcomer.offer.name}")
        return needed

    def _grant(self, claim: _Claim) -> None:
        self._claims.remove(claim)
        if claim.outcome.cancelled():
            return
        resident, claim.granted = claim.resident, True
        assert resident.model
        resident.users, resident.turn = resident.users + 1, next(self._turns)
        if claim.idle_seconds is not None:
            resident.idle_seconds = claim.idle_seconds
        _wake(resident)
        claim.outcome.set_result(resident.model)

    def _refuse(self, claims: Iterable[_Claim], refusal: Callable[[], Refusal]) -> None:
        for claim in list(claims):
            self._claims.remove(claim)
            if not claim.outcome.cancelled():
                claim.outcome.set_exception(refusal())

    def _rest(self, resident: Resident) -> None:
        if not resident.users and resident.idle_seconds < FOR_EVER:
            later, resident.idle_since = asyncio.get_running_loop().call_later, time.time()
            resident.timer = later(resident.idle_seconds, self._unload, resident, "as it was idle")

    async def _load(self, resident: Resident) -> None:
        name, started = resident.offer.name, time.perf_counter()
        try:
            resident.model = await self.threads.run(resident.offer.load)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold what had been loaded
            resident.state, known = "out", isinstance(error, Error)
            cause = "out of memory." if isinstance(error, MemoryError) else str(error) if known else "see the log."
            _log.error("%s could not be loaded: %s", name, cause, exc_info=None if known else error)
            self._metrics.loads.labels(name, "failed").inc()
            message = f"the model {name} could not be loaded, and the next request will try again: {cause}"
            self._refuse(self._claims_of(resident), lambda: Refusal(503, message, "model"))
        else:
            resident.state = "in"
            _log.info("loaded %s in %.1f s", name, time.perf_counter() - started)
            self._metrics.loads.labels(name, "loaded").inc()
            for claim in self._claims_of(resident):  # even if its room is needed, or no load might ever be used
                self._grant(claim)
            self._rest(resident)
        self._arrange()

    def _unload(self, resident: Resident, reason: str) -> None:
        async def leave(model: Model) -> None:
            try:
                await self.threads.run(model.close)
                _log.info("unloaded %s %s", resident.offer.name, reason)
            finally:
                resident.state = "out"
                self._arrange()

        assert resident.model
        _wake(resident)
        self._start(leave(resident.model))
        resident.state, resident.model = "leaving", None

    def _claims_of(self, resident: Resident) -> list[_Claim]:
        return [claim for claim in self._claims if claim.resident is resident]

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))  # the loop keeps only a weak reference
        task.add_done_callback(self._tasks.discard)


def _size(residents: Iterable[Resident]) -> int:
    return sum(resident.offer.memory_bytes for resident in residents)


def _wake(resident: Resident) -> None:
    if resident.timer:
        resident.timer.cancel()
    resident.timer = None
