"""The words of a page, from PDFium's characters. It runs in the worker."""

import ctypes
import math
from collections.abc import Callable, Iterator
from typing import Any

from pypdfium2 import raw

from visum.media.words import BROKEN, TextLayer, Word

_MOST_CHARACTERS = 40_000  # a dense page has a fifth of this
_DEVICE_SIDE, _PROBE = 1 << 20, 100.0
_PDFIUM_HYPHEN = "\x02"


def read_words(page: Any, text: Any) -> TextLayer:
    upright, words = _upright(page), []
    name, x, y = ctypes.create_string_buffer(128), ctypes.c_double(), ctypes.c_double()
    for spelling, indexes in _runs(text):
        boxes = [text.get_charbox(index) for index in indexes]
        advances = [text.get_charbox(index, loose=True) for index in (indexes[0], indexes[-1])]
        (_, top, _, bottom), (left, high, right, low) = _around(boxes, upright), _around(advances, upright)
        raw.FPDFText_GetCharOrigin(text, indexes[0], x, y)
        name.value = b""
        raw.FPDFText_GetFontInfo(text, indexes[len(indexes) // 2], name, len(name), None)
        places = left, top, right, bottom, upright(x.value, y.value)[1], low - high
        if all(map(math.isfinite, places)):
            words.append(Word(spelling, *places, name.value.decode(errors="replace")))
    return TextLayer(words, *page.get_size())


def _runs(text: Any) -> Iterator[tuple[str, range]]:
    """Each word, and the indexes of its characters."""
    count, word = min(text.count_chars(), _MOST_CHARACTERS), ""
    for index in range(count + 1):
        code = raw.FPDFText_GetUnicode(text, index) if index < count else 32
        character = chr(code) if code <= 0x10FFFF else "\ufffd"
        if character == _PDFIUM_HYPHEN and word and raw.FPDFText_IsHyphen(text, index) == 1:
            yield _whole(word) + BROKEN, range(index - len(word), index + 1)
            word = ""
        elif not character.isspace():
            word += character
        elif word:
            yield _whole(word), range(index - len(word), index)
            word = ""


def _whole(word: str) -> str:
    """PDFium may give a character as two halves of UTF-16."""
    return word if word.isascii() else word.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _upright(page: Any) -> Callable[[float, float], tuple[float, float]]:
    """From the page's own coordinates, which know nothing of its crop box and rotation."""
    width, height = page.get_size()

    def drawn(x: float, y: float) -> tuple[float, float]:
        across, down = ctypes.c_int(), ctypes.c_int()
        raw.FPDF_PageToDevice(page, 0, 0, _DEVICE_SIDE, _DEVICE_SIDE, 0, x, y, across, down)
        return across.value * width / _DEVICE_SIDE, down.value * height / _DEVICE_SIDE

    left, top = drawn(0, 0)
    (a, b), (c, d) = (((x - left) / _PROBE, (y - top) / _PROBE) for x, y in (drawn(_PROBE, 0), drawn(0, _PROBE)))
    return lambda x, y: (left + a * x + c * y, top + b * x + d * y)


def _around(
    boxes: list[tuple[float, float, float, float]], upright: Callable[[float, float], tuple[float, float]]
) -> tuple[float, float, float, float]:
    lefts, bottoms, rights, tops = zip(*boxes, strict=True)
    (x1, y1), (x2, y2) = upright(min(lefts), min(bottoms)), upright(max(rights), max(tops))
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
