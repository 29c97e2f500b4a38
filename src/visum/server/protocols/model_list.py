"""`/v1/models`, which both OpenAI's and Anthropic's clients ask for."""

from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI, Request

from visum.server.errors import is_anthropic
from visum.server.served import Listed
from visum.server.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    def described(listed: Listed, request: Request) -> dict[str, Any]:
        name, context = listed.name, listed.profile.context
        if not is_anthropic(request.scope):
            created = service.created
            return {"id": name, "object": "model", "created": created, "owned_by": "visum", "max_model_len": context}
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(service.created, UTC),
            "lifecycle": "active",
            "max_input_tokens": context,
        }

    @app.get("/models", include_in_schema=False)
    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        data = [described(listed, request) for listed in service.listing()]
        return {"data": data} | ({"has_more": False} if is_anthropic(request.scope) else {"object": "list"})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> dict[str, Any]:
        return described(service.find(name, only_its_own=True), request)
