"""Chat completions."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from pydantic_core import to_json

import visum
from visum.api.stream import Stream
from visum.engine.messages import Message
from visum.engine.options import Options
from visum.engine.results import Answer, Piece
from visum.server import replies
from visum.server import settings as limits
from visum.server.errors import Refusal, blaming
from visum.server.guard import Ticket
from visum.server.options import constraint_field, for_choice, read_options
from visum.server.pictures import Attachment, Attachments
from visum.server.requests import ChatMessage, ChatRequest, FilePart, ImagePart, TextPart
from visum.server.service import Event, Job, Service
from visum.server.trial import try_constraint

Turn = tuple[Any, list[str | Attachment]]  # a role and its parts


async def submit_chat(service: Service, request: ChatRequest, ticket: Ticket, *, count_only: bool = False) -> Job:
    """Returns once the prompt and its pictures are known to be good."""
    settings, choices = service.settings, 1 if count_only else request.n or 1
    if choices > settings.parallel:
        raise Refusal(400, f"n is {choices}, and the server has {settings.parallel} slots. Ask for fewer.", "n")
    options = read_options(request, settings.defaults) | (Options(max_tokens=0) if count_only else {})
    attachments = Attachments()
    turns = [_turn(request.messages, index, attachments) for index in range(len(request.messages))]
    await attachments.gather(settings, ticket)

    def open_streams() -> list[Stream]:
        if field := constraint_field(request):
            with blaming(field):
                try_constraint(options, limits.COMPILE_SECONDS)
        with attachments.decoded():
            prompt = [Message(role, [item for part in parts for item in _items(part)]) for role, parts in turns]
            cached = request.cache_prompt is not False
            return [service.open(prompt, for_choice(options, index), cached=cached) for index in range(choices)]

    job = service.submit(ticket, open_streams, live=bool(request.stream))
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
    if role == "assistant" and index < len(messages) - 1:
        # A template writes its own space before an earlier answer, where the model wrote one too.
        parts = [part.removeprefix(" ") if isinstance(part, str) else part for part in parts]
    return "system" if role == "developer" else role, parts


def _items(part: str | Attachment) -> Sequence[Any]:
    return [part] if isinstance(part, str) else part.pixels


def _heading(service: Service, kind: str) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": service.name,
        "system_fingerprint": f"visum-{visum.__version__}",
    }


def completion(service: Service, request: ChatRequest, events: Sequence[Event]) -> dict[str, Any]:
    finished = {index: event for index, event in events if isinstance(event, Answer)}
    answers = [finished[index] for index in range(len(finished))]
    choices: list[replies.Choice] = []
    for index, answer in enumerate(answers):
        pieces = [event for choice, event in events if choice == index and isinstance(event, Piece)]
        choices.append(
            {
                "index": index,
                "message": {"role": "assistant", "content": answer.text},
                "logprobs": replies.logprobs(pieces) if request.logprobs else None,
                "finish_reason": replies.finish_reason(answer),
            }
        )
    totals = {"usage": replies.usage(answers), "timings": replies.timings(answers[0])}
    return _heading(service, "chat.completion") | {"choices": choices} | totals


async def server_events(service: Service, request: ChatRequest, job: Job) -> AsyncIterator[bytes]:
    heading, choices = _heading(service, "chat.completion.chunk"), request.n or 1
    with_usage = request.stream_options and request.stream_options.include_usage
    answers: dict[int, Answer] = {}

    def chunk(index: int, delta: dict[str, Any], finish: str | None = None, logprobs: Any = None, **more: Any) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
        return _event(heading | {"choices": [choice]} | more)

    def describe(index: int, event: Piece | Answer) -> bytes:
        if isinstance(event, Piece):
            logprobs = replies.logprobs([event]) if request.logprobs else None
            return chunk(index, {"content": event.text}, None, logprobs) if event.text or logprobs else b""
        answers[index] = event
        if len(answers) < choices:
            return chunk(index, {}, replies.finish_reason(event))
        timings = replies.timings(answers[0])
        if not with_usage:
            return chunk(index, {}, replies.finish_reason(event), timings=timings)
        totals = {"choices": [], "usage": replies.usage(list(answers.values())), "timings": timings}
        return chunk(index, {}, replies.finish_reason(event)) + _event(heading | totals)

    yield b"".join(chunk(index, {"role": "assistant", "content": None}) for index in range(choices))
    while True:
        try:
            async with asyncio.timeout(limits.KEEP_ALIVE_SECONDS):
                events = await job.read()
        except TimeoutError:
            yield b":\n\n"
            continue
        except Refusal as refusal:
            yield _event(refusal.body)
            return
        if events is None:
            yield b"data: [DONE]\n\n"
            return
        if text := b"".join(describe(*event) for event in events):
            yield text
        await asyncio.sleep(0)  # a backlog of events must not keep the loop from noticing a disconnect


def _event(data: dict[str, Any]) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"
