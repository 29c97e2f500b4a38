"""Pictures at the sizes where a family's rounding, tiling and antialiasing change."""

import math

import numpy as np
from PIL import Image

from visum.families.base import Family
from visum.families.lfm2_vl import SmartResize
from visum.families.llava_pictures import AnyResolution, Square
from visum.families.locate_anything import NativeSize
from visum.families.smolvlm import Tiling
from visum.media.resample import Size
from visum.ops.tensor import Bytes

_NOISE = 24  # grey levels


def sweep_sizes(family: Family) -> list[Size]:
    """Tiny, wide and tall for all, then the family's own."""
    sizes = [(23, 14), (1021, 87), (131, 701)]
    match family.preprocessing:
        case Tiling(long_side=long, tile=tile):
            sizes += [(long, tile), (long, tile + 1)]  # no resize at all; rounded up into a second row of tiles
            sizes += [(tile - 1, long), (2 * long + 1, tile + 3)]  # an odd short side; a reduction
        case SmartResize(unit=unit) as smart:
            least, most = math.isqrt(smart.min_tokens), math.isqrt(smart.max_tokens)
            untiled = math.isqrt(int(smart.max_tokens * smart.tolerance))
            half, even = unit // 2, least + least % 2
            sizes += [(even * unit + half, (even + 1) * unit + half)]  # one half goes down to even, and one up
            sizes += [(least * unit - half - 1, least * unit), (most * unit + half + 1, most * unit)]  # token limits
            sizes += [(untiled * unit + half + step,) * 2 for step in (-1, 1)]  # on each side of tiling
            sizes += [(most * unit, (family.tower.table[0] - 2) * family.tower.patch)]  # positions are reduced
        case AnyResolution(side=side):
            sizes += [(side, side), (side + 1, side)]  # one tile, then two
            sizes += [(side - 1, 2 * side + 1), (2 * side, side // 2 + 1)]  # odd padding, which is then removed
        case Square(side=side):
            sizes += [(side, side), (side + 1, side), (side, side + 3)]  # no resize; an odd pixel to crop or pad
            sizes += [(3 * side + 1, 2 * side + 1)]  # a reduction, with a fraction to drop
        case NativeSize(patch=patch):
            unit, table = 2 * patch, family.tower.table[1] * patch
            sizes += [(8 * unit, 6 * unit), (8 * unit + 1, 6 * unit - 1)]  # whole tokens; rounded up
            sizes += [(table, 2 * unit), (table + 1, 2 * unit)]  # the position table kept, then enlarged
    return list(dict.fromkeys(sizes))


def picture_at(pixels: Bytes, size: Size) -> Bytes:
    """The picture stretched, with seeded grain so that a filter's fault shows even on a plain one."""
    stretched = np.asarray(Image.fromarray(pixels).resize(size))
    grain = np.random.default_rng(size).integers(-_NOISE, _NOISE + 1, stretched.shape, np.int16)
    return np.asarray(np.clip(stretched + grain, 0, 255), np.uint8)
