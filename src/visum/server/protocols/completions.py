"""OpenAI's Completions: a raw prompt, which the caller has already put in the model's format."""

from collections import Counter, defaultdict
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator
from pydantic_core import to_json

from visum.engine.results import Answer, Piece
from visum.server import replies
from visum.server.answering import answer
from visum.server.protocols.chat_request import Completing
from visum.server.protocols.openai_choices import ChoicesReply
from visum.server.question import Question, Turn
from visum.server.service import Service
from visum.server.validation import Many, NoSuffix, invalid

MOST_PROMPTS = 64


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/completions", include_in_schema=False)
    @app.post("/v1/completions", responses=replies.STREAMED)
    async def complete(body: CompletionRequest, request: Request) -> Response:
        """Continue a text. No chat template runs, and control tokens in it count."""
        question = body.question()
        return await answer(service, question, request.state.ticket, partial(CompletionReply, body, question))


def _as_prompts(given: Any) -> Any:
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise invalid("visum does not take token ids. Send the text")
    return given if isinstance(given, list) else [given]


class CompletionRequest(Completing):
    prompt: Annotated[Many[str], BeforeValidator(_as_prompts, str | list[str])] = Field(
        min_length=1, max_length=MOST_PROMPTS
    )
    logprobs: int | None = Field(None, description="How many alternatives each token has")
    echo: bool | None = None
    suffix: NoSuffix = None
    add_special_tokens: Literal[True] | None = None

    @field_validator("echo")
    @classmethod
    def _has_no_logprobs(cls, echo: bool | None, info: ValidationInfo) -> bool | None:
        if echo and info.data.get("logprobs") is not None:
            raise ValueError("visum gives no log-probabilities for a prompt. Leave out echo or logprobs")
        return echo

    def question(self) -> Question:
        return Question(
            generation=self,
            prompts=[[Turn("user", [prompt])] for prompt in self.prompt],
            options=self.shared_options() | {"logprobs": {"top_logprobs": self.logprobs}},
            raw=True,
            stream=bool(self.stream),
            n=self.n or 1,
        )


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    objects = "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, question: Question, model: str) -> None:
        super().__init__(request, question, model)
        self._request = request
        self._logprobs: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))  # not yet sent
        self._lengths: Counter[int] = Counter()

    def whole(self, choice: int, event: Piece | Answer) -> bytes:
        self._note(choice, event)
        if not self.finished:
            return b""
        choices = [
            self._choice(index, self._echo(index) + answer.text, replies.finish_reason(answer))
            for index, answer in sorted(self.answers.items())
        ]
        return to_json(self.heading | {"choices": choices} | self.totals())

    def opening(self) -> bytes:
        choices = range(self.question.choices if self._request.echo else 0)
        return b"".join(self.event(self._choice(index, self._echo(index))) for index in choices)

    def chunk(self, choice: int, event: Piece | Answer) -> bytes:
        self._note(choice, event)
        if isinstance(event, Answer):
            return self.last_event(self._choice(choice, "", replies.finish_reason(event)))
        return self.event(self._choice(choice, event.text)) if event.text or choice in self._logprobs else b""

    def _note(self, choice: int, event: Piece | Answer) -> None:
        if isinstance(event, Answer):
            self.answers[choice] = event
        elif self._request.logprobs is not None:
            token, columns = replies.token_logprob(event), self._logprobs[choice]
            columns["tokens"].append(token["token"])
            columns["token_logprobs"].append(token["logprob"])
            columns["top_logprobs"].append({top["token"]: top["logprob"] for top in (*token["top_logprobs"], token)})
            columns["text_offset"].append(self._lengths[choice])
            self._lengths[choice] += len(token["token"])

    def _echo(self, choice: int) -> str:
        return self._request.prompt[choice // self.question.n] if self._request.echo else ""

    def _choice(self, index: int, text: str, finish: str | None = None) -> dict[str, Any]:
        return {"index": index, "text": text, "logprobs": self._logprobs.pop(index, None), "finish_reason": finish}
