"""8-bit resizing that equals torchvision's, bit for bit, on x86 CPUs."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from PIL import Image

from visum.ops.backend import HostBackend, Taps
from visum.ops.tensor import Bytes

Filter = Literal["bilinear", "bicubic", "lanczos"]
Size = tuple[int, int]  # width, height


def _bicubic(distance: Any) -> Any:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    return np.where(distance < 1, near, -0.5 * (((distance - 5) * distance + 8) * distance - 4))


# Each filter's radius, and its weight at a distance within that radius.
_FILTERS: dict[Filter, tuple[int, Callable[[Any], Any]]] = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, _bicubic),
    "lanczos": (3, lambda distance: np.sinc(distance) * np.sinc(distance / 3)),
}


def filter_taps(inputs: int, outputs: int, name: Filter) -> Taps:
    radius, weigh = _FILTERS[name]
    scale = inputs / outputs
    stretch = max(scale, 1.0)  # antialiasing: a reduction widens the filter
    centres = (np.arange(outputs) + 0.5) * scale
    count = min(math.ceil(2 * radius * stretch) + 1, inputs)
    starts = np.clip((centres - radius * stretch + 0.5).astype(np.int32), 0, inputs - count)
    distances = np.abs(starts[:, None] + np.arange(count) + 0.5 - centres[:, None]) / stretch
    weights = np.where(distances < radius, weigh(distances), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    largest = weights.max()
    shift = next(bits for bits in range(22, 0, -1) if int(largest * 2**bits + 0.5) < 2**15)
    return Taps(starts, np.trunc(weights * 2**shift + np.copysign(0.5, weights)).astype(np.int16), shift)


def resize(pixels: Bytes, size: Size, name: Filter, backend: HostBackend, crop: Size | None = None) -> Bytes:
    """Stretch [height, width, 3] pixels. The horizontal pass is rounded to 8 bits before the vertical one.

    With `crop`, only the centre of that size is computed.
    """
    for axis, outputs, kept in zip((1, 0), size, crop or size, strict=True):
        centre = slice((outputs - kept) // 2, (outputs + kept) // 2)
        if pixels.shape[axis] == outputs:
            pixels = pixels[:, centre] if axis else pixels[centre]
        else:
            taps = filter_taps(pixels.shape[axis], outputs, name)
            pixels = backend.resample(pixels, Taps(taps.starts[centre], taps.weights[centre], taps.shift), axis)
    return pixels


def resize_with_pillow(pixels: Bytes, size: Size, name: Filter) -> Bytes:
    """For the families whose reference calls Pillow, which rounds a little differently."""
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling[name.upper()]))
