"""Boxes and points."""

from typing import Any

from visum.api.grounding import read_findings, task_prompt
from visum.api.stream import Stream
from visum.engine.results import Answer
from visum.media.images import ImageSource
from visum.server import replies
from visum.server.errors import Refusal, blaming
from visum.server.guard import Ticket
from visum.server.options import read_options
from visum.server.pictures import Attachments
from visum.server.requests import LocateRequest
from visum.server.service import Service


async def locate(service: Service, request: LocateRequest, ticket: Ticket) -> dict[str, Any]:
    if not service.model.locates:
        raise Refusal(400, f"{service.name} is a {service.model.family} model and gives no boxes. Use LocateAnything.")
    with blaming("phrases"):
        prompt = task_prompt(request.task, request.phrases)
    options = read_options(request, service.settings.defaults)
    attachments = Attachments()
    image = attachments.add_image(request.image, "image")
    await attachments.gather(service.settings, ticket)
    width = height = 0

    def open_stream() -> list[Stream]:
        nonlocal width, height
        with attachments.decoded():
            height, width, _ = image.pixels[0].shape
            parts: list[ImageSource] = [image.pixels[0], prompt]
            return [service.open(parts, options, cached=request.cache_prompt is not False)]

    _, answer = (await service.submit(ticket, open_stream).read_all())[-1]
    assert isinstance(answer, Answer)
    findings = read_findings(answer.text, (width, height))
    return {
        "objects": [finding.as_json() for finding in findings],
        "width": width,
        "height": height,
        "skipped": findings.skipped,
        "finish_reason": replies.finish_reason(answer),
        "usage": replies.usage([answer]),
        "timings": replies.timings(answer),
    }
