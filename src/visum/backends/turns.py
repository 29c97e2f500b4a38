"""Several models on one set of back ends take turns at its threads."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CROWDED_SECONDS = 0.25  # a model that streams is absent for a moment after each token


class Turns:
    """First come, first served. A plain lock would go back to the thread that has just released it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._moved = threading.Condition()
        self._line: deque[object] = deque()
        self._latest: int | None = None
        self._changed_at = -math.inf

    @contextmanager
    def take(self, model: int) -> Iterator[bool]:
        """Gives whether other models are at work too, so that this turn should be short."""
        with self._moved:
            self._line.append(place := object())
            self._moved.wait_for(lambda: self._line[0] is place)
        try:
            if self._latest not in (None, model):
                self._changed_at = self._clock()
            self._latest = model
            yield self._clock() - self._changed_at < _CROWDED_SECONDS
        finally:
            with self._moved:
                self._line.popleft()
                self._moved.notify_all()
