"""Documents, read by the model's recipe. Each page queues for a slot of its own, so a long one shuts nobody out."""

import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NotRequired, cast

from fastapi import FastAPI, Request
from PIL import Image
from pydantic import Field
from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from visum.api.reading import Reading
from visum.api.runner import Pending, Result, Runner
from visum.documents.pages import Page
from visum.documents.reader import PageReader
from visum.documents.recipes import DOCLING, choose_recipe
from visum.documents.regions import RegionRecipe
from visum.documents.review import data_url
from visum.engine.options import Options
from visum.engine.results import Answer
from visum.errors import ImageError, RequestError
from visum.media.pages import Document
from visum.server import replies
from visum.server.answering import STREAM_HEADERS, next_output, server_event
from visum.server.errors import Refusal, blaming
from visum.server.job import Errand, Job
from visum.server.metrics import Metrics
from visum.server.pictures import Attachments
from visum.server.requests import File, Generation
from visum.server.served import Served
from visum.server.service import Service
from visum.server.tickets import Record, Ticket

_FOR_CHATS = ("schema", "grammar", "special", "think")  # among the server's defaults


class ReadRequest(Generation):
    file: File
    recipe: str | None = Field(None, max_length=100, description="By default the model's own")
    previews: bool | None = Field(None, description="Give each page's picture as `image`")
    stream: bool | None = None


class ReadBlock(TypedDict):
    kind: str
    text: str
    box: tuple[int, int, int, int] | None
    level: NotRequired[int]
    marker: NotRequired[str]
    cells: NotRequired[list[dict[str, str | int]]]


class ReadPage(TypedDict):
    page: int
    width: int | None
    height: int | None
    markdown: str
    blocks: list[ReadBlock]
    problem: str | None
    attempts: int
    image: NotRequired[str]


class ReadDocument(TypedDict):
    model: str
    pages: list[ReadPage]


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/read", response_model=ReadDocument, responses=replies.STREAMED)
    async def read(body: ReadRequest, request: Request) -> Response:
        """A document's pages as Markdown and blocks. With `stream`, each page is a server-sent event."""
        ticket: Ticket = request.state.ticket
        served = await service.use(body.model, ticket)
        pages = _Pages(service, served, body, ticket)
        await pages.begin()
        if body.stream:
            return StreamingResponse(_events(pages), media_type="text/event-stream", headers=STREAM_HEADERS)
        texts = []
        for job in pages.jobs():
            texts.append(await job.read_all())
            ticket.hold(len(texts[-1]))
        whole = b'{"model":%b,"pages":[%b]}' % (to_json(served.name), b",".join(texts))
        return Response(whole, media_type="application/json")


async def _events(pages: "_Pages") -> AsyncIterator[bytes]:
    try:
        for job in pages.jobs():
            while (page := await next_output(job)) is not None:
                yield b"data: %b\n\n" % page if page else b":\n\n"
    except Refusal as refusal:
        yield server_event(refusal.body)
    else:
        yield b"data: [DONE]\n\n"


class _CountingRunner(Runner):
    def __init__(self, metrics: Metrics, record: Record) -> None:
        super().__init__()
        self._metrics, self._record = metrics, record

    def answer(self, start: Callable[[], Pending[Result]]) -> Result:
        answer = super().answer(start)
        assert isinstance(answer, Answer)  # a reader makes no choices
        self._metrics.count(answer)
        self._record.prompt_tokens += len(answer.prompt_ids)
        self._record.cached_tokens += answer.cached_tokens
        self._record.completion_tokens += len(answer.output_ids)
        return answer


class _Pages:
    _reader: PageReader
    _numbers: list[int]

    def __init__(self, service: Service, served: Served, request: ReadRequest, ticket: Ticket) -> None:
        self._service, self._served, self._request, self._ticket = service, served, request, ticket
        self._attachments, self._runner = Attachments(), _CountingRunner(service.metrics, ticket.record)
        self._file = self._attachments.add_file(request.file, "file")
        self._document: Document | None = None

    async def begin(self) -> None:
        """Returns once the file, the choice of pages and the options are known to be good."""
        served, request = self._served, self._request
        with blaming("recipe"):
            recipe = choose_recipe(served.model, request.recipe)
        if isinstance(recipe, RegionRecipe) and not DOCLING.suits(served.model):
            cause = "reads a page region by region, and needs a second model to find them, which a request cannot load"
            raise Refusal(400, f"{served.name} {cause}. Choose another model. Or use `visum read`.", "model")
        if self._file.low_detail:
            raise Refusal(400, "a recipe sets a page's detail. Use dpi or image_max_tokens.", "file.detail")
        defaults = {name: value for name, value in served.defaults.items() if name not in _FOR_CHATS}
        options = await replace(served, defaults=cast(Options, defaults)).options(request)
        options |= Options(cache_prompt=request.cache_prompt is not False)
        await self._attachments.gather(self._service.settings, self._ticket)
        await self._submit(partial(self._open, options)).read_all()

    def jobs(self) -> Iterator[Job]:
        """One for each page, in order. They leave a slot for others, and keep ahead of the client by no more."""
        upcoming = (self._submit(partial(self._read, number)) for number in self._numbers)
        ahead = deque(islice(upcoming, max(self._service.settings.parallel - 1, 1)))
        while ahead:
            yield ahead.popleft()
            ahead.extend(islice(upcoming, 1))

    def _submit(self, run: Callable[[], bytes]) -> Job:
        return self._service.submit(self._ticket, Errand(run, self._abandon))

    def _abandon(self) -> None:
        self._attachments.abandon()
        self._runner.stop()
        if self._document:
            self._document.abort()

    def _open(self, options: Options) -> bytes:
        with blaming("file"):
            self._document = Document(self._file.content, (self._request.file.filename or "the file")[:200])
            self._numbers = list(self._document.select(self._file.pages))
        with blaming(None):
            reading = Reading(self._request.recipe, self._request.file.dpi, options)
            self._reader = reading.begin(self._served.model)(self._runner)
        return b""

    def _read(self, number: int) -> bytes:
        """A page that cannot be drawn has a problem, and the others are still read."""
        document, dpi, picture = self._document, self._reader.dpi, {}
        assert document
        try:
            with self._attachments.room_for(math.prod(document.size(number, dpi))):
                if self._request.previews:
                    picture = {"image": data_url(Image.fromarray(document.render(number, dpi)))}
                page = self._reader.read(lambda: document, number)
        except (ImageError, RequestError) as error:
            page = Page(document.name, number, problem=str(error))
        fields = page.as_json() | picture
        return to_json({key: fields[key] for key in ReadPage.__annotations__ if key in fields})
