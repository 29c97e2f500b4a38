"""From a question to its reply, whole or streamed, in any protocol."""

import asyncio
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from visum.api.stream import Stream
from visum.documents.drafts import page_draft
from visum.engine.options import with_draft
from visum.engine.results import Answer, Piece
from visum.server import settings as limits
from visum.server.errors import Refusal, blaming
from visum.server.job import Job, Work
from visum.server.options import constraint_field, for_choice
from visum.server.question import Question
from visum.server.served import Served
from visum.server.service import Service
from visum.server.tickets import Ticket
from visum.server.trial import try_constraint, try_tools

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

Describe = Callable[[int, Piece | Answer], bytes]


class Reply(ABC):
    """One request's reply in its protocol. A stream is `opening`, what `chunk` gives, and `closing` or `failure`."""

    stream_type: ClassVar[str] = "text/event-stream"
    closing: ClassVar[bytes] = b""

    @abstractmethod
    def whole(self, choice: int, event: Piece | Answer) -> bytes:
        """Nothing until the last answer, and then the body."""

    @abstractmethod
    def chunk(self, choice: int, event: Piece | Answer) -> bytes: ...

    @abstractmethod
    def failure(self, refusal: Refusal) -> bytes: ...

    def opening(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b":\n\n"


def server_event(data: Mapping[str, Any], *, named: bool = False) -> bytes:
    return (f"event: {data['type']}\n".encode() if named else b"") + b"data: " + to_json(data) + b"\n\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


async def answer(service: Service, question: Question, ticket: Ticket, reply_as: Callable[[str], Reply]) -> Response:
    """`reply_as` is given the model's name."""
    if question.n > (slots := service.settings.parallel):
        raise Refusal(400, f"n is {question.n}, and the server has {slots} slots. Ask for fewer.", "n")
    served = await service.use(question.generation.model, ticket, keep_seconds=question.keep_seconds)
    reply = reply_as(served.name)
    describe: Describe = reply.chunk if question.stream else reply.whole
    opening = reply.opening() if question.stream else b""  # before the job's thread can write a chunk
    job = await _submit(service, served, question, ticket, describe if question.continues else _unspaced(describe))
    if not question.stream:
        return Response(await job.read_all(), media_type="application/json")
    return StreamingResponse(_streamed(opening, reply, job), media_type=reply.stream_type, headers=STREAM_HEADERS)


async def count_tokens(service: Service, question: Question, ticket: Ticket) -> int:
    """Of the prompt, without running the model."""

    def describe(_choice: int, answer: Piece | Answer) -> bytes:
        assert isinstance(answer, Answer)
        return b"%d" % len(answer.prompt_ids)

    served = await service.use(question.generation.model, ticket)
    counting = replace(question, generation=question.generation.model_copy(update={"max_tokens": 0}), n=1)
    job = await _submit(service, served, counting, ticket, describe)
    return int(await job.read_all())


async def _submit(service: Service, served: Served, question: Question, ticket: Ticket, describe: Describe) -> Job:
    """Returns once the prompt and its pictures are known to be good."""
    options = await served.options(question.generation, question.options)
    if question.raw:  # no template runs
        options |= {"think": None, "template_arguments": None, "show_schema": None}
    attachments, cached = question.attachments, question.generation.cache_prompt is not False
    await attachments.gather(service.settings, ticket)

    def open_streams(choices: range) -> list[Stream]:
        if field := constraint_field(question.options):
            with blaming(field):
                try_constraint(options, limits.COMPILE_SECONDS)
        with blaming("tools"):
            try_tools(options, served.model.calls_tools, limits.COMPILE_SECONDS)
        with attachments.decoded():
            drafting = with_draft(options, page_draft(options, attachments.text_layers))
            return [
                served.open(
                    question.messages(served.model, choice),
                    for_choice(drafting, choice % question.n),
                    cached=cached,
                    raw=question.raw,
                )
                for choice in choices
            ]

    job = service.submit(ticket, Work(open_streams, describe, attachments.abandon, question.choices))
    job.when_done(ticket.pin.close)
    await job.read()
    return job


def _unspaced(describe: Describe) -> Describe:
    """The space that many models put before their first word is left out, as in `visum run`."""
    begun: set[int] = set()  # the choices that have some text

    def described(choice: int, event: Piece | Answer) -> bytes:
        if event.text and (isinstance(event, Answer) or choice not in begun):
            begun.add(choice)
            event = replace(event, text=event.text.removeprefix(" "))
        return describe(choice, event)

    return described


async def next_output(job: Job) -> bytes | None:
    """As `Job.read`, but empty after a silence for which a client or a proxy might give up."""
    try:
        async with asyncio.timeout(limits.KEEP_ALIVE_SECONDS):
            return await job.read()
    except TimeoutError:
        return b""


async def _streamed(opening: bytes, reply: Reply, job: Job) -> AsyncIterator[bytes]:
    yield opening
    while True:
        try:
            output = await next_output(job)
        except Refusal as refusal:
            yield reply.failure(refusal)
            return
        if output is None:
            yield reply.closing
            return
        yield output or reply.keep_alive()
        await asyncio.sleep(0)  # a backlog of events must not keep the loop from noticing a disconnect
