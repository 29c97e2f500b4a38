"""Errors, in the shape of the protocol that was used."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

import visum

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000  # a message may quote the input


class Refusal(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None, **extra: Any) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        kind = _TYPES.get(status, "invalid_request_error")
        self.message = message[:_LONGEST_MESSAGE]
        self.body = {"error": {"message": self.message, "type": kind, "param": param, "code": status} | extra}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status_code, "invalid_request_error")
        details = {key: value for key, value in self.body["error"].items() if key == "details"}
        return {"type": "error", "error": {"type": kind, "message": self.message} | details}

    @property
    def ollama_body(self) -> dict[str, Any]:
        return {"error": self.message}

    def response(self) -> JSONResponse:
        return _RefusalResponse(self)


class _RefusalResponse(JSONResponse):
    """OpenAI's shape, unless the request that it answers is of another protocol."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.body, refusal.status_code, refusal.headers)
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("state", {})["refusal"] = self._refusal  # for the log
        if scope["path"].startswith("/api/") or is_anthropic(scope):
            self.body = self.render(self._refusal.anthropic_body if is_anthropic(scope) else self._refusal.ollama_body)
            self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


def is_anthropic(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def stopping() -> Refusal:
    return Refusal(503, "the server is stopping. Try again when it is back.")


@contextmanager
def blaming(param: str | None) -> Iterator[None]:
    """Any of visum's errors in here is the request's fault, and this field's."""
    try:
        yield
    except visum.ContextError as error:
        sizes = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
        raise Refusal(400, str(error), param, type="exceed_context_size_error", **sizes) from None
    except visum.Error as error:
        raise Refusal(400, str(error), param) from None


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RequestValidationError):
        return _invalid(error)
    if isinstance(error, HTTPException):
        remedy = "To ask the model, POST to /v1/chat/completions. /openapi.json lists the routes."
        if methods := (error.headers or {}).get("Allow"):
            remedy = f"This route takes {methods}."
        refusal = Refusal(error.status_code, f"{error.detail}. {remedy}")
        refusal.headers = error.headers
        return refusal
    if isinstance(error, visum.RequestError):
        return Refusal(400, str(error))
    logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
    return Refusal(500, str(error) if isinstance(error, visum.Error) else "the server failed. Its log has the cause.")


def _invalid(error: RequestValidationError) -> Refusal:
    problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
    steps = path_of(problem)[1:]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:201] or None
    return Refusal(400, f"{param or 'the body'}: {cause_of(problem)}.", param)


def path_of(problem: Mapping[str, Any]) -> tuple[str | int, ...]:
    """Of one of pydantic's errors. A validator may name a place inside its value."""
    return *problem["loc"], *problem.get("ctx", {}).get("path", ())


def cause_of(problem: Mapping[str, Any]) -> str:
    if problem["type"] in ("model_type", "model_attributes_type", "dict_type"):  # these name Python's classes
        return "it must be a JSON object"
    return str(problem["msg"]).removeprefix("Value error, ").rstrip(".")
