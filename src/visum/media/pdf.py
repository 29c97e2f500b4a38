"""The pages of a PDF. PDFium draws them in a worker process, so that no file can stall or end this one."""

import math
import threading
import uuid
import warnings
from typing import Any, BinaryIO

import numpy as np

from visum.errors import ImageError
from visum.media.files import MAX_PAGES, file_size
from visum.media.pixels import MAX_PIXELS, MAX_SIDE, Pixels
from visum.media.resolution import FITTED_PIXELS, PreferredDpi
from visum.media.words import TextLayer, Word
from visum.media.worker import OUT_OF_TIME, Header, Worker, WorkerDied, Workers

# For one page. Its pixels add to both.
MAX_SECONDS = 30
MAX_MEMORY = 2**30
_PIXELS_PER_SECOND = 4_000_000

# PDFium keeps every object it has parsed until the document closes, so it is reopened after this much of it.
_BYTES_PER_OPENING = 32 * 2**20
_PAGES_PER_OPENING = 256

_POINTS_PER_INCH = 72

_WORKERS = Workers("visum.media.pdf_worker")


class PdfPages:
    """For one thread at a time, except for `abort`."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream = stream
        self._file = {"key": uuid.uuid4().hex, "size": file_size(stream), "opening": 0}
        self._worker: Worker | None = None
        self._worker_lock = threading.Lock()
        self._aborted = False
        self._warned: set[str] = set()
        self._pages_read = 0
        found, _ = self._call("inspect", name)
        self.count: int = found["count"]
        self._has_user_units = found["has_user_units"]
        if self.count > MAX_PAGES:
            raise ImageError(f"{name} has {self.count:,} pages, and the limit is {MAX_PAGES:,}. Split it.")
        fitting = _BYTES_PER_OPENING * self.count // file_size(stream)
        self._pages_per_opening = max(1, min(fitting, _PAGES_PER_OPENING))

    def size(self, index: int, dpi: float, name: str) -> tuple[int, int]:
        points = self._call("measure", name, index=index, has_user_units=self._has_user_units)[0]["points"]
        scale = float(dpi) / _POINTS_PER_INCH
        if isinstance(dpi, PreferredDpi) and min(points) > 0:
            scale = min(scale, math.sqrt(FITTED_PIXELS / math.prod(points)), (MAX_SIDE - 1) / max(points))
        width, height = (math.ceil(side * scale) for side in points)
        if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise ImageError(
                f"{name} would be {width}x{height} pixels at {dpi:g} dpi, and the limit is "
                f"{MAX_PIXELS // 10**6} megapixels and {MAX_SIDE:,} a side. Use a lower dpi."
            )
        return width, height

    def render(self, index: int, dpi: float, name: str) -> Pixels:
        self._count_page()
        width, height = self.size(index, dpi, name)
        drawn, content = self._call("draw", name, width * height, index=index, width=width, height=height)
        for flaw in drawn["flaws"]:
            if flaw not in self._warned:  # a font or a logo is missing from every page alike
                self._warned.add(flaw)
                warnings.warn(f"{name} {flaw}", stacklevel=1)
        return np.frombuffer(content, np.uint8).reshape(height, width, 3)

    def text_layer(self, index: int, name: str) -> str:
        self._count_page()
        return str(self._call("read_text", name, index=index)[0]["text"])

    def words(self, index: int, name: str) -> TextLayer:
        self._count_page()
        words, width, height = self._call("read_words", name, index=index)[0]["layer"]
        return TextLayer([Word(*word) for word in words], width, height)

    def abort(self) -> None:
        with self._worker_lock:
            self._aborted = True
            if self._worker:
                self._worker.kill()

    def _count_page(self) -> None:
        self._file["opening"] = self._pages_read // self._pages_per_opening
        self._pages_read += 1

    def _call(self, method: str, name: str, pixels: int = 0, **arguments: Any) -> tuple[Header, bytearray]:
        seconds = MAX_SECONDS + pixels // _PIXELS_PER_SECOND
        limits = seconds, MAX_MEMORY + 3 * pixels
        request = {"file": self._file, "limits": limits, "method": method, "arguments": arguments}
        stopped = ImageError(f"{name} was not read, because its request was stopped. Ask again.")
        try:
            with _WORKERS.borrow(self._file["key"]) as worker:
                self._worker = worker
                try:
                    if self._aborted:
                        raise stopped
                    reply, content = worker.call(request, self._stream)
                finally:
                    with self._worker_lock:
                        self._worker = None
                if self._aborted:  # the worker may be dying, so it must not be lent again
                    raise stopped
        except WorkerDied as death:
            if self._aborted:
                raise stopped from None
            cause = "it needs more memory than a page may take, or crashes PDFium"
            if death.status == OUT_OF_TIME:
                cause = f"it takes over {seconds:g} s"
            raise ImageError(f"{name} cannot be drawn: {cause}. Export it as a picture from a PDF viewer.") from None
        except OSError as error:
            raise ImageError(f"{name} cannot be read ({error}). Remove that cause, and try again.") from error
        if "error" in reply:
            raise ImageError(f"{name} {reply['error']}")
        return reply, content
