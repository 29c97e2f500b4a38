"""OpenAI's Chat Completions. Each token becomes JSON as it comes, and is not kept."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic_core import to_json

from visum.engine.results import Answer, Piece, ToolCall
from visum.server import replies
from visum.server.answering import answer, count_tokens
from visum.server.protocols.chat_request import ChatRequest
from visum.server.protocols.openai_choices import ChoicesReply
from visum.server.protocols.openai_tools import arguments_text
from visum.server.question import Question
from visum.server.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/chat/completions", include_in_schema=False)
    @app.post("/v1/chat/completions", response_model=replies.Completion, responses=replies.STREAMED)
    async def chat(body: ChatRequest, request: Request) -> Response:
        """Answer a conversation. With `stream`, the reply is server-sent events of `chat.completion.chunk`."""
        question = body.question()
        return await answer(service, question, request.state.ticket, partial(ChatReply, body, question))

    @app.post("/v1/chat/completions/input_tokens")
    async def input_tokens(body: ChatRequest, request: Request) -> replies.InputTokens:
        """Count a prompt's tokens, its pictures' included, without running the model."""
        count = await count_tokens(service, body.question(), request.state.ticket)
        return {"object": "response.input_tokens", "input_tokens": count}


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    objects = "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, question: Question, model: str) -> None:
        super().__init__(request, question, model)
        self._request = request
        self._logprobs: dict[int, list[bytes]] = defaultdict(list)
        self._calls_sent: Counter[int] = Counter()

    def whole(self, choice: int, event: Piece | Answer) -> bytes:
        if isinstance(event, Answer):
            self.answers[choice] = event
        elif self._request.logprobs:
            self._logprobs[choice].append(to_json(replies.token_logprob(event)))
        if not self.finished:
            return b""
        choices = b",".join(map(self._whole_choice, range(self.question.choices)))
        return b'%b,"choices":[%b],%b' % (to_json(self.heading)[:-1], choices, to_json(self.totals())[1:])

    def _whole_choice(self, index: int) -> bytes:
        answer = self.answers[index]
        message = {"role": "assistant", "content": answer.text or (None if answer.tool_calls else "")}
        message |= self._beside_text(answer)
        ending = {"finish_reason": self._finish_reason(answer)} | _confidence(answer)
        choice = to_json({"index": index, "message": message, **ending})
        logprobs = b'{"content":[%b]}' % b",".join(self._logprobs.pop(index, ())) if self._request.logprobs else b"null"
        return b'%b,"logprobs":%b}' % (choice[:-1], logprobs)

    def opening(self) -> bytes:
        delta = {"role": "assistant", "content": None}
        return b"".join(self.event(_delta(choice, delta)) for choice in range(self.question.choices))

    def chunk(self, choice: int, event: Piece | Answer) -> bytes:
        if isinstance(event, Answer):
            self.answers[choice] = event
            return self.last_event(_delta(choice, {}, self._finish_reason(event)) | _confidence(event))
        logprobs = {"content": [replies.token_logprob(event)]} if self._request.logprobs else None
        delta = self._beside_text(event)
        for call in delta.get("tool_calls", ()):
            call["index"] = self._calls_sent[choice]
            self._calls_sent[choice] += 1
        if event.text or (logprobs and not delta):
            delta["content"] = event.text
        return self.event(_delta(choice, delta, None, logprobs)) if delta else b""

    def _beside_text(self, event: Piece | Answer) -> dict[str, Any]:
        fields: dict[str, Any] = {"reasoning_content": event.reasoning} if event.reasoning else {}
        if event.tool_calls and self._request.functions:
            fields["function_call"] = _function(event.tool_calls[0])
        elif event.tool_calls:
            fields["tool_calls"] = [
                {"id": call.id, "type": "function", "function": _function(call)} for call in event.tool_calls
            ]
        return fields

    def _finish_reason(self, answer: Answer) -> str:
        if answer.tool_calls and answer.finish_reason == "stop":
            return "function_call" if self._request.functions else "tool_calls"
        return replies.finish_reason(answer)


def _confidence(answer: Answer) -> dict[str, Any]:
    return {"confidence": answer.confidence} if answer.confidence else {}


def _function(call: ToolCall) -> replies.CalledFunction:
    return {"name": call.name, "arguments": arguments_text(call)}


def _delta(index: int, delta: dict[str, Any], finish: str | None = None, logprobs: Any = None) -> dict[str, Any]:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
