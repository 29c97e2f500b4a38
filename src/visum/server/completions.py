"""A chat's reply, whole or as server-sent events. Each token becomes JSON as it comes, and is not kept."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import to_json

import visum
from visum.engine.results import Answer, Piece
from visum.server import replies
from visum.server import settings as limits
from visum.server.errors import Refusal
from visum.server.job import Job
from visum.server.requests import ChatRequest


class _Reply:
    kind: str

    def __init__(self, request: ChatRequest, model: str) -> None:
        self._request, self._choices = request, request.n or 1
        # The space that many models put before their first word is left out, as in `visum run`.
        self._space = "" if request.continues else " "
        self._answers: dict[int, Answer] = {}
        self._heading = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": self.kind,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"visum-{visum.__version__}",
        }

    def _totals(self) -> dict[str, Any]:
        return {"usage": replies.usage(list(self._answers.values())), "timings": replies.timings(self._answers[0])}


class WholeReply(_Reply):
    kind = "chat.completion"

    def __init__(self, request: ChatRequest, model: str) -> None:
        super().__init__(request, model)
        self._logprobs: dict[int, list[bytes]] = defaultdict(list)

    def describe(self, index: int, event: Piece | Answer) -> bytes:
        if isinstance(event, Answer):
            self._answers[index] = event
        elif self._request.logprobs:
            self._logprobs[index].append(to_json(replies.token_logprob(event)))
        if len(self._answers) < self._choices:
            return b""
        choices = b",".join(map(self._choice, range(self._choices)))
        return b'%b,"choices":[%b],%b' % (to_json(self._heading)[:-1], choices, to_json(self._totals())[1:])

    def _choice(self, index: int) -> bytes:
        answer = self._answers[index]
        message = {"role": "assistant", "content": answer.text.removeprefix(self._space)}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        choice = to_json({"index": index, "message": message, "finish_reason": replies.finish_reason(answer)})
        logprobs = b'{"content":[%b]}' % b",".join(self._logprobs.pop(index, ())) if self._request.logprobs else b"null"
        return b'%b,"logprobs":%b}' % (choice[:-1], logprobs)


class StreamedReply(_Reply):
    kind = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: str) -> None:
        super().__init__(request, model)
        self._begun: set[int] = set()  # the choices that have some text

    def describe(self, index: int, event: Piece | Answer) -> bytes:
        if isinstance(event, Piece):
            text = event.text if index in self._begun else event.text.removeprefix(self._space)
            if event.text:
                self._begun.add(index)
            logprobs = {"content": [replies.token_logprob(event)]} if self._request.logprobs else None
            delta = {"reasoning_content": event.reasoning} if event.reasoning else {}
            if text or (logprobs and not delta):
                delta["content"] = text
            return self._chunk(index, delta, None, logprobs) if delta else b""
        self._answers[index], finish = event, replies.finish_reason(event)
        if len(self._answers) < self._choices:
            return self._chunk(index, {}, finish)
        if self._request.stream_options and self._request.stream_options.include_usage:
            return self._chunk(index, {}, finish) + _event(self._heading | {"choices": []} | self._totals())
        return self._chunk(index, {}, finish, timings=self._totals()["timings"])

    async def events(self, job: Job) -> AsyncIterator[bytes]:
        yield b"".join(self._chunk(index, {"role": "assistant", "content": None}) for index in range(self._choices))
        while True:
            try:
                async with asyncio.timeout(limits.KEEP_ALIVE_SECONDS):
                    output = await job.read()
            except TimeoutError:
                output = b":\n\n"
            except Refusal as refusal:
                yield _event(refusal.body)
                return
            if output is None:
                yield b"data: [DONE]\n\n"
                return
            yield output
            await asyncio.sleep(0)  # a backlog of events must not keep the loop from noticing a disconnect

    def _chunk(
        self, index: int, delta: dict[str, Any], finish: str | None = None, logprobs: Any = None, **more: Any
    ) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
        return _event(self._heading | {"choices": [choice]} | more)


def _event(data: dict[str, Any]) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"
