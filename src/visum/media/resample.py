"""8-bit resizing that equals torchvision's on x86 CPUs, or Pillow's, bit for bit."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from PIL import Image

from visum.ops.backend import HostBackend, Taps
from visum.ops.tensor import Bytes

Filter = Literal["bilinear", "bicubic", "lanczos"]
Size = tuple[int, int]  # width, height

_BAND_PIXELS = 1 << 24
_PILLOW_BITS = 22  # of its fixed-point weights


def _bicubic(distance: Any) -> Any:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    return np.where(distance < 1, near, -0.5 * (((distance - 5) * distance + 8) * distance - 4))


# Each filter's radius, and its weight at a distance within that radius.
_FILTERS: dict[Filter, tuple[int, Callable[[Any], Any]]] = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, _bicubic),
    "lanczos": (3, lambda distance: np.sinc(distance) * np.sinc(distance / 3)),
}


def filter_taps(inputs: int, outputs: int, name: Filter, kept: range | None = None) -> Taps:
    """The filter for the `kept` outputs; all by default."""
    kept = range(outputs) if kept is None else kept
    radius, weigh = _FILTERS[name]
    scale = inputs / outputs
    stretch = max(scale, 1.0)  # antialiasing: a reduction widens the filter
    # The largest weight of all sets the shift. An enlargement's is 1 or a little more, as is that of its first output.
    computed = np.r_[0, kept.start : kept.stop] if scale < 1 else np.arange(outputs)
    wanted = slice(1, None) if scale < 1 else slice(kept.start, kept.stop)
    centres = (computed + 0.5) * scale
    count = min(math.ceil(2 * radius * stretch) + 1, inputs)
    starts = np.clip((centres - radius * stretch + 0.5).astype(np.int32), 0, inputs - count)
    distances = np.abs(starts[:, None] + np.arange(count) + 0.5 - centres[:, None]) / stretch
    weights = np.where(distances < radius, weigh(distances), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    largest = weights.max()
    shift = next(bits for bits in range(22, 0, -1) if int(largest * 2**bits + 0.5) < 2**15)
    return Taps(starts[wanted], _fixed_point(weights[wanted], shift).astype(np.int16), shift)


def _fixed_point(weights: Any, bits: int) -> Any:
    return np.trunc(weights * 2**bits + np.copysign(0.5, weights))


def resize(pixels: Bytes, size: Size, name: Filter, backend: HostBackend, crop: Size | None = None) -> Bytes:
    """Stretch [height, width, 3] pixels. The horizontal pass is rounded to 8 bits before the vertical one.

    With `crop`, only the centre of that size is computed.
    """
    height, width, _ = pixels.shape
    columns, rows = (range((n - kept) // 2, (n + kept) // 2) for n, kept in zip(size, crop or size, strict=True))
    across = None if width == size[0] else filter_taps(width, size[0], name, columns)

    def horizontal(band: Bytes) -> Bytes:
        return band[:, columns.start : columns.stop] if across is None else backend.resample(band, across, 1)

    if height == size[1]:
        return horizontal(pixels[rows.start : rows.stop])
    down = filter_taps(height, size[1], name, rows)
    # A tall, thin picture grows in the first pass, so both passes run on a band of rows at a time.
    step = max(1, _BAND_PIXELS * size[1] // (len(columns) * height))
    bands = []
    for top in range(0, len(rows), step):
        starts, weights = down.starts[top : top + step], down.weights[top : top + step]
        band = horizontal(pixels[starts[0] : starts[-1] + weights.shape[1]])
        bands.append(backend.resample(band, Taps(starts - starts[0], weights, down.shift), 0))
    return bands[0] if len(bands) == 1 else np.vstack(bands)


def resize_with_pillow(pixels: Bytes, size: Size, name: Filter) -> Bytes:
    """For the families whose reference calls Pillow, which rounds a little differently."""
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling[name.upper()]))


def resize_strip_with_pillow(pixels: Bytes, side: int, name: Filter, colour: tuple[int, ...]) -> Bytes:
    """What Pillow makes of a thin picture, centred on a plain square, without the cost of that square."""
    height, width, _ = pixels.shape
    view = np.full((side, side, 3), colour, np.uint8)
    if width < height:
        reached, narrow = _pillow_pass_across(pixels, height, side, name, colour)
        view[:, reached] = resize_with_pillow(narrow, (narrow.shape[1], side), name)
    else:
        short = resize_with_pillow(pixels, (side, height), name)
        reached, narrow = _pillow_pass_across(short.swapaxes(0, 1), width, side, name, colour)
        view[reached] = narrow.swapaxes(0, 1)
    return view


def _pillow_pass_across(
    strip: Bytes, inputs: int, outputs: int, name: Filter, colour: tuple[int, ...]
) -> tuple[slice, Bytes]:
    """Pillow's horizontal pass over rows padded to `inputs` pixels: the columns that the strip reaches, and those."""
    height, width, _ = strip.shape
    left = (inputs - width) // 2
    radius, weigh = _FILTERS[name]
    scale = inputs / outputs
    stretch = max(scale, 1.0)
    centres = (np.arange(outputs) + 0.5) * scale
    starts, stops = (np.clip((centres + way * radius * stretch + 0.5).astype(int), 0, inputs) for way in (-1, 1))
    reached = np.flatnonzero((stops > left) & (starts < left + width))
    weights, padding = np.zeros((len(reached), width)), np.zeros((len(reached), 1))
    for row, output in enumerate(reached):
        places = np.arange(starts[output], stops[output])
        distances = np.abs((places - centres[output] + 0.5) * (1 / stretch))
        taps = np.where(distances < radius, weigh(distances), 0)
        taps = _fixed_point(taps / taps.cumsum()[-1], _PILLOW_BITS)  # summed in Pillow's order
        inside = (left <= places) & (places < left + width)
        weights[row, places[inside] - left], padding[row] = taps[inside], taps[~inside].sum()

    out = np.empty((height, len(reached), 3), np.uint8)
    step = max(1, 2**18 // max(width, len(reached)))
    for top in range(0, height, step):
        sums = weights @ strip[top : top + step] + padding * colour  # whole numbers, which float64 holds exactly
        out[top : top + step] = (sums / 2**_PILLOW_BITS + 0.5).clip(0, 255)
    return slice(reached[0], reached[-1] + 1), out
