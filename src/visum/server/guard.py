"""The door: who may ask, how much they may send, and what happens when they leave."""

import asyncio
import codecs
import hashlib
import hmac
import ipaddress
import re
from typing import Any

import pydantic_core
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from visum.server import settings as limits
from visum.server.errors import Refusal
from visum.server.log import LEFT
from visum.server.metrics import Metrics
from visum.server.settings import Settings
from visum.server.tickets import Ticket, Tickets, too_large

_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """ASGI middleware. A POST reaches the routes with its body read and its Ticket in `request.state`."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics, tickets: Tickets) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics
        self._keys = [hashlib.sha256(key.encode()).digest() for key in settings.api_keys]
        self._own_names = {_host_name(origin.partition("://")[2]) for origin in settings.origins}
        self._tickets = tickets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = LEFT

        async def reply(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if ticket := scope["state"].get("ticket"):
                    ticket.streaming = True
                    if status >= 400:
                        ticket.stage = "sending"
                headers = {"Content-Security-Policy": _PAGE_POLICY, "X-Content-Type-Options": "nosniff"}
                MutableHeaders(scope=message).update(headers)
            await send(message)

        try:
            request = Request(scope, receive)
            self._check_site(request.headers, request.method)
            if scope["path"] not in ("/", "/health", "/v1/health") and not scope["path"].startswith("/static/"):
                self._check_key(request.headers)
            if request.method == "POST":
                self._tickets.check_room()
                with Ticket(self._tickets) as request.state.ticket:
                    await self._serve_post(request, reply)
            else:
                await self._app(scope, receive, reply)
        except Refusal as refusal:
            await refusal.response()(scope, receive, reply)
        except ClientDisconnect:
            pass
        finally:
            self._metrics.responses.labels(getattr(scope.get("route"), "path", "other"), status).inc()

    def _check_site(self, headers: Headers, method: str) -> None:
        """Another site's page can send a plain POST, or point its own name at this machine."""
        host, origin, origins = headers.get("host", "").lower(), headers.get("origin"), self._settings.origins
        name = _host_name(host)
        if is_loopback(self._settings.host) and not (is_loopback(name) or (name and name in self._own_names)):
            raise Refusal(403, f"the Host {host!r} is not this machine. Use localhost, or list it in --cors-origins.")
        if origin is None:
            allowed = method != "POST" or headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        else:
            allowed = origin.lower() in (f"http://{host}", f"https://{host}", *origins) or "*" in origins
        if not allowed:
            raise Refusal(403, f"pages from {origin or 'other sites'} may not use this server. See --cors-origins.")

    def _check_key(self, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        # Digests have one length, so the time tells nothing of a key's.
        digests = [hashlib.sha256(offer.encode("latin-1")).digest() for offer in offers]
        if self._keys and not sum(hmac.compare_digest(digest, key) for digest in digests for key in self._keys):
            raise Refusal(401, "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")

    async def _serve_post(self, request: Request, send: Send) -> None:
        request.state.json = _parse(await _read_body(request), request.state.ticket)
        # `curl -d` calls its JSON a form.
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"
        serving = asyncio.ensure_future(self._app(request.scope, asyncio.Future, send))
        leaving = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([serving, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            serving.cancel()
        await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()


def _host_name(authority: str) -> str:
    return re.sub(r":[0-9]*\Z", "", authority)


async def _read_body(request: Request) -> bytes:
    """The request takes its place in the queue only once it is whole."""
    if int(request.headers.get("content-length", 0)) > limits.LARGEST_BODY:
        raise too_large()
    body, clock = bytearray(), asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(limits.UPLOAD_SECONDS), asyncio.timeout(limits.STALL_SECONDS) as silence:
            async for chunk in request.stream():
                request.state.ticket.charge(len(chunk))
                body += chunk
                silence.reschedule(clock() + limits.STALL_SECONDS)
    except TimeoutError:
        limit = f"stopped for {limits.STALL_SECONDS} s, or took over {limits.UPLOAD_SECONDS} s to arrive"
        raise Refusal(408, f"the body {limit}. Send less at once.") from None
    request.state.ticket.take_place()
    return bytes(body).removeprefix(codecs.BOM_UTF8)


def _parse(body: bytes, ticket: Ticket) -> Any:
    if (values := sum(map(body.count, (b",", b"[", b"{")))) > limits.MOST_JSON_VALUES:
        raise Refusal(413, f"the body has over {limits.MOST_JSON_VALUES:,} commas and brackets. Send less at once.")
    ticket.hold(values * limits.JSON_VALUE_BYTES)
    try:
        return pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON in UTF-8 ({error}). Correct it.") from None
