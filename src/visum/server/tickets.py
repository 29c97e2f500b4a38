"""The requests that are in the server, and what each of them holds."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from visum.server import settings as limits
from visum.server.errors import Refusal

# While it is receiving or sending, a request goes at its client's pace, so it has no place that another could want.
Stage = Literal["receiving", "waiting", "running", "sending"]


@dataclass
class Record:
    """What the log says of a request. The moments are `time.perf_counter`'s."""

    model: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    began: float | None = None  # it had its model and a slot
    first_token: float | None = None
    refusal: Refusal | None = None  # that ended its job


class Tickets(set["Ticket"]):
    """For the event loop's use only."""

    def __init__(self, parallel: int, queue: int) -> None:
        super().__init__()
        self._places, self._queue = parallel + queue, queue

    def count(self, *stages: Stage) -> int:
        return sum(ticket.stage in stages for ticket in list(self))

    def check_room(self) -> None:
        if self.count("waiting", "running") >= self._places:
            raise Refusal(429, f"the queue of {self._queue} requests is full. Try again shortly.")


class Ticket(ExitStack):
    """One request. What is pushed on it ends with the response, however that ends."""

    def __init__(self, everyone: Tickets) -> None:
        super().__init__()
        self.stage: Stage = "receiving"
        self.streaming = False  # its reply has begun, so a client is waiting for each piece
        self.jobs = 0  # that have not ended
        self.record = Record()
        self._sent = self._held = 0
        self._everyone = everyone
        everyone.add(self)
        self.callback(everyone.remove, self)
        self.pin = self.enter_context(ExitStack())  # keeps its model loaded, and may be closed sooner

    def take_place(self) -> None:
        self._everyone.check_room()
        self.stage = "waiting"

    def charge(self, count: int) -> None:
        """Count bytes of the body, or of a file that it names."""
        self._sent += count
        if self._sent > limits.LARGEST_BODY:
            raise too_large()
        self.hold(count)

    def hold(self, count: int) -> None:
        """Count memory that the request is about to take."""
        self._held += count
        if sum(ticket._held for ticket in self._everyone) > limits.ALL_BODIES:
            raise Refusal(429, "the waiting requests' pictures fill the queue. Try again shortly.")


def too_large() -> Refusal:
    return Refusal(413, f"the request is over the limit of {limits.LARGEST_BODY >> 20} MiB. Send smaller pictures.")
