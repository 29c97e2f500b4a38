"""Closing the connections of clients that neither ask nor read."""

import time
from collections.abc import Iterable
from typing import Any

from prometheus_client import Counter

from visum.server import settings as limits


class StalledConnections:
    """uvicorn waits for ever for a request's head, and for a client to take a reply."""

    def __init__(self, closed: Counter) -> None:
        self._closed = closed
        self._waits: dict[Any, tuple[tuple[int, int], float]] = {}  # by connection: its state, and since when

    def sweep(self, connections: Iterable[Any]) -> None:
        now, earlier, self._waits = time.monotonic(), self._waits, {}
        for connection in list(connections):
            request, unsent = connection.cycle, connection.transport.get_write_buffer_size()
            if request and not request.response_complete and not unsent:
                continue  # the client is waiting for the server
            state = id(request), unsent
            before, since = earlier.get(connection, (state, now))
            if before != state:
                since = now
            if now - since < limits.STALL_SECONDS:
                self._waits[connection] = state, since
            else:
                connection.transport.abort()
                self._closed.inc()
