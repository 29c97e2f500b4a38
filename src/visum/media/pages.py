"""Read PDFs, multi-page TIFFs and plain pictures page by page."""

import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import Self

from visum.errors import ImageError, RequestError
from visum.media.files import FileSource, detect_format, display_name, open_file
from visum.media.images import read_stream
from visum.media.pixels import Pixels

DEFAULT_DPI = 144.0
MAX_DPI = 2400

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


def check_dpi(dpi: float) -> None:
    if isinstance(dpi, bool) or not isinstance(dpi, Real) or not 1 <= float(dpi) <= MAX_DPI:
        raise RequestError(f"dpi is {dpi!r}. Give a number from 1 to {MAX_DPI}; the default is {DEFAULT_DPI:g}.")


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


class Document:
    """An open PDF, TIFF or plain picture; the last has one page and is not `paged`. Pages count from 1."""

    def __init__(self, source: FileSource, name: str | None = None) -> None:
        self.name = display_name(source, name)
        self._lock = threading.Lock()  # the pages share one file position
        self._draw: Callable[[int, float, str], Pixels]
        self._text: Callable[[int, str], str] = lambda _index, _name: ""
        with ExitStack() as resources:
            stream = resources.enter_context(open_file(source, self.name))
            self.format = detect_format(stream, self.name)
            if self.format == "PDF":
                from visum.media.pdf import PdfPages

                pdf = PdfPages(stream, self.name)
                resources.callback(pdf.close)
                self.page_count, self._draw, self._text = pdf.count, pdf.render, pdf.text_layer
            elif self.format == "TIFF":
                from visum.media.tiff import TiffPages

                tiff = TiffPages(stream, self.name)
                self.page_count, self._draw = tiff.count, lambda index, _dpi, name: tiff.read(index, name)
            else:
                self.page_count, self._draw = 1, lambda _index, _dpi, name: read_stream(stream, name)
            self.paged = self.format == "PDF" or self.page_count > 1
            # A document that is dropped unclosed must also reach PDFium only under its lock.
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
            return self._draw(page - 1, float(dpi), name)

    def text_layer(self, page: int) -> str:
        """The text that a PDF page holds as characters, in the file's own order. Empty for a scan or a picture."""
        with self._reading(page) as name:
            return self._text(page - 1, name)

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

    `pages` chooses some, as in "1-3,7,10-". `dpi` is the resolution of PDF pages. Any other picture is one page.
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
