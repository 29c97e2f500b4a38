"""The only process that loads PDFium. An ImageError raised here lacks its subject, which the parent puts first."""

import ctypes
import io
import os
from contextlib import closing
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from visum.errors import ImageError
from visum.media.pdf_flaws import find_flaws
from visum.media.pdf_syntax import ends_mid_way, may_have_user_units, user_unit
from visum.media.pdf_words import read_words
from visum.media.worker import Header, Parent, ParentsFile, growing_by_at_most

Reply = tuple[Header, Any]

_DAMAGED = "is a truncated or damaged PDF. Download or export it again."

# What parsing a page may take. Forms that repeat each other can make a small file fill any amount.
_PARSING_MEMORY = 256 * 2**20
_PARSING_MEMORY_PER_BYTE = 256


class _WithFields(pdfium.PdfDocument):  # type: ignore[misc]
    def get_formtype(self) -> Any:
        """Has `init_forms` treat any PDF as a form. A page split off one keeps its fields, but not the /AcroForm."""
        return raw.FORMTYPE_ACRO_FORM


class OpenPdf:
    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        try:
            self.pdf = _WithFields(file)
        except pdfium.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                # Only another failure replaces PDFium's last error, which a later PDF without pages would inherit.
                raw.FPDF_LoadMemDocument64(b"", 0, None)
                raise ImageError("is an encrypted PDF. Save a copy without the password.") from error
            raise ImageError(_DAMAGED) from error
        self.pdf.init_forms()

    def inspect(self) -> Reply:
        if raw.FPDF_GetFormType(self.pdf) == raw.FORMTYPE_XFA_FULL:
            raise ImageError(
                "is a dynamic XFA form, whose pages hold only a placeholder. Print it to a new PDF from Adobe Reader."
            )
        # PDFium rebuilds a lost index, and would then draw what a cut download lacks as blank paper.
        if not raw.FPDF_DocumentHasValidCrossReferenceTable(self.pdf) and ends_mid_way(self._file):
            raise ImageError(_DAMAGED)
        return {"count": len(self.pdf), "has_user_units": may_have_user_units(self._file)}, b""

    def measure(self, index: int, has_user_units: bool) -> Reply:
        width, height = self.pdf.get_page_size(index)
        unit = 1.0
        if has_user_units:  # PDFium neither applies /UserUnit nor reports it, but copies it with the page
            with closing(pdfium.PdfDocument.new()) as copy:
                copy.import_pages(self.pdf, [index])
                copy.save(saved := io.BytesIO())
            unit = user_unit(saved.getvalue())
        return {"points": (width * unit, height * unit)}, b""

    def draw(self, index: int, width: int, height: int) -> Reply:
        with (
            closing(self._load(index)) as page,
            closing(pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR, rev_byteorder=True)) as bitmap,
        ):
            ctypes.memset(bitmap.buffer, 255, len(bitmap.buffer))
            arguments = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
            raw.FPDF_RenderPageBitmap(*arguments)
            raw.FPDF_FFLDraw(self.pdf.formenv, *arguments)
            pixels = memoryview(bitmap.buffer).cast("B")  # it belongs to Python, so it outlives the bitmap
            flaws = find_flaws(page)
        if grave := [flaw for flaw in flaws if flaw.grave or _is_blank(pixels)]:
            raise ImageError(grave[0].message)
        return {"flaws": [flaw.message for flaw in flaws]}, pixels

    def read_text(self, index: int) -> Reply:
        with closing(self._load(index)) as page, closing(page.get_textpage()) as text:
            # PDFium joins a word that is broken across lines, and leaves this mark for the hyphen.
            return {"text": text.get_text_bounded().replace("\r\n", "\n").replace("\x02", "")}, b""

    def read_words(self, index: int) -> Reply:
        with closing(self._load(index)) as page, closing(page.get_textpage()) as text:
            return {"layer": read_words(page, text)}, b""

    def _load(self, index: int) -> Any:
        with growing_by_at_most(_PARSING_MEMORY + _PARSING_MEMORY_PER_BYTE * self._file.seek(0, os.SEEK_END)):
            return self.pdf[index]


def _is_blank(pixels: memoryview) -> bool:
    return not any(bytes(pixels[start : start + 2**20]).strip(b"\xff") for start in range(0, len(pixels), 2**20))


def main(parent_pid: int) -> None:
    parent = Parent(parent_pid)
    file, opened = None, None

    def answer(request: Header) -> Reply:
        nonlocal file, opened
        if request["file"] != file or opened is None:
            if opened:
                opened.pdf.close()
            file, opened = request["file"], None
            opened = OpenPdf(io.BufferedReader(ParentsFile(parent, file["size"]), 2**16))
        reply: Reply = getattr(opened, request["method"])(**request["arguments"])
        return reply

    try:
        while True:
            request, _ = parent.receive()
            parent.limit(*request["limits"])
            try:
                parent.send(*answer(request))
            except ImageError as error:
                parent.send({"error": str(error)})
            except pdfium.PdfiumError:
                parent.send({"error": "is damaged and cannot be drawn. Download or export the PDF again."})
            parent.limit(float("inf"), request["limits"][1])
    finally:
        os._exit(1)  # PDFium's clean-up could ask a parent that is gone for more of the file
