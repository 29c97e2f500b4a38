"""OpenAI's Responses, without stored state."""

import time
from functools import partial
from itertools import count
from typing import Any

from fastapi import FastAPI, Request, Response

from visum.engine.results import Answer, Piece
from visum.server import replies
from visum.server.answering import answer, count_tokens, new_id
from visum.server.errors import Refusal
from visum.server.protocols.blocks import Block, BlocksReply, Events
from visum.server.protocols.responses_request import STATELESS, ResponsesRequest
from visum.server.service import Service

_STREAMS = {  # what the events call each kind of block's text
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/responses", include_in_schema=False)
    @app.post("/v1/responses", responses=replies.STREAMED)
    async def create_response(body: ResponsesRequest, request: Request) -> Response:
        """Answer a conversation, in the protocol of OpenAI's Responses. Nothing is stored."""
        return await answer(service, body.question(), request.state.ticket, partial(ResponseReply, body))

    @app.post("/v1/responses/input_tokens")
    async def response_input_tokens(body: ResponsesRequest, request: Request) -> replies.InputTokens:
        tokens = await count_tokens(service, body.question(), request.state.ticket)
        return {"object": "response.input_tokens", "input_tokens": tokens}

    @app.api_route("/v1/responses/{stored:path}", methods=["GET", "DELETE"], include_in_schema=False)
    async def stored_response() -> None:
        raise Refusal(404, f"{STATELESS}.")


class ResponseReply(BlocksReply):
    def __init__(self, request: ResponsesRequest, model: str) -> None:
        super().__init__()
        self._sequence = count()
        self._items: list[dict[str, Any]] = []  # those that are closed
        self._item_id = ""  # of the open one
        self._wants_logprobs = "message.output_text.logprobs" in (request.include or ())
        self._logprobs: list[replies.TokenLogprob] = []  # of the open item
        self._unsent: list[replies.TokenLogprob] = []  # of tokens whose text has yet to show
        self._tokens = self._reasoning_tokens = 0
        given = {"instructions", "max_output_tokens", "temperature", "top_p", "metadata", "text", "reasoning"}
        self._heading = request.model_dump(include=given, by_alias=True, exclude_unset=True) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "tools": request.tools or [],
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def event(self, data: dict[str, Any]) -> bytes:
        return super().event(data | {"sequence_number": next(self._sequence)})

    def opening(self) -> bytes:
        response: dict[str, Any] = self._heading | {"status": "in_progress", "output": [], "usage": None}
        return b"".join(self.event({"type": f"response.{e}", "response": response}) for e in ("created", "in_progress"))

    def failure(self, refusal: Refusal) -> bytes:
        """The official client raises only at an event that has the key `error`."""
        error = {"code": "server_error" if refusal.status_code >= 500 else "invalid_prompt", "message": refusal.message}
        response = self._heading | {"status": "failed", "error": error, "output": self._items, "usage": None}
        first = self.event({"type": "error", "param": refusal.body["error"]["param"]} | error | refusal.body)
        return first + self.event({"type": "response.failed", "response": response})

    def follow(self, event: Piece | Answer) -> Events:
        if isinstance(event, Piece):
            self._tokens += 1
            if event.reasoning:
                self._reasoning_tokens, self._unsent = self._tokens, []
            elif self._wants_logprobs:
                self._unsent.append(replies.token_logprob(event))
        return super().follow(event)

    def opened(self, block: Block) -> Events:
        self._item_id, self._logprobs = new_id(_ID_PREFIXES[block.kind]), []
        item: dict[str, Any] = self._item(block, "in_progress") | ({} if block.call else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield self._place(block) | {"type": "response.content_part.added", "part": self._part(block)}

    def extended(self, block: Block, text: str) -> Events:
        event: dict[str, Any] = self._place(block) | {"type": f"{_STREAMS[block.kind]}.delta", "delta": text}
        if block.kind == "text":
            self._logprobs += self._unsent
            event["logprobs"], self._unsent = self._unsent, []
        yield event

    def closed(self, block: Block, answer: Answer | None) -> Events:
        done = self._place(block) | {"type": f"{_STREAMS[block.kind]}.done"}
        if block.call:
            yield done | {"name": block.call.name, "arguments": block.text}
        else:
            yield done | {"text": block.text} | ({"logprobs": self._logprobs} if block.kind == "text" else {})
            yield self._place(block) | {"type": "response.content_part.done", "part": self._part(block)}
        self._items.append(self._item(block, _status(answer) if answer and not block.call else "completed"))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._items[-1]}

    def ended(self, answer: Answer) -> Events:
        yield {"type": f"response.{_status(answer)}", "response": self.body(answer)}

    def body(self, answer: Answer) -> dict[str, Any]:
        read, written = len(answer.prompt_ids), len(answer.output_ids)
        return self._heading | {
            "status": _status(answer),
            "incomplete_details": None if answer.finish_reason == "stop" else {"reason": "max_output_tokens"},
            "output": self._items,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": read + written,
            },
        }

    def _place(self, block: Block) -> dict[str, Any]:
        return {"item_id": self._item_id, "output_index": block.index} | ({} if block.call else {"content_index": 0})

    def _part(self, block: Block) -> dict[str, Any]:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self._logprobs}

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item: dict[str, Any] = {"id": self._item_id, "status": status}
        if call := block.call:
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}


def _status(answer: Answer) -> str:
    return "completed" if answer.finish_reason == "stop" else "incomplete"
