"""Listening, loading and stopping."""

import asyncio
import ctypes
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import uvicorn

from visum.api.model import Model
from visum.errors import RequestError
from visum.server.app import create_app
from visum.server.connections import StalledConnections
from visum.server.log import RequestLog
from visum.server.offers import Offer, offer_loaded
from visum.server.service import Service
from visum.server.settings import Settings

_LAST_WORDS_SECONDS = 2  # for clients to be told that their answers were stopped
_M_ARENA_MAX = -8  # from glibc's malloc.h
_THREAD_SECONDS = 0.5  # for jobs to notice


class Server(uvicorn.Server):
    """It listens from the start, and answers 503 until its model has loaded, or its models have been checked."""

    def __init__(self, settings: Settings) -> None:
        self.service = Service(settings)
        self._socket = _listen(settings.host, settings.port)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._failure: BaseException | None = None
        self._stalled = StalledConnections(self.service.metrics.stalled)
        app = RequestLog(create_app(self.service))
        logs: dict[str, Any] = {"log_config": None, "log_level": "warning", "access_log": False}
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", proxy_headers=False, **logs))

    def serve_model(self, load: Callable[[], Model], ready: Callable[[], None]) -> None:
        """Serve one model under any name. Returns after SIGTERM, and raises what `load` raises."""
        self._serve_after(lambda: self.service.adopt([offer_loaded(load(), self.service.settings)], alone=True), ready)

    def serve_models(self, find: Callable[[], Sequence[Offer]], ready: Callable[[], None]) -> None:
        """The same for models that load when they are asked for by name."""
        _use_one_heap()
        self._serve_after(lambda: self.service.adopt(find()), ready)

    def _serve_after(self, prepare: Callable[[], None], ready: Callable[[], None]) -> None:
        def start() -> None:
            try:
                prepare()
                ready()
            except BaseException as failure:
                self._failure, self.should_exit = failure, True

        threading.Thread(target=start, daemon=True).start()
        self.run([self._socket])
        if self._failure:
            raise self._failure

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM is the orderly end, with status 0. Ctrl-C, or a second signal, does not wait for answers."""
        if sig == signal.SIGINT:
            self._failure = KeyboardInterrupt()
        self.force_exit = self.should_exit or sig == signal.SIGINT
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        self._stalled.sweep(self.server_state.connections)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Only answers are waited for: no client that is slow to send or to read, and no work that nobody wants."""
        deadline = time.monotonic() + self.service.settings.shutdown_seconds
        closing = asyncio.create_task(super().shutdown(sockets))
        while self.service.tickets.count("waiting", "running") and time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.05)
        self.service.stop()
        await asyncio.wait([closing, *self.server_state.tasks], timeout=0.2 if self.force_exit else _LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing
        await asyncio.to_thread(self.service.threads.join, _THREAD_SECONDS)


def _use_one_heap() -> None:
    """glibc gives threads heaps of their own, and each would keep tens of megabytes of a model that has left."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise RequestError(f"cannot listen on {host} port {port}: {cause}. Choose another --host or --port.") from None
    # Connections inherit this. Without it, a token can wait 40 ms for the one before it to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
