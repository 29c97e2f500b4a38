"""The frame that Chat Completions and Completions put around their choices."""

import time
from typing import Any, ClassVar

import visum
from visum.engine.results import Answer
from visum.server import replies
from visum.server.answering import Reply, new_id, server_event
from visum.server.errors import Refusal
from visum.server.protocols.chat_request import Completing
from visum.server.question import Question


class ChoicesReply(Reply):
    closing = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # of a whole reply, and of a chunk

    def __init__(self, request: Completing, question: Question, model: str) -> None:
        self.question = question
        self.answers: dict[int, Answer] = {}
        self.heading = {
            "id": new_id(self.id_prefix),
            "object": self.objects[question.stream],
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"visum-{visum.__version__}",
        }
        self._wants_usage = bool(request.stream_options and request.stream_options.include_usage)

    @property
    def finished(self) -> bool:
        return len(self.answers) == self.question.choices

    def totals(self) -> dict[str, Any]:
        answers = [self.answers[choice] for choice in range(self.question.choices)]
        return {"usage": replies.usage(answers, len(self.question.prompts)), "timings": replies.timings(answers[0])}

    def event(self, choice: dict[str, Any], **more: Any) -> bytes:
        return server_event(self.heading | {"choices": [choice]} | more)

    def last_event(self, choice: dict[str, Any]) -> bytes:
        """Of one choice, whose answer is in `answers`."""
        if not self.finished:
            return self.event(choice)
        if self._wants_usage:
            return self.event(choice) + server_event(self.heading | {"choices": []} | self.totals())
        return self.event(choice, timings=self.totals()["timings"])

    def failure(self, refusal: Refusal) -> bytes:
        return server_event(refusal.body)
