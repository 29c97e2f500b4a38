"""Errors in OpenAI's shape."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

import visum

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000  # a message may quote the input


class Refusal(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None, **extra: Any) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message[:_LONGEST_MESSAGE], "type": kind, "param": param, "code": status}}
        self.body["error"].update(extra)

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status_code, self.headers)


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
        refusal = Refusal(error.status_code, f"{error.detail}. {remedy}")
        refusal.headers = error.headers
        return refusal
    if isinstance(error, visum.RequestError):
        return Refusal(400, str(error))
    logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
    return Refusal(500, str(error) if isinstance(error, visum.Error) else "the server failed. Its log has the cause.")


def _invalid(error: RequestValidationError) -> Refusal:
    problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
    path = list(problem["loc"][1:])
    # Pydantic puts the name of a union's member, here a content part's type, into the path.
    if path[2:3] == ["content"] and len(path) > 4:
        del path[4]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:201] or None
    cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return Refusal(400, f"{param or 'the body'}: {cause}.", param)
