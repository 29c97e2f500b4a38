"""The pages of a PDF, drawn by PDFium."""

import math
import threading
from contextlib import closing
from typing import BinaryIO

import numpy as np
import pypdfium2 as pdfium

from visum.errors import ImageError
from visum.media.files import MAX_PAGES, file_size
from visum.media.pixels import MAX_PIXELS, Pixels

# PDFium allows one call at a time in a process. Re-entrant, since the garbage collector may close a document.
_LOCK = threading.RLock()

# PDFium keeps every object it has parsed until the document closes, so it is reopened after this much of it.
_BYTES_PER_OPENING = 32 * 2**20
_PAGES_PER_OPENING = 256

_POINTS_PER_INCH = 72


class PdfPages:
    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream = stream
        self._name = name
        with _LOCK:
            self._open()
            self.count = len(self._pdf)
            try:
                self._check()
            except ImageError:
                self.close()
                raise
        fitting = _BYTES_PER_OPENING * self.count // file_size(stream)
        self._pages_per_opening = max(1, min(fitting, _PAGES_PER_OPENING))

    def render(self, index: int, dpi: float, name: str) -> Pixels:
        scale = dpi / _POINTS_PER_INCH
        with _LOCK:
            if self._pages_drawn >= self._pages_per_opening:
                self.close()
                self._open()
            self._pages_drawn += 1
            try:
                with closing(self._pdf[index]) as page:
                    width, height = (math.ceil(side * scale) for side in page.get_size())
                    if not 0 < width * height <= MAX_PIXELS:
                        raise ImageError(
                            f"{name} would be {width}x{height} pixels at {dpi:g} dpi, "
                            f"and the limit is {MAX_PIXELS // 10**6} megapixels. Use a lower dpi."
                        )
                    # The bitmap's buffer belongs to Python, so the array outlives it.
                    with closing(page.render(scale=scale, rev_byteorder=True)) as bitmap:
                        return np.ascontiguousarray(bitmap.to_numpy())
            except pdfium.PdfiumError as error:
                raise ImageError(f"{name} is damaged and cannot be drawn. Download or export the PDF again.") from error

    def text_layer(self, index: int, name: str) -> str:
        with _LOCK:
            try:
                with closing(self._pdf[index]) as page, closing(page.get_textpage()) as text:
                    # PDFium joins a word that is broken across lines, and leaves this mark for the hyphen.
                    return str(text.get_text_bounded()).replace("\r\n", "\n").replace("\x02", "")
            except pdfium.PdfiumError as error:
                raise ImageError(f"{name} is damaged and cannot be read. Download or export the PDF again.") from error

    def close(self) -> None:
        with _LOCK:
            self._pdf.close()

    def _open(self) -> None:
        try:
            self._pdf = pdfium.PdfDocument(self._stream)
            self._pdf.init_forms()
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                # Only another failure replaces PDFium's last error, which a later PDF without pages would inherit.
                pdfium.raw.FPDF_LoadMemDocument64(b"", 0, None)
                raise ImageError(f"{self._name} is an encrypted PDF. Save a copy without the password.") from error
            raise self._damaged() from error
        self._pages_drawn = 0

    def _check(self) -> None:
        if self.count > MAX_PAGES:
            raise ImageError(f"{self._name} has {self.count:,} pages, and the limit is {MAX_PAGES:,}. Split it.")
        # PDFium rebuilds a lost index, and would then draw what a cut download lacks as blank paper.
        self._stream.seek(max(0, file_size(self._stream) - 1024))
        if b"%%EOF" not in self._stream.read() and not pdfium.raw.FPDF_DocumentHasValidCrossReferenceTable(self._pdf):
            raise self._damaged()

    def _damaged(self) -> ImageError:
        return ImageError(f"{self._name} is a truncated or damaged PDF. Download or export it again.")
