"""Read PDFs, multi-page TIFFs and plain pictures page by page."""

import os
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO, Protocol, Self

from visum.errors import ImageError, RequestError
from visum.media.files import FileSource, check_readable, detect_format, display_name, open_file
from visum.media.images import read_size, read_stream
from visum.media.pixels import Pixels
from visum.media.resolution import DEFAULT_DPI as DEFAULT_DPI
from visum.media.resolution import PreferredDpi as PreferredDpi
from visum.media.resolution import check_dpi as check_dpi

if TYPE_CHECKING:
    from visum.media.words import TextLayer

_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:(-)\s*([0-9]{1,18})?\s*)?")


@dataclass(frozen=True)
class PageRanges:
    """Sorted (first, last) page numbers, inclusive and counted from 1. A last of None means the document's end."""

    spans: tuple[tuple[int, int | None], ...]

    def within(self, page_count: int) -> Iterator[int]:
        """The chosen pages of a document of this length, in order and once each."""
        done = 0
        for first, last in self.spans:
            end = min(last or page_count, page_count)
            yield from range(max(first, done + 1), end + 1)
            done = max(done, end)


def parse_pages(text: str) -> PageRanges:
    """Parse a choice of pages such as "1-3,7,10-"."""
    remedy = "Give pages, counted from 1, as text such as 1-3,7,10-"
    if not isinstance(text, str):
        raise RequestError(f"pages is of type {type(text).__name__}. {remedy}")
    spans = []
    for part in text.replace("\N{EN DASH}", "-").split(","):
        match = _RANGE.fullmatch(part)
        if not match:
            raise RequestError(f"pages: {part!r} is not a page number or a range. {remedy}")
        first = int(match[1])
        last = int(match[3]) if match[3] else None if match[2] else first
        if first == 0:
            raise RequestError(f"pages: there is no page 0. {remedy}")
        if last is not None and last < first:
            raise RequestError(f"pages: {part!r} runs backwards. {remedy}")
        spans.append((first, last))
    return PageRanges(tuple(sorted(spans, key=lambda span: span[0])))


def is_paged(source: FileSource) -> bool:
    """Whether the content is a PDF or a TIFF of several pages.

    False for what cannot be read, since reading it says why, and for a pipe, since looking would use it up.
    """
    if isinstance(source, str | os.PathLike) and not os.path.isfile(source):  # noqa: PTH113 (Path's can raise)
        return False
    try:
        with open_file(source, "") as stream:
            file_format = detect_format(stream, "")
            if file_format == "TIFF":
                from visum.media.tiff import TiffPages

                return TiffPages(stream, "").count > 1
            return file_format == "PDF"
    except ImageError:
        return False


class _Pages(Protocol):
    count: int

    def size(self, index: int, dpi: float, name: str) -> tuple[int, int]: ...

    def render(self, index: int, dpi: float, name: str) -> Pixels: ...


@dataclass
class _Picture:
    stream: BinaryIO
    count: int = 1

    def size(self, index: int, dpi: float, name: str) -> tuple[int, int]:
        return read_size(self.stream, name)

    def render(self, index: int, dpi: float, name: str) -> Pixels:
        return read_stream(self.stream, name)


class Document:
    """An open PDF, TIFF or plain picture; the last has one page and is not `paged`. Pages count from 1."""

    def __init__(self, source: FileSource, name: str | None = None) -> None:
        self.name = display_name(source, name)
        self._lock = threading.Lock()  # the pages share one file position
        self._pages: _Pages
        self._pdf = None
        with ExitStack() as resources:
            stream = resources.enter_context(open_file(source, self.name))
            self.format = detect_format(stream, self.name)
            check_readable(self.format, self.name)
            if self.format == "PDF":
                from visum.media.pdf import PdfPages

                self._pages = self._pdf = PdfPages(stream, self.name)
            elif self.format == "TIFF":
                from visum.media.tiff import TiffPages

                self._pages = TiffPages(stream, self.name)
            else:
                self._pages = _Picture(stream)
            self.page_count = self._pages.count
            self.paged = self.format == "PDF" or self.page_count > 1
            self._release = weakref.finalize(self, resources.pop_all().close)

    def select(self, ranges: PageRanges | None = None) -> Iterator[int]:
        """The chosen pages that exist, in order. It is an error if none does."""
        if ranges is None:
            return iter(range(1, self.page_count + 1))
        pages = ranges.within(self.page_count)
        first = next(pages, None)
        if first is None:
            raise self._no_such_page(ranges.spans[0][0])
        return chain([first], pages)

    def render(self, page: int, dpi: float = DEFAULT_DPI) -> Pixels:
        """One page's pixels. `dpi` applies to PDFs; other formats have their own pixels."""
        check_dpi(dpi)
        with self._reading(page) as name:
            return self._pages.render(page - 1, dpi, name)

    def size(self, page: int, dpi: float = DEFAULT_DPI) -> tuple[int, int]:
        """The width and height that `render` gives, from the header alone. A picture's EXIF rotation may swap them."""
        check_dpi(dpi)
        with self._reading(page) as name:
            return self._pages.size(page - 1, dpi, name)

    def text_layer(self, page: int) -> str:
        """The text that a PDF page holds as characters, in the file's own order. Empty for a scan or a picture."""
        with self._reading(page) as name:
            return self._pdf.text_layer(page - 1, name) if self._pdf else ""

    def words(self, page: int) -> "TextLayer":
        """The same text with its places. It only ever serves as a draft, so what cannot be read is left out."""
        from visum.media.words import TextLayer

        with self._reading(page) as name, suppress(ImageError):
            return self._pdf.words(page - 1, name) if self._pdf else TextLayer()
        return TextLayer()

    def abort(self) -> None:
        """From any thread, and at once: makes the drawing of a PDF page, now or later, raise an ImageError."""
        if self._pdf:
            self._pdf.abort()

    def close(self) -> None:
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _reading(self, page: int) -> Iterator[str]:
        """Holds the document, and gives what messages call the page."""
        if not 1 <= page <= self.page_count:
            raise self._no_such_page(page)
        with self._lock:
            if not self._release.alive:
                raise ImageError(f"{self.name} is closed. Open it again.")
            yield f"page {page} of {self.name}" if self.paged else self.name

    def _no_such_page(self, page: int) -> RequestError:
        return RequestError(f"{self.name} has no page {page}. Choose pages from 1 to {self.page_count}.")


def read_pages(source: FileSource, *, pages: str | None = None, dpi: float = DEFAULT_DPI) -> Iterator[Pixels]:
    """The pages of a PDF or TIFF, given as a path or bytes, one at a time as [height, width, 3] RGB arrays.

    `pages` chooses some, as in "1-3,7,10-". `dpi` is the resolution of PDF pages; if it is not given, a huge page
    is drawn smaller. Any other picture is one page.
    Bad options and a file that cannot be opened raise at the call, before the first page is asked for.
    """
    ranges = None if pages is None else parse_pages(pages)
    check_dpi(dpi)
    document = Document(source)
    numbers = document.select(ranges)

    def render_all() -> Iterator[Pixels]:
        with document:
            for number in numbers:
                yield document.render(number, dpi)

    return render_all()
