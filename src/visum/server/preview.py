"""A file as the model sees it, for the page: upright, in sRGB, and in a format that browsers draw."""

import asyncio
import math
from typing import Any

from PIL import Image
from pydantic_core import to_json
from starlette.responses import Response

from visum.documents.review import data_url
from visum.errors import ImageError
from visum.media.files import HEAD_BYTES, medium_of
from visum.media.pixels import Pixels
from visum.server import settings as limits
from visum.server.errors import blaming
from visum.server.pictures import Attachment, Attachments, content_of
from visum.server.requests import File
from visum.server.settings import Settings
from visum.server.slots import Threads
from visum.server.tickets import Ticket
from visum.server.validation import Strict


class PreviewRequest(Strict):
    file: File


async def preview(settings: Settings, request: File, ticket: Ticket, threads: Threads) -> Response:
    """The first of the chosen pages, or a video's first frame."""
    attachments = Attachments()
    file = attachments.add_file(request, "file")
    deadline = asyncio.get_running_loop().time() + limits.DOWNLOAD_SECONDS
    with blaming(file.param):
        file.content = await content_of(file.url.strip(), file.name, settings, ticket, deadline)
    draw = _first_frame if medium_of(file.content[:HEAD_BYTES])[0] == "video" else _first_page
    ticket.callback(attachments.abandon)
    return Response(await threads.run(lambda: to_json(draw(attachments, file))), media_type="application/json")


def _first_page(attachments: Attachments, file: Attachment) -> dict[str, Any]:
    with attachments.opened(file) as document:
        chosen = list(document.select(file.pages))
        kind = "document" if document.paged else "picture"
        facts = {"kind": kind, "page_count": document.page_count, "chosen": chosen}
        try:
            with attachments.room_for(math.prod(document.size(chosen[0], file.dpi))):
                return facts | _drawn(document.render(chosen[0], file.dpi))
        except ImageError:
            if document.page_count == 1:
                raise
            return facts  # with no picture, as the other pages may be sound


def _first_frame(attachments: Attachments, file: Attachment) -> dict[str, Any]:
    with blaming(file.param):
        clip = attachments.clip_of(file)
        with attachments.room_for(math.prod(clip.timeline.size)):
            (frame,) = clip.frames([0])
            return {"kind": "video", "seconds": clip.timeline.seconds} | _drawn(frame)


def _drawn(pixels: Pixels) -> dict[str, Any]:
    """The size is the whole picture's, which boxes are measured in. The image may be smaller."""
    return {"width": pixels.shape[1], "height": pixels.shape[0], "image": data_url(Image.fromarray(pixels))}
