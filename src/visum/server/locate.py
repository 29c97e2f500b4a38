"""Boxes and points."""

from pydantic_core import to_json
from starlette.responses import Response

from visum.api.grounding import read_findings, task_prompt
from visum.api.stream import Stream
from visum.engine.results import Answer, Piece
from visum.media.images import ImageSource
from visum.server import replies
from visum.server.errors import Refusal, blaming
from visum.server.job import Work
from visum.server.pictures import Attachments
from visum.server.requests import LocateRequest
from visum.server.service import Service
from visum.server.tickets import Ticket


async def locate(service: Service, request: LocateRequest, ticket: Ticket) -> Response:
    if not service.model.locates:
        raise Refusal(400, f"{service.name} is a {service.model.family} model and gives no boxes. Use LocateAnything.")
    with blaming("phrases"):
        prompt = task_prompt(request.task, request.phrases)
    options = await service.options(request)
    attachments = Attachments()
    image = attachments.add_image(request.image, "image")
    await attachments.gather(service.settings, ticket)
    width = height = 0

    def open_stream(_choices: range) -> list[Stream]:
        nonlocal width, height
        with attachments.decoded():
            height, width, _ = image.pixels[0].shape
            parts: list[ImageSource] = [image.pixels[0], prompt]
            return [service.open(parts, options, cached=request.cache_prompt is not False)]

    def describe(_choice: int, answer: Piece | Answer) -> bytes:
        if isinstance(answer, Piece):
            return b""
        findings = read_findings(answer.text, (width, height))
        located = {
            "objects": [finding.as_json() for finding in findings],
            "width": width,
            "height": height,
            "skipped": findings.skipped,
            "finish_reason": replies.finish_reason(answer),
            "usage": replies.usage([answer]),
            "timings": replies.timings(answer),
        }
        return to_json(located)

    job = service.submit(ticket, Work(open_stream, describe, attachments.abandon))
    return Response(await job.read_all(), media_type="application/json")
