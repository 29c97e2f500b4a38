"""The routes."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse

import visum
from visum.server import choose, page, read, replies
from visum.server import settings as limits
from visum.server.errors import as_refusal
from visum.server.guard import Guard
from visum.server.locate import locate
from visum.server.protocols import (
    anthropic,
    chat_completions,
    completions,
    model_list,
    ollama,
    ollama_models,
    responses,
)
from visum.server.requests import LocateRequest
from visum.server.service import Service

_ERRORS = replies.errors_of(replies.ErrorReply)
_PROTOCOLS = chat_completions, responses, completions, anthropic, ollama, ollama_models, model_list


class _ParsedRequest(Request):
    """The guard has read and parsed the body, within its limits."""

    async def body(self) -> bytes:
        return b"parsed"

    async def json(self) -> Any:
        return self.state.json


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        handler: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await handler(_ParsedRequest(request.scope, request.receive))

        return handle


def create_app(service: Service) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="visum", version=visum.__version__, docs_url=None, redoc_url=None, responses=_ERRORS)
    app.router.route_class = _Route
    app.add_middleware(Guard, settings=service.settings, metrics=service.metrics, tickets=service.tickets)
    if origins := service.settings.origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    async def refuse(_request: Request, error: Exception) -> Response:
        return as_refusal(error).response()

    for kind in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, refuse)
    for protocol in _PROTOCOLS:
        protocol.add_routes(app, service)
    _add_generation(app, service)
    _add_status(app, service)
    choose.add_routes(app, service)
    read.add_routes(app, service)
    page.add_routes(app, service)
    return app


def _add_generation(app: FastAPI, service: Service) -> None:
    async def model_is_loaded() -> None:
        service.check_ready()

    loaded = [Depends(model_is_loaded)]

    @app.post("/v1/locate", dependencies=loaded, response_model=replies.Located)
    async def find(body: LocateRequest, request: Request) -> Response:
        """Boxes (left, top, right, bottom) or points, in the pixels of the upright picture."""
        return await locate(service, body, request.state.ticket)


def _add_status(app: FastAPI, service: Service) -> None:
    @app.get("/v1/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        """503 while the model loads. Needs no key."""
        service.check_ready()
        return {"status": "ok"}

    @app.get("/props")
    async def props(model: str | None = None) -> dict[str, Any]:
        """What a model can do, and the server's limits. The model is not loaded for it."""
        listed, settings = service.find(model), service.settings
        profile = listed.profile
        return {
            "model_alias": listed.name,
            "family": profile.family,
            "build_info": f"visum-{visum.__version__}",
            "backend": profile.backend,
            "modalities": {"vision": True, "audio": False},
            "locates": profile.locates,
            "locate_tasks": list(profile.locate_tasks),
            "reads_documents": profile.reads_documents,
            "reasons": profile.reasons,
            "calls_tools": profile.calls_tools,
            "takes_video": profile.takes_video,
            "loaded": listed.loaded,
            "memory_bytes": listed.memory_bytes,
            "default_task": "detect" if profile.mainly_locates else "chat",
            "total_slots": settings.parallel,
            "default_generation_settings": {"n_ctx": profile.context},
            "limits": {"body_bytes": limits.LARGEST_BODY, "pictures": limits.MOST_PICTURES, "queue": settings.queue},
        }

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
