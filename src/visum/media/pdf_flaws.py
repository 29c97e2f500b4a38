"""What PDFium leaves out of a page without a word: pictures that do not decode, and text that has no font."""

import ctypes
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

_GRAVE_SHARE = 0.25  # of a page's area or of its letters
_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16)  # bits in a pixel of 1, 3 or 4 channels
_INVISIBLE = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)


class Flaw(NamedTuple):
    message: str  # follows the page's name
    grave: bool  # whether the page is useless without what it lacks


def find_flaws(page: Any) -> list[Flaw]:
    flaws, lost_area, shown_area, borrows_fonts = [], 0.0, 0.0, False
    page_area = math.prod(page.get_size())
    objects = (raw.FPDFPage_GetObject(page, index) for index in range(raw.FPDFPage_CountObjects(page)))
    for kind, handle, area in _leaves(objects, 1.0):
        if kind == raw.FPDF_PAGEOBJ_TEXT:
            borrows_fonts = borrows_fonts or _borrowed_font(handle) is not None
        elif _decodes(pdfium.PdfObject(handle, page=page, pdf=page.pdf)):
            shown_area += area * _area(handle)
        else:
            lost_area += area * _area(handle)
    if lost_area:
        message = "has a picture that does not decode. Download or export the PDF again."
        flaws.append(Flaw(message, lost_area >= _GRAVE_SHARE * page_area))
    if borrows_fonts:
        missing, letters = _missing_letters(page)
        if missing:
            message = (
                f"has text in the font {', '.join(sorted(missing)[:5])}, which is neither in the PDF nor on this "
                "machine. Install it or another font for that script, or export the PDF with its fonts embedded."
            )
            scanned = shown_area >= (1 - _GRAVE_SHARE) * page_area  # OCR programs hide their text under the scan
            flaws.append(Flaw(message, not scanned and missing.total() >= _GRAVE_SHARE * letters))
    return flaws


def _leaves(objects: Iterator[Any], area: float) -> Iterator[tuple[int, Any, float]]:
    """Texts and pictures, each with the factor by which the forms around it scale areas."""
    for handle in objects:
        kind = raw.FPDFPageObj_GetType(handle)
        if kind == raw.FPDF_PAGEOBJ_FORM:
            inner = (raw.FPDFFormObj_GetObject(handle, n) for n in range(raw.FPDFFormObj_CountObjects(handle)))
            yield from _leaves(inner, area * _area(handle))
        elif kind in (raw.FPDF_PAGEOBJ_TEXT, raw.FPDF_PAGEOBJ_IMAGE):
            yield kind, handle, area


def _area(handle: Any) -> float:
    raw.FPDFPageObj_GetMatrix(handle, matrix := raw.FS_MATRIX())
    return float(abs(matrix.a * matrix.d - matrix.b * matrix.c))


def _decodes(picture: Any) -> bool:
    """PDFium refuses a bad header, but fills in for rows that the data lacks, so those are looked for here."""
    metadata = picture.get_metadata()
    if not metadata.bits_per_pixel:
        return False
    filters = picture.get_filters()
    codec = filters[-1] if filters else None
    if codec in ("DCTDecode", "DCT"):
        return _is_whole_jpeg(bytes(picture.get_data(decode_simple=True)))
    if codec in ("CCITTFaxDecode", "CCF"):
        return any(picture.get_data(decode_simple=True))  # almost any other bits are some fax
    if codec == "JBIG2Decode":
        bitmap = raw.FPDFImageObj_GetBitmap(picture)
        raw.FPDFBitmap_Destroy(bitmap)
        return bool(bitmap)
    if codec == "JPXDecode":
        return True  # it was decoded for its metadata

    # PDFium tells the depth that it widens the samples to, so the data may be for any depth up to that one.
    depths = [bits for bits in _DEPTHS if bits < metadata.bits_per_pixel] + [metadata.bits_per_pixel]
    sizes = [math.ceil(metadata.width * bits / 8) * metadata.height for bits in depths]
    if filters in (["FlateDecode"], ["Fl"]):
        size = _inflated_size(bytes(picture.get_data()), sizes[-1])
    else:
        size = raw.FPDFImageObj_GetImageDataDecoded(picture, None, 0)
    slack = metadata.height + 4  # a predictor adds a byte to each row
    return size >= 0.95 * sizes[-1] or any(0.95 * full <= size <= 1.05 * full + slack for full in sizes)


def _inflated_size(data: bytes, enough: int) -> int:
    """Up to a fault in the stream. The checksum is not read: writers get it wrong, harmlessly."""
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    with suppress(zlib.error):
        for start in range(2, len(data), 2**12):
            size += len(inflater.decompress(data[start : start + 2**12], enough - size))
            if inflater.eof or size >= enough:
                break
    return size


def _is_whole_jpeg(data: bytes) -> bool:
    if data.rfind(b"\xff\xd9") > data.rfind(b"\xff\xda"):  # the end marker follows the last scan
        return True
    from visum.media.jpeg import with_end_marker

    return with_end_marker(data) is not None


def _borrowed_font(text: Any) -> Any:
    """The font of visible text, if the PDF does not hold it."""
    font = raw.FPDFTextObj_GetFont(text)
    visible = raw.FPDFTextObj_GetTextRenderMode(text) not in _INVISIBLE
    return font if visible and raw.FPDFFont_GetIsEmbedded(font) == 0 else None


def _missing_letters(page: Any) -> tuple[Counter[str], int]:
    """How many letters each font cannot draw, and how many the page has."""
    missing: Counter[str] = Counter()
    letters = 0
    text = page.get_textpage()  # closed with the page
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text, index)
        if code > 0x10FFFF or not chr(code).isalpha():
            continue
        letters += 1
        if code < 0x80 or not (font := _borrowed_font(raw.FPDFText_GetTextObject(text, index))):
            continue  # PDFium brings fonts of its own for ASCII
        if not raw.FPDFFont_GetGlyphPath(font, code, 1):
            raw.FPDFFont_GetBaseFontName(font, name := ctypes.create_string_buffer(128), len(name))
            # A name has no known encoding, so it is spelled as in the PDF.
            missing["'" + "".join(chr(c) if 32 <= c < 127 else f"#{c:02X}" for c in name.value) + "'"] += 1
    return missing, letters
