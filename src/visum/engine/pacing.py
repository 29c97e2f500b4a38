"""Sharing time between the answers that are being read as they come, and the encoding of somebody else's picture."""

import math
import time
from collections.abc import Callable

_SHORTEST_SLICE = 0.004  # seconds. At each pause the threads wait for the slowest of them
_MOST_OWED = 0.1  # either way, so that one long piece of work is not followed by a long stall of the other


class Pacer:
    """The encoder earns a second for each that the answers take, and spends it as soon as it makes a slice."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._credit = 0.0

    def share(self, step: Callable[[], None], encode: Callable[[float], None], answers_share: float) -> None:
        """One piece of either. `encode` is told when to pause, and `answers_share` of a step is the answers' own."""
        started = self._clock()
        if self._credit < _SHORTEST_SLICE:
            step()
            self._credit += answers_share * (self._clock() - started)
        else:
            encode(self._credit)
            self._credit -= self._clock() - started
        self._credit = math.copysign(min(abs(self._credit), _MOST_OWED), self._credit)
