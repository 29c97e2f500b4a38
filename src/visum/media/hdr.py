"""From HDR video, which is PQ or HLG with BT.2020's primaries, to the sRGB that models were trained on."""

from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from visum.media.pixels import Pixels

Transfer = Literal["pq", "hlg"]

_WHITE_NITS = 203  # diffuse white, in ITU-R BT.2408
_KNEE, _BRIGHTEST = 0.75, 4  # relative to it: where highlights begin to be compressed, and where they have all merged
_STEPS = 2**16
_BAND = 64  # rows
_TO_BT709 = np.array(  # ITU-R BT.2407
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_map(signal: NDArray[np.uint16], transfer: Transfer) -> Pixels:
    """`signal` is [height, width, 3], at full range."""
    pixels = np.empty(signal.shape, np.uint8)
    for top in range(0, len(signal), _BAND):
        light = _light(transfer).take(signal[top : top + _BAND]) @ _TO_BT709.T
        pixels[top : top + _BAND] = _srgb().take(light.astype(np.int32), mode="clip")
    return pixels


@cache
def _light(transfer: Transfer) -> NDArray[np.float32]:
    """For each 16-bit signal, its place in `_srgb`. The formulas are ITU-R BT.2100's."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == "pq":
        root = signal ** (32 / 2523)
        nits = 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2  # the nominal display's gamma, on each channel and not on luminance
    return np.asarray(nits / _WHITE_NITS / _BRIGHTEST * _STEPS, np.float32)


@cache
def _srgb() -> NDArray[np.uint8]:
    light = np.linspace(0, _BRIGHTEST, _STEPS)
    light = np.where(light <= _KNEE, light, 1 - (1 - _KNEE) * np.exp((_KNEE - light) / (1 - _KNEE)))
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * encoded), np.uint8)
