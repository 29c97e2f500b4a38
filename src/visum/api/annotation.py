"""A copy of a picture with its findings drawn on it."""

import contextlib
import io
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from visum.api.grounding import Finding, Findings
from visum.ops.tensor import Bytes

Rectangle = tuple[int, int, int, int]  # left, top, right and bottom pixels, inclusive
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# White text has a contrast of at least 4.5 on each.
_COLOURS = "#c62828", "#1565c0", "#2e7d32", "#8e24aa", "#b45309", "#00796b", "#c2185b", "#4e5d6c"
# Pillow's own font has little beyond ASCII. These come with Linux, macOS or Windows.
_SYSTEM_FONTS = "DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc"
_SMALLEST_TEXT = 14
_SMALLEST_PICTURE = 256  # below this, on the longer side, a label would hide it
_SMALLEST_CANVAS = 96, 32
_LONGEST_LABEL = 120
_PREVIEW_SIDE = 1024


def annotate(pixels: Bytes, findings: Sequence[Finding]) -> Image.Image:
    """A small picture is enlarged by a whole factor, and a sliver gets a white margin, to make room for labels."""
    picture = Image.fromarray(pixels)
    zoom = -(-_SMALLEST_PICTURE // max(picture.size))
    width, height = picture.width * zoom, picture.height * zoom
    canvas = Image.new("RGB", (max(width, _SMALLEST_CANVAS[0]), max(height, _SMALLEST_CANVAS[1])), "white")
    canvas.paste(picture.resize((width, height), Image.Resampling.NEAREST))
    text_size = max(_SMALLEST_TEXT, min(max(width, height) // 55, min(width, height) // 8))
    stroke = text_size // 7
    labels = dict.fromkeys(finding.label for finding in findings)
    colours = {label: _COLOURS[index % len(_COLOURS)] for index, label in enumerate(labels)}

    draw = ImageDraw.Draw(canvas)
    shapes = [_draw_shape(draw, f, zoom, (width, height), stroke, colours[f.label]) for f in findings]
    covered = np.zeros((canvas.height, canvas.width), np.bool_)
    # Labels go over every line. Small shapes have the fewest places for theirs, and so choose first.
    for finding, shape in sorted(zip(findings, shapes, strict=True), key=lambda pair: pair[1][3] - pair[1][1]):
        if finding.label:
            tag = _tag(finding.label, text_size, canvas.width, colours[finding.label])
            canvas.paste(tag, _place(tag.size, shape, covered))
    return canvas


def preview_of(pixels: Bytes) -> bytes:
    """A small JPEG to draw on later: a program may keep the findings of thousands of pictures."""
    picture, file = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE), Image.Resampling.BILINEAR)
    picture.save(file, "JPEG", quality=85, subsampling=0)
    return file.getvalue()


def annotated_preview(preview: bytes, findings: Findings) -> bytes:
    """As a PNG."""
    picture, file = Image.open(io.BytesIO(preview)), io.BytesIO()
    scales = [small / full for small, full in zip(picture.size, findings.size, strict=True)]

    def scaled(values: Any) -> Any:
        return values and tuple(value * scales[index % 2] for index, value in enumerate(values))

    shown = [Finding(finding.label, scaled(finding.box), scaled(finding.point)) for finding in findings]
    annotate(np.asarray(picture), shown).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _draw_shape(
    draw: ImageDraw.ImageDraw, finding: Finding, zoom: int, size: tuple[int, int], stroke: int, colour: str
) -> Rectangle:
    """A white rim keeps the shape visible against its own colour."""
    corners = finding.box or (finding.point or ()) * 2
    left, top, right, bottom = (min(round(value * zoom), size[index % 2] - 1) for index, value in enumerate(corners))
    rim = stroke // 2
    if finding.point:
        radius = 3 * stroke
        draw.circle((left, top), radius, colour, "white", stroke)
        return left - radius, top - radius, left + radius, top + radius
    draw.rectangle((left - rim, top - rim, right + rim, bottom + rim), outline="white", width=rim)
    draw.line([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)], colour)
    if min(right - left, bottom - top) > 2 * stroke:  # Pillow draws a thick outline outside a thinner box
        draw.rectangle((left, top, right, bottom), outline=colour, width=stroke)
    return left, top, right, bottom


def _tag(label: str, size: int, widest: int, colour: str) -> Image.Image:
    """The label on one line, shortened if it is wider than the picture."""
    whole = " ".join("".join(c if c.isprintable() else " " for c in label).split())
    font, margin = _font_for(whole[:_LONGEST_LABEL], size), size // 4
    for length in range(min(len(whole), _LONGEST_LABEL), -1, -1):
        text = whole if length == len(whole) else whole[:length] + "..."
        if (width := round(font.getlength(text)) + 2 * margin) <= widest:
            break
    tag = Image.new("RGB", (width, size + 2 * margin), colour)
    ImageDraw.Draw(tag).text((margin, tag.height / 2), text, "white", font, "lm")
    return tag


def _place(size: tuple[int, int], shape: Rectangle, covered: NDArray[np.bool_]) -> tuple[int, int]:
    """The spot on the canvas, next to the shape or inside it, that hides the least of the earlier labels."""
    (width, height), (left, top, right, bottom) = size, shape
    last_x, last_y = covered.shape[1] - width, covered.shape[0] - height
    inside = [top, bottom + 1 - height] if bottom - top > 2 * height else []
    rows = [y for y in (top - height, *inside, bottom + 1) if 0 <= y <= last_y] or [min(max(top, 0), last_y)]
    spots = [(min(max(x, 0), last_x), y) for x in (left, right + 1 - width) for y in rows]
    x, y = min(spots, key=lambda spot: covered[spot[1] : spot[1] + height, spot[0] : spot[0] + width].sum())
    covered[y : y + height, x : x + width] = True
    return x, y


def _font_for(text: str, size: int) -> Font:
    if text.isascii():
        return ImageFont.load_default(size)
    return min(_fonts(size), key=lambda font: sum(_lacks(font, character) for character in set(text)))


@cache
def _fonts(size: int) -> list[Font]:
    fonts: list[Font] = []
    for name in _SYSTEM_FONTS:
        with contextlib.suppress(OSError):  # not installed
            fonts.append(ImageFont.truetype(name, size))
    return [*fonts, ImageFont.load_default(size)]


def _lacks(font: Font, character: str) -> bool:
    """A font draws every character that it lacks as it draws a noncharacter."""
    return bytes(font.getmask(character)) == bytes(font.getmask("\uffff"))
