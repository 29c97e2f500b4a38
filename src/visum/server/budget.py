"""Memory for pictures at full size: by far the largest thing in a request, until the model has resized them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from visum.server import settings as limits

_POLL_SECONDS = 0.05


class PixelBudget:
    """Large requests together hold no more than one may alone. Small ones never wait for them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: dict[object, int] = {}  # those that hold pixels, then those that wait, in order of arrival

    @contextmanager
    def reserved(self, pixels: int, check_wanted: Callable[[], None]) -> Iterator[None]:
        """`check_wanted` ends the wait by raising."""
        if pixels <= limits.FEW_PIXELS:
            yield
            return
        claim = object()
        try:
            with self._changed:
                self._line[claim] = pixels
                while not self._changed.wait_for(lambda: self._fits(claim), _POLL_SECONDS):
                    check_wanted()
            yield
        finally:
            with self._changed:
                del self._line[claim]
                self._changed.notify_all()

    def _fits(self, claim: object) -> bool:
        return sum(list(self._line.values())[: list(self._line).index(claim) + 1]) <= limits.MOST_PIXELS
