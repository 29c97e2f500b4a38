"""A line for each request and each error. No text of a prompt, and no key, is in it."""

import logging
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from visum.server.errors import Refusal
from visum.server.tickets import Ticket

LEFT = 499  # nginx's status for a client that went away before any reply
_LONGEST_VALUE = 200
_LONGEST_MESSAGE = 2000
_REMEMBERED_WARNINGS = 256
_log = logging.getLogger("visum.server")


@contextmanager
def logging_to_stderr(*, quiet: bool) -> Iterator[None]:
    """The libraries' logs and Python's warnings go the same way."""
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter())
    warn = lru_cache(_REMEMBERED_WARNINGS)(partial(_log.warning, "%s"))  # or each load would repeat its model's
    logging.root.addHandler(handler)
    _log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            yield
    finally:
        logging.root.removeHandler(handler)
        _log.setLevel(logging.NOTSET)


class Formatter(logging.Formatter):
    """An exception's message may quote a prompt, so only its type and its frames are shown."""

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        message, error = record.getMessage().strip(), record.exc_info[1] if record.exc_info else None
        if error:
            message = message.partition("\n")[0]  # asyncio's further lines show the exception and a task's values
        return "\n".join([f"{moment} {level}{_printable(message[:_LONGEST_MESSAGE])}", *_causes(error)])


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _causes(error: BaseException | None) -> list[str]:
    chain: list[BaseException] = []
    while error and error not in chain:
        chain.append(error)
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
    lines = []
    for cause in chain:
        lines.append(f"  {type(cause).__name__}" + (f": {cause.strerror}" if isinstance(cause, OSError) else ""))
        frames = reversed(traceback.extract_tb(cause.__traceback__))
        lines += [f"    {frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]
    return lines


class RequestLog:
    """ASGI middleware, outside all others. A query string, a header and an error's message are never written."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, whole = time.perf_counter(), LEFT, False
        path, state = scope["path"], scope.setdefault("state", {})

        async def reply(message: Message) -> None:
            nonlocal status, whole
            await send(message)
            status = message.get("status", status)
            whole = message["type"] != "http.response.start" and not message.get("more_body")

        try:
            await self._app(scope, receive, reply)
        finally:
            if path not in ("/health", "/v1/health") or status not in (200, 503):  # probes would bury the rest
                ticket: Ticket | None = state.get("ticket")
                refusal: Refusal | None = state.get("refusal") or (ticket.record.refusal if ticket else None)
                fields = _work(ticket, started) | {"total_ms": _milliseconds(started, time.perf_counter())}
                if refusal:
                    fields |= {"error": refusal.body["error"]["type"], "param": refusal.body["error"]["param"]}
                words = [(scope.get("client") or "-")[0], _word(scope["method"]), _word(path), str(status)]
                words += [f"{name}={_word(value)}" for name, value in fields.items() if value is not None]
                failed = 500 in (status, refusal and refusal.status_code)
                _log.log(
                    logging.ERROR if failed else logging.INFO, " ".join(words) + ("" if whole else " disconnected")
                )


def _work(ticket: Ticket | None, started: float) -> dict[str, Any]:
    if ticket is None:
        return {}
    record = ticket.record
    return {
        "model": record.model,
        "prompt_tokens": record.prompt_tokens or None,
        "cached_tokens": record.cached_tokens if record.prompt_tokens else None,
        "completion_tokens": record.completion_tokens or None,
        "wait_ms": _milliseconds(started, record.began),
        "first_token_ms": _milliseconds(started, record.first_token),
    }


def _milliseconds(start: float, end: float | None) -> int | None:
    return None if end is None else round(1000 * (end - start))


def _word(value: object) -> str:
    """A client's text can pass neither for another field nor for another line."""
    return str(value)[:_LONGEST_VALUE].encode("unicode_escape").decode().replace(" ", r"\x20")
