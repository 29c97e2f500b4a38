"""Ollama's routes about models. They describe what is served, and never fetch, make or delete one."""

import hashlib
import math
import re
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI
from pydantic import Field

import visum
from visum.server import replies
from visum.server.errors import Refusal
from visum.server.served import Listed
from visum.server.service import Service
from visum.server.validation import Strict

ERRORS = replies.errors_of(replies.OllamaError)
_PROTOCOL_VERSION = "0.12.11"  # clients turn features on by it. That release of Ollama has every field that is served
_NEVER = datetime(2999, 1, 1, tzinfo=UTC)  # clients need a date
_MANAGING = "a request cannot change this server's models. Use `visum pull`, and start it with --add-model"
_EMBEDDING = "visum makes no embeddings. Use another server for them"
_REFUSED = dict.fromkeys(("pull", "push", "create", "copy", "delete", "blobs/{digest}"), _MANAGING)
_REFUSED |= dict.fromkeys(("embed", "embeddings"), _EMBEDDING)


class ShowRequest(Strict):
    model: str | None = None
    name: str | None = Field(None, description="The older name of model")


def add_routes(app: FastAPI, service: Service) -> None:
    @app.head("/api/version", include_in_schema=False)
    @app.get("/api/version", responses=ERRORS)
    async def ollama_version() -> dict[str, str]:
        return {"version": _PROTOCOL_VERSION, "visum": visum.__version__}

    @app.head("/api/tags", include_in_schema=False)
    @app.get("/api/tags", responses=ERRORS)
    async def ollama_tags() -> dict[str, Any]:
        return {"models": list(map(_entry, service.listing()))}

    @app.get("/api/ps", responses=ERRORS)
    async def ollama_loaded() -> dict[str, Any]:
        return {"models": [_entry(listed) | _residence(listed) for listed in service.listing() if listed.loaded]}

    @app.post("/api/show", responses=ERRORS)
    async def ollama_show(body: ShowRequest) -> dict[str, Any]:
        listed = service.find(body.model or body.name)
        entry, family = _entry(listed), _family(listed)
        facts = {
            "general.architecture": family,
            "general.parameter_count": listed.profile.parameters,
            f"{family}.context_length": listed.profile.context,
        }
        return {key: entry[key] for key in ("modified_at", "details", "capabilities")} | {"model_info": facts}

    for path, cause in _REFUSED.items():
        _add_refusal(app, f"/api/{path}", cause)


def _add_refusal(app: FastAPI, path: str, cause: str) -> None:
    @app.api_route(path, methods=["POST", "DELETE"], include_in_schema=False)
    async def refuse() -> None:
        raise Refusal(400, f"{cause}.")


def tagged(name: str) -> str:
    return name if ":" in name else f"{name}:latest"


def _family(listed: Listed) -> str:
    return re.sub("[^a-z0-9]", "", listed.profile.family.lower())


def _rounded(count: int) -> str:
    """As in 256.48M and 8.3B."""
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _entry(listed: Listed) -> dict[str, Any]:
    profile, family = listed.profile, _family(listed)
    can = {"completion": True, "vision": True, "tools": profile.calls_tools, "thinking": profile.reasons}
    return {
        "name": tagged(listed.name),
        "model": tagged(listed.name),
        "modified_at": datetime.fromtimestamp(profile.modified, UTC),
        "size": profile.file_bytes,
        # It only tells models and their versions apart. Hashing the weights would take minutes.
        "digest": hashlib.sha256(repr((listed.name, profile.file_bytes, profile.modified)).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": profile.format,
            "family": family,
            "families": [family],
            "parameter_size": _rounded(profile.parameters),
            "quantization_level": profile.weight_type,
        },
        "capabilities": [name for name, able in can.items() if able],
    }


def _residence(listed: Listed) -> dict[str, Any]:
    on_gpu = re.search("cuda|mps", listed.profile.backend["decode"])
    return {
        "size": listed.memory_bytes,
        "size_vram": listed.memory_bytes if on_gpu else 0,
        "expires_at": datetime.fromtimestamp(min(listed.expires or math.inf, _NEVER.timestamp()), UTC),
        "context_length": listed.profile.context,
    }
