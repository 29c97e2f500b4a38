"""A probability for each label."""

from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import Field
from pydantic_core import to_json
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from visum.api.choosing import CHOOSING_OPTIONS, Choosing, start_choosing
from visum.engine.labels import MOST_LABELS, check_labels
from visum.engine.options import Options
from visum.engine.results import Choice
from visum.server import replies
from visum.server.errors import Refusal, blaming, stopping
from visum.server.job import Errand
from visum.server.pictures import Attachments
from visum.server.protocols.chat_messages import ChatMessage, read_turns
from visum.server.protocols.chat_request import ChatRequest
from visum.server.question import Question
from visum.server.requests import MOST_MESSAGES, Generation
from visum.server.served import Served
from visum.server.service import Service
from visum.server.tickets import Ticket
from visum.server.validation import Many, Strict

_NEUTRAL = {"stream": False, "n": 1, "think": False, "logprobs": False, "reasoning_effort": "none"}
_NEUTRAL |= {"enable_thinking": False, "thinking": {"type": "disabled"}, "reasoning": {"effort": "none"}}


class ChooseRequest(Strict):
    model: str | None = Field(None, description="A name from /v1/models. A server with only -m answers to any")
    messages: Many[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    choices: Many[str] = Field(max_length=MOST_LABELS)
    image_max_tokens: int | None = None
    cache_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def question(self) -> Question:
        others = dict(self.model_extra or {})
        for name in ChatRequest.model_fields:
            if others.pop(name, None) not in (None, _NEUTRAL.get(name)):
                raise Refusal(400, f"choosing writes no answer, so {name} has no meaning. Leave it out.", name)
        shared = {name: getattr(self, name) for name in type(self).model_fields if name in Generation.model_fields}
        attachments = Attachments()
        return Question(
            generation=Generation.model_validate(shared | others | {"think": False}),
            prompts=[read_turns(self.messages, attachments)],
            attachments=attachments,
        )


class ChoiceUsage(TypedDict):
    prompt_tokens: int
    prompt_tokens_details: replies.PromptDetails


class Chosen(TypedDict):
    model: str
    best: str
    probabilities: dict[str, float]
    coverage: float
    usage: ChoiceUsage


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/choose", response_model=Chosen)
    async def choose(body: ChooseRequest, request: Request) -> Response:
        """How likely the answer to a conversation is to begin with each label."""
        ticket: Ticket = request.state.ticket
        with blaming("choices"):
            check_labels(body.choices)
        question = body.question()
        served = await service.use(body.model, ticket)
        options = await served.options(question.generation)
        await question.attachments.gather(service.settings, ticket)
        chooser = _Chooser(served, question, body.choices, options)

        def run() -> bytes:
            choice = chooser.result()
            service.metrics.count(choice)
            ticket.record.prompt_tokens, ticket.record.cached_tokens = len(choice.prompt_ids), choice.cached_tokens
            return to_json(_reply(served.name, choice))

        job = service.submit(ticket, Errand(run, chooser.abandon))
        return Response(await job.read_all(), media_type="application/json")


class _Chooser:
    def __init__(self, served: Served, question: Question, labels: list[str], options: Options) -> None:
        self._model, self._question, self._labels = served.model, question, labels
        # The server's other defaults are for chats.
        self._options: dict[str, Any] = {name: options.get(name) for name in CHOOSING_OPTIONS if name != "think"}
        self._choosing: Choosing | None = None
        self._abandoned = False

    def result(self) -> Choice:
        with self._question.attachments.decoded(), blaming(None):
            messages = self._question.messages(self._model)
            self._choosing = start_choosing(self._model, messages, choices=self._labels, **self._options)
            del messages  # they hold the full-size pixels
        with self._choosing:
            if self._abandoned:
                raise stopping()
            return self._choosing.result()

    def abandon(self) -> None:
        self._abandoned = True
        self._question.attachments.abandon()
        if self._choosing:
            self._choosing.close()


def _reply(model: str, choice: Choice) -> Chosen:
    details: replies.PromptDetails = {"cached_tokens": choice.cached_tokens, "image_tokens": choice.image_tokens}
    return {
        "model": model,
        "best": choice.best,
        "probabilities": choice.probabilities,
        "coverage": choice.coverage,
        "usage": {"prompt_tokens": len(choice.prompt_ids), "prompt_tokens_details": details},
    }
