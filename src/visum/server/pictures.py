"""A request's pictures and videos: gathered as files before it queues, and decoded once it has a slot."""

import asyncio
import io
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from visum.errors import ImageError
from visum.media.clip import Clip
from visum.media.data_urls import from_base64
from visum.media.files import detect_format
from visum.media.pages import DEFAULT_DPI, Document, PageRanges, check_dpi, parse_pages
from visum.media.pixels import Pixels
from visum.media.video import Video, open_video
from visum.media.words import TextLayer
from visum.preprocessing.plan import LowDetail
from visum.server import settings as limits
from visum.server.budget import PixelBudget
from visum.server.download import download
from visum.server.errors import Refusal, blaming, stopping
from visum.server.requests import File
from visum.server.settings import Settings
from visum.server.tickets import Ticket

_BUDGET = PixelBudget()
_LONGEST_PATH = 16_384  # with its escapes


@dataclass(eq=False)
class Attachment:
    name: str  # in messages
    param: str
    url: str
    paged: bool = False  # whether it may have pages
    pages: PageRanges | None = None
    dpi: float = DEFAULT_DPI
    low_detail: bool = False
    video: Video | None = None  # its source is open inside `Attachments.decoded`
    content: bytes = b""
    pixels: list[Pixels] = field(default_factory=list)  # inside `Attachments.decoded`

    def content_parts(self) -> Sequence[Any]:
        """Inside `Attachments.decoded`: what stands for it in a Message."""
        if self.video:
            return [self.video]
        return [LowDetail(page) for page in self.pixels] if self.low_detail else self.pixels


class Attachments(list[Attachment]):
    def __init__(self) -> None:
        super().__init__()
        self._abandoned = threading.Event()
        self._reading: Document | None = None
        self._clips: list[Clip] = []
        self._deadline = 0.0
        self._chosen: dict[Attachment, list[int]] = {}  # each one's pages

    def add_image(self, url: str, param: str, detail: str | None = None) -> Attachment:
        number = 1 + sum(not (attachment.paged or attachment.video) for attachment in self)
        name = "the image" if param == "image" else f"image {number} ({param})"
        return self._add(Attachment(name, param, url, low_detail=detail == "low"))

    def add_file(self, file: File, param: str) -> Attachment:
        with blaming(f"{param}.file.pages"):
            pages = None if file.pages is None else parse_pages(file.pages)
        with blaming(f"{param}.file.dpi"):
            check_dpi(dpi := DEFAULT_DPI if file.dpi is None else file.dpi)
        name = f"{(file.filename or 'the file')[:200]} ({param})"
        return self._add(Attachment(name, param, file.file_data, True, pages, dpi, file.detail == "low"))

    def add_video(self, url: str, param: str, **settings: Any) -> Attachment:
        with blaming(f"{param}.video_url"):
            video = Video(b"", **settings)
        number = 1 + sum(attachment.video is not None for attachment in self)
        return self._add(Attachment(f"video {number} ({param})", param, url, video=video))

    def _add(self, attachment: Attachment) -> Attachment:
        if len(self) == limits.MOST_PICTURES:
            raise _too_many(attachment)
        self.append(attachment)
        return attachment

    async def gather(self, settings: Settings, ticket: Ticket) -> None:
        deadline = asyncio.get_running_loop().time() + limits.DOWNLOAD_SECONDS
        for attachment in self:
            with blaming(attachment.param):
                attachment.content = await content_of(
                    attachment.url.strip(), attachment.name, settings, ticket, deadline
                )
                if not attachment.video:
                    detect_format(io.BytesIO(attachment.content), attachment.name)

    def abandon(self) -> None:
        """From any thread. A PDF's page or a video ends at once, and any other picture is the last."""
        self._abandoned.set()
        if document := self._reading:
            document.abort()
        for clip in self._clips:
            clip.abort()

    @contextmanager
    def decoded(self) -> Iterator[None]:
        self._deadline = time.monotonic() + limits.DECODE_SECONDS
        self._chosen, pixels = self._measure()
        measured = time.monotonic()
        with self.room_for(pixels):
            self._deadline += time.monotonic() - measured  # the wait is not this request's fault
            try:
                for attachment, pages in self._chosen.items():
                    with self.opened(attachment) as document:
                        for page in self._in_time(pages, attachment):
                            attachment.pixels.append(document.render(page, attachment.dpi))
                self._check_wanted()
                with self._clips_in_time():  # the model chooses their frames, and so they are decoded in here
                    yield
            finally:
                for attachment in self:
                    attachment.pixels = []

    def room_for(self, pixels: int) -> AbstractContextManager[None]:
        return _BUDGET.reserved(pixels, self._check_wanted)

    def text_layers(self) -> list[TextLayer]:
        """Inside `decoded`: the words of each page of the files, for as long as the time for decoding lasts."""
        layers = []
        for attachment in filter(lambda attachment: attachment.paged, self):
            with suppress(Refusal), self.opened(attachment) as document:
                for page in self._in_time(self._chosen[attachment], attachment):
                    layers.append(document.words(page))
        self._check_wanted()
        return layers

    def _measure(self) -> tuple[dict[Attachment, list[int]], int]:
        """Each one's pages, and the pixels of them all, before any is decoded."""
        chosen: dict[Attachment, list[int]] = {}
        pixels = 0
        for attachment in self:
            if attachment.video:
                attachment.video, clip = self._open_video(attachment, attachment.video)
                pixels += math.prod(clip.timeline.size)  # one frame is at full size at a time
                continue
            with self.opened(attachment) as document:
                if document.paged and not attachment.paged:
                    remedy = "Give a `page`" if attachment.param == "image" else "Send it as a chat's `file` part"
                    raise ImageError(f"{attachment.name} is a document with pages. {remedy}.")
                room = limits.MOST_PICTURES - sum(map(len, chosen.values()))
                chosen[attachment] = pages = list(islice(document.select(attachment.pages), room + 1))
                if len(pages) > room:
                    raise _too_many(attachment)
                for page in self._in_time(pages, attachment):
                    pixels += math.prod(document.size(page, attachment.dpi))
                if pixels > limits.MOST_PIXELS:
                    limit = f"{limits.MOST_PIXELS / 1e6:g} megapixels"
                    raise ImageError(f"{attachment.name} takes the request past {limit}. Send smaller pictures.")
        return chosen, pixels

    @contextmanager
    def opened(self, attachment: Attachment) -> Iterator[Document]:
        self._check_wanted()
        try:
            with blaming(attachment.param), Document(attachment.content, attachment.name) as self._reading:
                yield self._reading
        finally:
            self._reading = None

    def clip_of(self, attachment: Attachment) -> Clip:
        self._clips.append(clip := Clip(attachment.content, attachment.name))
        self._check_wanted()
        return clip

    def _open_video(self, attachment: Attachment, video: Video) -> tuple[Video, Clip]:
        with blaming(attachment.param):
            clip = self.clip_of(attachment)
            with self._clips_in_time():
                return open_video(replace(video, source=clip))

    @contextmanager
    def _clips_in_time(self) -> Iterator[None]:
        def abort() -> None:
            for clip in self._clips:
                clip.abort(f"takes the request past {limits.DECODE_SECONDS} s of decoding. Send a shorter part.")

        timer = threading.Timer(self._deadline - time.monotonic(), abort)
        if self._clips:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _in_time(self, pages: list[int], attachment: Attachment) -> Iterator[int]:
        for page in pages:
            self._check_wanted()
            if time.monotonic() > self._deadline:
                limit = f"{limits.DECODE_SECONDS} s of decoding"
                raise ImageError(f"{attachment.name} takes the request past {limit}. Send fewer pages at once.")
            yield page

    def _check_wanted(self) -> None:
        if self._abandoned.is_set():
            raise stopping()


def _too_many(attachment: Attachment) -> Refusal:
    limit = f"the limit of {limits.MOST_PICTURES} pictures or pages"
    return Refusal(400, f"{attachment.name} takes the request past {limit}. Send fewer.", attachment.param)


async def content_of(url: str, name: str, settings: Settings, ticket: Ticket, deadline: float) -> bytes:
    start = url[:8].lower()
    if start.startswith(("http://", "https://")):
        if not settings.media_urls:
            raise ImageError(f"{name} is a web address. Send a data URL, or start the server with --media-urls.")
        try:
            async with asyncio.timeout_at(deadline):
                return await download(url, name, ticket.charge)
        except TimeoutError:
            raise ImageError(f"{name} took over {limits.DOWNLOAD_SECONDS} s to download. Send a data URL.") from None
    if start.startswith("file://"):
        if settings.media_path is None:
            raise ImageError(f"{name} is a file:// address. Send a data URL, or start the server with --media-path.")
        return await _read_file(settings.media_path, url[len("file://") :], name, ticket)
    if start.startswith("data:"):
        header, _, url = url.partition(",")
        if not header.lower().endswith("base64"):
            raise ImageError(f"{name} is a data URL without base64. Write it as data:image/png;base64,...")
    try:
        return await asyncio.to_thread(from_base64, url)
    except ValueError:
        raise ImageError(f"{name} is not valid base64. Write it as data:image/png;base64,...") from None


async def _read_file(root: Path, given: str, name: str, ticket: Ticket) -> bytes:
    """One message for every failure, which thus says nothing of what exists outside the folder."""
    try:
        path = (root / unquote(given[:_LONGEST_PATH])).resolve()
        if len(given) <= _LONGEST_PATH and path.is_relative_to(root.resolve()) and path.is_file():
            with path.open("rb") as file:
                ticket.charge(size := path.stat().st_size)
                return await asyncio.to_thread(file.read, size)
    except (OSError, ValueError, RuntimeError):
        pass
    raise ImageError(f"{name} is not a readable file under --media-path. Check its path.")
