"""Boxes and points."""

from pydantic_core import to_json
from starlette.responses import Response

from visum.api.grounding import gives_no_boxes
from visum.api.model import plan_search
from visum.api.stream import Stream
from visum.engine.results import Answer, Piece
from visum.grounding.query import check_query
from visum.media.images import ImageSource
from visum.media.pages import PageRanges
from visum.server import replies
from visum.server.errors import Refusal, blaming
from visum.server.job import Work
from visum.server.pictures import Attachments
from visum.server.requests import LocateRequest
from visum.server.service import Service
from visum.server.tickets import Ticket


async def locate(service: Service, request: LocateRequest, ticket: Ticket) -> Response:
    listed = service.find(request.model)
    if not listed.profile.locates:
        raise Refusal(400, gives_no_boxes(listed.name, listed.profile.family))
    with blaming("phrases"):
        query = check_query(request.task, request.phrases)
    served = await service.use(request.model, ticket)
    options = await served.options(request)
    options.pop("think", None)  # the server's --think is for chats
    with blaming(None if query.task in served.model.locate_tasks else "task"):
        search = plan_search(served.model, query, options)
    attachments = Attachments()
    image = attachments.add_image(request.image, "image")
    if request.page:
        image.paged, image.pages = True, PageRanges(((request.page, request.page),))
    await attachments.gather(service.settings, ticket)
    width = height = 0

    def open_stream(_choices: range) -> list[Stream]:
        nonlocal width, height
        with attachments.decoded():
            height, width, _ = image.pixels[0].shape
            parts: list[ImageSource] = [image.pixels[0], search.prompt]
            return [served.open(parts, search.options, cached=request.cache_prompt is not False)]

    def describe(_choice: int, answer: Piece | Answer) -> bytes:
        if isinstance(answer, Piece):
            return b""
        findings = search.findings(answer, (width, height))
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
