"""Turn a PIL image or an array into upright, opaque 8-bit sRGB."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from visum.errors import ImageError
from visum.media.colour import WHITE, blend, choose_background, to_srgb

Pixels = NDArray[np.uint8]  # [height, width, 3], C-contiguous

MAX_PIXELS = 250_000_000
MAX_SIDE = 1_000_000  # decoders and filters spend tens of bytes on each row or column, however short

# Converting in squares of this side keeps the temporaries small, however large the photo.
_TILE = 1024
_SAMPLED_PIXELS = 2**20  # to choose a background

# A smaller difference between the two resolutions is rounding; a larger one than a fax's 408x98 is a wrong tag.
_LEAST_STRETCH, _MOST_STRETCH = 1.02, 4.2

# What Pillow's plugins and libheif raise on bad data.
_DECODER_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, LookupError, TypeError, struct.error)

# EXIF orientation: Pillow's operation, and the same as steps on an array (swap the axes, then row and column steps).
_ORIENTATIONS = {
    1: (None, False, 1, 1),
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False, 1, -1),
    3: (Image.Transpose.ROTATE_180, False, -1, -1),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, -1, 1),
    5: (Image.Transpose.TRANSPOSE, True, 1, 1),
    6: (Image.Transpose.ROTATE_270, True, 1, -1),
    7: (Image.Transpose.TRANSVERSE, True, -1, -1),
    8: (Image.Transpose.ROTATE_90, True, -1, 1),
}


def check_size(width: int, height: int, name: str, limit: int = MAX_PIXELS) -> None:
    if width * height == 0:
        raise ImageError(f"{name} is empty ({width}x{height} pixels). Give a picture of at least one pixel.")
    if width * height > limit:
        raise ImageError(
            f"{name} is too large: {width}x{height} pixels ({width * height / 1e6:,.0f} megapixels), "
            f"and the limit is {limit // 10**6} megapixels. Scale it down or crop it."
        )
    if max(width, height) > MAX_SIDE:
        raise ImageError(f"{name} is too long: {width}x{height} pixels, and the limit is {MAX_SIDE:,} a side. Crop it.")


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Report a decoder's failure as an ImageError."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise ImageError(f"{name} is too large for its decoder. {error} Scale it down or crop it.") from error
    except (*_DECODER_ERRORS, OverflowError) as error:
        cause = " ".join(str(error).split())
        if re.search(r"unsupported|not supported|cannot handle|no decoding plugin", cause, re.IGNORECASE):
            raise ImageError(f"{name} uses a feature that visum does not read ({cause}). Save it as PNG.") from error
        raise ImageError(f"{name} is truncated or damaged ({cause}). Download or save it again.") from error


def shown_size(image: Image.Image, name: str) -> tuple[int, int]:
    """The size with square pixels, as a fax's are not. It is checked against the limits."""
    width, height = image.size
    check_size(width, height, name)
    tallness = _pixel_tallness(image)
    if _LEAST_STRETCH < tallness < _MOST_STRETCH:
        height = round(height * tallness)
    elif _LEAST_STRETCH < 1 / tallness < _MOST_STRETCH:
        width = round(width / tallness)
    check_size(width, height, name)
    return width, height


def from_pil(image: Image.Image, name: str) -> Pixels:
    """The image's current frame. A lazy image is loaded, and is otherwise left as it was."""
    shown = shown_size(image, name)
    with decoding(name):
        transparency = _transparency(image)
        image.load()
    grey_range = _grey_range(image, name)

    def in_8_bits(part: Image.Image) -> Image.Image:
        if transparency is not None:
            part.info["transparency"] = transparency
        return part if grey_range is None else _deep_grey(part, *grey_range)

    background = WHITE
    if image.has_transparency_data:
        rows, columns = (image.resize(size, Image.Resampling.NEAREST) for size in _sample_sizes(*image.size))
        background = choose_background(in_8_bits(rows), in_8_bits(columns))

    operation, swap, row_step, column_step = _ORIENTATIONS[_orientation(image)]
    width, height = image.size
    pixels = np.empty((width, height, 3) if swap else (height, width, 3), np.uint8)
    as_stored = pixels[::row_step, ::column_step].swapaxes(0, int(swap))
    for top in range(0, height, _TILE):
        for left in range(0, width, _TILE):
            tile = image.crop((left, top, min(left + _TILE, width), min(top + _TILE, height)))
            if operation is not None:
                tile = tile.transpose(operation)
            target = as_stored[top : top + _TILE, left : left + _TILE].swapaxes(0, int(swap))[::row_step, ::column_step]
            target[...] = blend(to_srgb(in_8_bits(tile), image.info.get("icc_profile")), background)
    if shown == image.size:
        return pixels
    return np.asarray(Image.fromarray(pixels).resize(shown[::-1] if swap else shown, Image.Resampling.BICUBIC)).copy()


def from_array(array: NDArray[Any], name: str) -> Pixels:
    """An array that is already C-contiguous 8-bit RGB is not copied."""
    array = np.asarray(array)
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4:
        channels_first = array.ndim == 3 and 1 <= array.shape[0] <= 4
        raise ImageError(
            f"{name} has shape {array.shape}, not [height, width] or [height, width, 1 to 4 channels]. "
            + ("Put the channels last with array.transpose(1, 2, 0)." if channels_first else "Give one picture.")
        )
    height, width, channels = array.shape
    check_size(width, height, name)
    if array.dtype == np.uint8 and channels == 3:
        return np.ascontiguousarray(array)

    white = _array_white(array, name)
    background = WHITE
    if channels in (2, 4):
        samples = (array[:: height // down, :: width // across] for across, down in _sample_sizes(width, height))
        background = choose_background(*(Image.fromarray(_to_8_bits(sample, white)) for sample in samples))
    pixels = np.empty((height, width, 3), np.uint8)
    for top in range(0, height, _TILE):
        for left in range(0, width, _TILE):
            region = np.s_[top : top + _TILE, left : left + _TILE]
            tile = _to_8_bits(array[region], white)
            pixels[region] = blend(Image.fromarray(tile), background) if channels in (2, 4) else tile
    return pixels


def _sample_sizes(width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of some whole rows, and of some whole columns."""
    return (width, min(height, _SAMPLED_PIXELS // width)), (min(width, _SAMPLED_PIXELS // height), height)


def _pixel_tallness(image: Image.Image) -> float:
    """A pixel's height over its width. An image that the caller has edited keeps a resolution that may be stale."""
    tags = getattr(image, "tag_v2", None)
    if tags is not None:
        resolution = tags.get(ExifTags.Base.XResolution), tags.get(ExifTags.Base.YResolution)
        # Pillow turns a TIFF itself, and drops the tag as it does.
        if tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8) or image.width != tags.get(ExifTags.Base.ImageWidth):
            resolution = resolution[::-1]
    else:
        resolution = (image.format and (image.info.get("dpi") or image.info.get("aspect"))) or (1, 1)
    try:
        return float(resolution[0]) / float(resolution[1]) or 1.0
    except (TypeError, ValueError, ZeroDivisionError):
        return 1.0


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF as it loads it, and libheif a HEIC; both then clear the tag.
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except _DECODER_ERRORS:
        return 1  # viewers show a picture with damaged EXIF as it is stored
    return int(orientation) if orientation is not None and orientation in _ORIENTATIONS else 1


def _transparency(image: Image.Image) -> Any:
    """Pillow brings a PNG's samples to 8 bits but not its colour key. The depth is known only before loading."""
    key = image.info.get("transparency")
    tiles = getattr(image, "tile", None)
    if key is None or image.format != "PNG" or not tiles:
        return key
    raw_mode = tiles[0].args
    if raw_mode == "RGB;16B":
        return tuple(sample >> 8 for sample in key)
    return key * {"L;2": 85, "L;4": 17}[raw_mode] if raw_mode in ("L;2", "L;4") else key


def _grey_range(image: Image.Image, name: str) -> tuple[int, bool] | None:
    """For grey of more than 8 bits, the full-scale value and whether it means black."""
    if image.mode.startswith("I;16"):
        tags = getattr(image, "tag_v2", {})  # Pillow neither scales 12-bit TIFFs nor inverts deep white-is-zero ones
        bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        return 2**bits - 1, tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    if image.mode == "F":
        inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
        return _array_white(np.asarray(image), name), inverted
    if image.mode == "I":
        low, high = image.im.getextrema()
        if low < 0 or high > 65535:
            raise ImageError(f"{name} has values from {low} to {high}, so white is unknown. Save it with 8 or 16 bits.")
        # Mode I holds a 16-bit PGM's samples, but also the 8-bit ones that convert("I") leaves unscaled.
        return 65535 if high > 255 or image.format == "PPM" else 255, False
    return None


def _array_white(array: NDArray[Any], name: str) -> int:
    if array.dtype.kind == "b":
        return 1
    if array.dtype.kind == "u" and array.itemsize <= 2:
        return int(np.iinfo(array.dtype).max)
    if array.dtype.kind != "f":
        raise ImageError(f"{name} has type {array.dtype}, so white is unknown. Use uint8, uint16 or floats in 0..1.")
    low, high = float(array.min()), float(array.max())
    if np.isnan(low):
        raise ImageError(f"{name} holds NaN. Replace it with a value in 0..1.")
    if low < -0.5 / 255 or high > 1 + 0.5 / 255:  # anything closer is rounding error
        raise ImageError(f"{name} has floats from {low:g} to {high:g}. Scale them to 0..1, or convert them to uint8.")
    return 1


def _to_8_bits(samples: NDArray[Any], white: int) -> NDArray[np.uint8]:
    if white == 1:
        return np.asarray(np.rint(samples.astype(np.float32) * 255).clip(0, 255), np.uint8)
    return np.asarray(samples >> (white.bit_length() - 8), np.uint8)  # the high byte, as Pillow reads 16-bit colour


def _deep_grey(tile: Image.Image, full_scale: int, inverted: bool) -> Image.Image:
    samples = np.asarray(tile)
    grey = Image.fromarray(_to_8_bits(full_scale - samples if inverted else samples, full_scale))
    if "transparency" in tile.info:
        grey.putalpha(Image.fromarray(samples != tile.info["transparency"]))
    return grey
