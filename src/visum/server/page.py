"""The web page's files, and the route that only it uses."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

from visum.server.preview import PreviewRequest, preview
from visum.server.service import Service
from visum.server.slots import Threads

_STATIC = Path(__file__).parent / "static"
_CHECK_EACH_TIME = {"Cache-Control": "no-cache"}  # or a browser would mix the modules of two versions
_PREVIEWS_AT_ONCE = 2


class _Files(StaticFiles):
    def file_response(self, *given: Any, **named: Any) -> Response:
        response = super().file_response(*given, **named)
        response.headers.update(_CHECK_EACH_TIME)
        return response


def add_routes(app: FastAPI, service: Service) -> None:
    threads = Threads(_PREVIEWS_AT_ONCE)  # their own, so that a preview neither waits for an answer nor delays one
    app.mount("/static", _Files(directory=_STATIC))

    @app.head("/", include_in_schema=False)  # how Ollama's clients see that a server is up
    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_STATIC / "index.html", headers=_CHECK_EACH_TIME)

    @app.post("/preview", include_in_schema=False)
    async def draw(body: PreviewRequest, request: Request) -> Response:
        return await preview(service.settings, body.file, request.state.ticket, threads)
