"""Ollama's `/api/chat` and `/api/generate`. A stream is one JSON object a line."""

import time
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic_core import to_json

from visum.engine.results import Answer, Piece, ToolCall
from visum.server import replies
from visum.server.answering import Reply, answer
from visum.server.errors import Refusal
from visum.server.protocols.ollama_models import ERRORS, tagged
from visum.server.protocols.ollama_request import OllamaChatRequest, OllamaGenerateRequest, OllamaRequest
from visum.server.service import Service
from visum.server.tickets import Ticket


def add_routes(app: FastAPI, service: Service) -> None:
    responses: dict[int | str, dict[str, Any]] = ERRORS | {200: {"content": {OllamaReply.stream_type: {}}}}

    @app.post("/api/chat", responses=responses)
    async def ollama_chat(body: OllamaChatRequest, request: Request) -> Response:
        """Answer a conversation, in Ollama's protocol. With no messages, only load or unload the model."""
        return await _serve(service, body, request.state.ticket)

    @app.post("/api/generate", responses=responses)
    async def ollama_generate(body: OllamaGenerateRequest, request: Request) -> Response:
        """Answer a prompt, in Ollama's protocol. With no prompt and no pictures, only load or unload the model."""
        return await _serve(service, body, request.state.ticket)


async def _serve(service: Service, request: OllamaRequest, ticket: Ticket) -> Response:
    reply_as = partial(OllamaReply, request, time.perf_counter_ns())
    if question := request.question():
        return await answer(service, question, ticket, reply_as)
    if unloading := request.keep_seconds == 0:
        await service.unload(request.model)
    else:
        await service.use(request.model, ticket, keep_seconds=request.keep_seconds)
    line = reply_as(service.find(request.model).name).line(done=True, done_reason="unload" if unloading else "load")
    return Response(line, media_type="application/json")


class OllamaReply(Reply):
    stream_type = "application/x-ndjson"

    def __init__(self, request: OllamaRequest, arrived: int, model: str) -> None:
        self._request, self._model = request, tagged(model)
        self._arrived, self._loaded = arrived, time.perf_counter_ns()
        self._logprobs: list[replies.TokenLogprob] = []  # not yet sent
        self._calls_sent = 0

    def whole(self, choice: int, event: Piece | Answer) -> bytes:
        if isinstance(event, Answer):
            return self.line(event, **self._totals(event))
        self._note(event)
        return b""

    def chunk(self, choice: int, event: Piece | Answer) -> bytes:
        if isinstance(event, Answer):
            return self.line(**self._totals(event))
        self._note(event)
        return self.line(event) if event.text or event.reasoning or event.tool_calls else b""

    def keep_alive(self) -> bytes:
        """Clients parse every line, so this is an empty piece."""
        return self.line()

    def failure(self, refusal: Refusal) -> bytes:
        return to_json(refusal.ollama_body) + b"\n"

    def line(self, event: Piece | Answer | None = None, **more: Any) -> bytes:
        text = event.text if event else ""
        shown: dict[str, Any] = {"thinking": event.reasoning} if event and event.reasoning else {}
        if event and event.tool_calls:
            shown["tool_calls"] = list(map(self._call, event.tool_calls))
        if isinstance(self._request, OllamaChatRequest):
            shown = {"message": {"role": "assistant", "content": text} | shown}
        else:
            shown["response"] = text
        if self._logprobs and (event or more):  # a keep-alive comes from another thread, and leaves them
            shown["logprobs"], self._logprobs = self._logprobs, []
        return to_json({"model": self._model, "created_at": datetime.now(UTC), **shown, "done": False} | more) + b"\n"

    def _note(self, piece: Piece) -> None:
        if self._request.logprobs:
            self._logprobs.append(replies.token_logprob(piece))

    def _call(self, call: ToolCall) -> dict[str, Any]:
        function = {"index": self._calls_sent, "name": call.name, "arguments": call.arguments}
        self._calls_sent += 1
        return {"id": call.id, "function": function}

    def _totals(self, answer: Answer) -> dict[str, Any]:
        """Durations are in nanoseconds."""
        timings = replies.timings(answer)
        return {
            "done": True,
            "done_reason": replies.finish_reason(answer),
            "total_duration": time.perf_counter_ns() - self._arrived,
            "load_duration": self._loaded - self._arrived,
            "prompt_eval_count": len(answer.prompt_ids),
            "prompt_eval_duration": round(timings["prompt_ms"] * 1e6),
            "eval_count": len(answer.output_ids),
            "eval_duration": round(timings["predicted_ms"] * 1e6),
        }
