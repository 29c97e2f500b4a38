"""Anthropic's Messages."""

from typing import Any

from fastapi import FastAPI, Request, Response

from visum.engine.results import Answer
from visum.server import replies
from visum.server.answering import answer, count_tokens, new_id
from visum.server.errors import Refusal
from visum.server.protocols.anthropic_request import MessagesRequest
from visum.server.protocols.blocks import Block, BlocksReply, Events
from visum.server.service import Service

_DELTAS = {  # each kind of block's, and the key of its text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def add_routes(app: FastAPI, service: Service) -> None:
    errors = replies.errors_of(replies.AnthropicError)

    @app.post("/v1/messages", responses=replies.STREAMED | errors)
    async def create_message(body: MessagesRequest, request: Request) -> Response:
        """Answer a conversation, in Anthropic's protocol."""
        return await answer(service, body.question(), request.state.ticket, MessageReply)

    @app.post("/v1/messages/count_tokens", responses=errors)
    async def count_message_tokens(body: MessagesRequest, request: Request) -> dict[str, int]:
        return {"input_tokens": await count_tokens(service, body.question(), request.state.ticket)}


class MessageReply(BlocksReply):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._heading: dict[str, Any] = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def opening(self) -> bytes:
        usage = {"input_tokens": 0, "output_tokens": 0}  # `message_delta` has both: what is cached is not yet known
        message: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return self.event({"type": "message_start", "message": self._heading | message}) + self.keep_alive()

    def keep_alive(self) -> bytes:
        return self.event({"type": "ping"})

    def failure(self, refusal: Refusal) -> bytes:
        return self.event(refusal.anthropic_body)

    def opened(self, block: Block) -> Events:
        content: dict[str, Any] = _content(block) | ({"input": {}} if block.call else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def extended(self, block: Block, text: str) -> Events:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def closed(self, block: Block, answer: Answer | None) -> Events:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, answer: Answer) -> Events:
        yield {"type": "message_delta", "delta": _ending(answer), "usage": _usage(answer)}
        yield {"type": "message_stop"}

    def body(self, answer: Answer) -> dict[str, Any]:
        return self._heading | {"content": list(map(_content, self.blocks)), "usage": _usage(answer)} | _ending(answer)


def _content(block: Block) -> dict[str, Any]:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _ending(answer: Answer) -> dict[str, Any]:
    if answer.finish_reason != "stop":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if answer.stop_string is not None and not answer.tool_calls:
        return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop_string}
    return {"stop_reason": "tool_use" if answer.tool_calls else "end_turn", "stop_sequence": None}


def _usage(answer: Answer) -> dict[str, int]:
    """Here the cached tokens are not among the input tokens."""
    return {
        "input_tokens": len(answer.prompt_ids) - answer.cached_tokens,
        "cache_read_input_tokens": answer.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(answer.output_ids),
    }
