"""Chat completions."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from visum.api.model import Model
from visum.api.stream import Stream
from visum.documents.drafts import page_draft
from visum.engine.messages import Message
from visum.engine.options import with_draft
from visum.engine.results import Answer, Piece
from visum.server import settings as limits
from visum.server.completions import StreamedReply, WholeReply
from visum.server.errors import Refusal, blaming
from visum.server.job import Job, Work
from visum.server.options import constraint_field, for_choice
from visum.server.pictures import Attachment, Attachments
from visum.server.requests import ChatMessage, ChatRequest, FilePart, ImagePart, TextPart
from visum.server.served import Served
from visum.server.service import Service
from visum.server.tickets import Ticket
from visum.server.trial import try_constraint

Turn = tuple[Any, list[str | Attachment], str]  # a role, its parts, and an assistant's reasoning


async def answer_chat(service: Service, request: ChatRequest, ticket: Ticket) -> Response:
    choices, slots = request.n or 1, service.settings.parallel
    if choices > slots:
        raise Refusal(400, f"n is {choices}, and the server has {slots} slots. Ask for fewer.", "n")
    served = await service.use(request.model, ticket)
    if not request.stream:
        job = await _submit(service, served, request, ticket, WholeReply(request, served.name).describe, choices)
        return Response(await job.read_all(), media_type="application/json")
    reply = StreamedReply(request, served.name)
    job = await _submit(service, served, request, ticket, reply.describe, choices)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(reply.events(job), media_type="text/event-stream", headers=headers)


async def count_tokens(service: Service, request: ChatRequest, ticket: Ticket) -> Response:
    def describe(_choice: int, answer: Piece | Answer) -> bytes:
        assert isinstance(answer, Answer)
        return to_json({"object": "response.input_tokens", "input_tokens": len(answer.prompt_ids)})

    served = await service.use(request.model, ticket)
    job = await _submit(service, served, request.model_copy(update={"max_tokens": 0}), ticket, describe, 1)
    return Response(await job.read_all(), media_type="application/json")


async def _submit(
    service: Service,
    served: Served,
    request: ChatRequest,
    ticket: Ticket,
    describe: Callable[[int, Piece | Answer], bytes],
    choices: int,
) -> Job:
    """Returns once the prompt and its pictures are known to be good."""
    options, attachments = await served.options(request), Attachments()
    turns = [_turn(request.messages, index, attachments) for index in range(len(request.messages))]
    await attachments.gather(service.settings, ticket)

    def open_streams(indices: range) -> list[Stream]:
        if field := constraint_field(request):
            with blaming(field):
                try_constraint(options, limits.COMPILE_SECONDS)
        with attachments.decoded():
            prompt = [_earlier(served.model, turn) for turn in turns[:-1]] + [_message(turns[-1])]
            cached = request.cache_prompt is not False
            drafting = with_draft(options, page_draft(options, attachments.text_layers))
            return [served.open(prompt, for_choice(drafting, index), cached=cached) for index in indices]

    job = service.submit(ticket, Work(open_streams, describe, attachments.abandon, choices))
    await job.read()
    return job


def _turn(messages: Sequence[ChatMessage], index: int, attachments: Attachments) -> Turn:
    role = messages[index].role
    stretches: list[list[str] | Attachment] = []
    for number, part in enumerate(messages[index].content):
        param = f"messages[{index}].content[{number}]"
        if role != "user" and not isinstance(part, TextPart):
            raise Refusal(400, f"{param} is a picture with the role {role}. Move it to a user message.", param)
        if isinstance(part, ImagePart):
            stretches.append(attachments.add_image(part.image_url.url, param))
        elif isinstance(part, FilePart):
            stretches.append(attachments.add_file(part.file, param))
        elif stretches and isinstance(stretches[-1], list):
            stretches[-1].append(part.text)
        else:
            stretches.append([part.text])
    parts = ["\n".join(stretch) if isinstance(stretch, list) else stretch for stretch in stretches]
    reasoning = messages[index].reasoning_content if role == "assistant" else None
    return "system" if role == "developer" else role, parts, reasoning or ""


def _message(turn: Turn) -> Message:
    role, parts, reasoning = turn
    content = [item for part in parts for item in ([part] if isinstance(part, str) else part.pixels)]
    return Message(role, content, reasoning)


def _earlier(model: Model, turn: Turn) -> Message:
    """An answer that has come back is spelt as the model wrote it, so that the prefix cache knows it."""
    match turn:
        case "assistant", [str(answer)], reasoning:
            return model.as_message(answer, reasoning)
    return _message(turn)
