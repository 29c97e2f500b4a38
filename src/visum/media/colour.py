"""Colour profiles and transparency: from a tile as it is stored to opaque sRGB."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

WHITE, GREY, BLACK = 255, 128, 0

_LIGHT, _DARK = 215, 50  # levels of grey that barely show on white and on black
_NOTABLE_SHARE = 0.2  # of an outline
_NOISE = 16  # a smaller step between neighbours is no edge


def to_srgb(tile: Image.Image, profile: object) -> Image.Image:
    """A profile that is damaged, or is for other channels, is ignored, as it is by viewers."""
    mode = {"L": "L", "LA": "L", "La": "L", "1": "L", "CMYK": "CMYK", "LAB": "LAB"}.get(tile.mode, "RGB")
    if not (profile and isinstance(profile, bytes) and (transform := _transform(profile, mode))):
        return tile
    alpha = None
    if tile.has_transparency_data:
        tile = _straight(tile)
        alpha = tile.getchannel("A")
    converted: Image.Image = transform.apply(tile.convert(mode))
    converted.info.clear()
    if alpha:
        converted.putalpha(alpha)
    return converted


@lru_cache(4)
def _transform(profile: bytes, mode: str) -> Any:
    """None also for sRGB under any name, whose pixels must stay as they are."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    probe = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3))
    if mode in ("L", "RGB"):
        probe = probe.convert(mode)
        if np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))).mean() < 0.5:
            return None
    return transform


def choose_background(rows: Image.Image, columns: Image.Image) -> int:
    """White, unless that would hide the picture's shapes. The arguments are some of its rows and of its columns.

    A shape shows by its outline, where the opacity changes, or by edges inside it. White letters have only the former.
    """
    outline = light = dark = inside = 0.0
    for sample, axis, weight in ((rows, 1, columns.height / rows.height), (columns, 0, rows.width / columns.width)):
        sample = _straight(sample)
        if (opacity := sample.getchannel("A")).getextrema() == (255, 255):
            continue
        grey, alpha = (np.asarray(plane, np.int16).swapaxes(0, axis) for plane in (sample.convert("L"), opacity))
        rise, step = np.diff(alpha, axis=0), np.abs(np.diff(grey, axis=0))
        at_outline, at_edge = rise != 0, step > _NOISE
        strength = np.abs(rise[at_outline]) * weight
        shade = np.where(rise > 0, grey[1:], grey[:-1])[at_outline]  # of the more opaque neighbour
        outline += strength.sum()
        light += strength[shade >= _LIGHT].sum()
        dark += strength[shade <= _DARK].sum()
        inside += (np.minimum(alpha[1:], alpha[:-1])[at_edge] / 255 * step[at_edge]).sum() * weight
    if light <= max(_NOTABLE_SHARE * outline, 2 * inside):
        return WHITE
    return GREY if dark > _NOTABLE_SHARE * outline else BLACK


def blend(tile: Image.Image, background: int) -> NDArray[np.uint8]:
    """[height, width, 3], or [height, width, 1] if grey."""
    if tile.mode in ("RGBa", "La"):
        premultiplied = np.asarray(tile)
        alpha = premultiplied[:, :, -1:]
        behind = (255 - alpha).astype(np.uint16) * background // 255
        return np.asarray(np.minimum(premultiplied[:, :, :-1], alpha) + behind, np.uint8)
    if tile.has_transparency_data:
        tile = Image.alpha_composite(Image.new("RGBA", tile.size, (background,) * 3), tile.convert("RGBA"))
    return np.asarray(tile if tile.mode == "RGB" else tile.convert("RGB"))


def _straight(tile: Image.Image) -> Image.Image:
    return (tile.convert("LA") if tile.mode == "La" else tile).convert("RGBA")
