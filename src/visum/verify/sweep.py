"""Pictures at the sizes where a family's rounding, tiling and antialiasing change."""

import numpy as np
from PIL import Image

from visum.families.base import Family
from visum.media.resample import Size
from visum.ops.tensor import Bytes

_NOISE = 24  # grey levels


def sweep_sizes(family: Family) -> list[Size]:
    """Tiny, wide and tall for all, then the family's own."""
    return list(dict.fromkeys([(23, 14), (1021, 87), (131, 701), *family.preprocessing.edge_sizes()]))


def picture_at(pixels: Bytes, size: Size) -> Bytes:
    """The picture stretched, with seeded grain so that a filter's fault shows even on a plain one."""
    stretched = np.asarray(Image.fromarray(pixels).resize(size))
    grain = np.random.default_rng(size).integers(-_NOISE, _NOISE + 1, stretched.shape, np.int16)
    return np.asarray(np.clip(stretched + grain, 0, 255), np.uint8)
