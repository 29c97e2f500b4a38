"""The LLaVA families' three ways to fit a picture to a fixed-size tower."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from visum.families.pictures import ImagePlan, cut_tiles
from visum.media.resample import Filter, Size, resize, resize_strip_with_pillow, resize_with_pillow
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes, Floats

_STRIP_RATIO = 8  # past this ratio of sides, the padding would cost far more than the picture
_BAND_PIXELS = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Square(ABC):
    side: int  # in pixels
    cells: int  # patches along a side
    filter: Filter

    @abstractmethod
    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]: ...


@dataclass(frozen=True, kw_only=True)
class CentreCrop(Square):
    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        long_side = int(self.side * max(size) / min(size))
        scaled = (self.side, long_side) if size[0] <= size[1] else (long_side, self.side)
        view = (self.side, self.side)
        yield ImagePlan(
            (self.cells**2,), (view,), lambda pixels, host: [resize(pixels, scaled, self.filter, host, view)]
        )


@dataclass(frozen=True, kw_only=True)
class PadToSquare(Square):
    colour: tuple[int, ...] = (127, 127, 127)

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        yield ImagePlan((self.cells**2,), ((self.side, self.side),), self._cut)

    def _cut(self, pixels: Bytes, backend: HostBackend) -> list[Bytes]:
        """Pillow's two passes, made one at a time, so that a panorama's huge square never exists."""
        square = max(pixels.shape[:2])
        if square > _STRIP_RATIO * min(pixels.shape[:2]):
            return [resize_strip_with_pillow(pixels, self.side, self.filter, self.colour)]
        band_rows = max(1, _BAND_PIXELS // square)
        bands = np.split(pixels, range(band_rows, len(pixels), band_rows))
        narrow = np.vstack(
            [
                resize_with_pillow(_centre(b, (square, len(b)), self.colour), (self.side, len(b)), self.filter)
                for b in bands
            ]
        )
        return [
            resize_with_pillow(_centre(narrow, (self.side, square), self.colour), (self.side, self.side), self.filter)
        ]


@dataclass(frozen=True, kw_only=True)
class AnyResolution(Square):
    """An overview, then the tiles of a padded canvas as one grid, less the padding, with a row that ends each line."""

    canvases: tuple[Size, ...]
    newline: Floats = field(repr=False, compare=False)

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        width, height = size

        def merit(canvas: Size) -> tuple[int, int]:
            scale = min(canvas[0] / width, canvas[1] / height)
            used = min(int(width * scale) * int(height * scale), width * height)
            return -used, canvas[0] * canvas[1] - used

        return (self._plan(size, canvas) for canvas in sorted(self.canvases, key=merit))

    def _plan(self, size: Size, canvas: Size) -> ImagePlan:
        (width, height), side, cells = size, self.side, self.cells
        across, down = canvas[0] // side, canvas[1] // side
        if canvas[0] / width < canvas[1] / height:
            fitted = canvas[0], min(math.ceil(height * (canvas[0] / width)), canvas[1])
        else:
            fitted = min(math.ceil(width * (canvas[1] / height)), canvas[0]), canvas[1]
        rows, columns = range(down * cells), range(across * cells)
        if width / height > len(columns) / len(rows):
            rows = _middle(rows, height * (len(columns) / width))
        else:
            columns = _middle(columns, width * (len(rows) / height))

        def cut(pixels: Bytes, backend: HostBackend) -> list[Bytes]:
            padded = _centre(resize(pixels, fitted, self.filter, backend), canvas, (0, 0, 0))
            return [resize(pixels, (side, side), self.filter, backend), *cut_tiles(padded, side)]

        def arrange(projected: Floats) -> Floats:
            overview, tiles = np.split(projected, [cells**2])
            grid = (
                tiles.reshape(down, across, cells, cells, -1).swapaxes(1, 2).reshape(down * cells, across * cells, -1)
            )
            lines = [part for row in rows for part in (grid[row, columns.start : columns.stop], self.newline)]
            return np.vstack([overview, *lines])

        tokens = cells**2 + len(rows) * (len(columns) + 1)
        return ImagePlan((tokens,), ((side, side),) * (1 + across * down), cut, arrange)


def _middle(cells: range, extent: float) -> range:
    """The cells left when as many are removed from each end. There can be one more than the extent."""
    margin = (len(cells) - int(round(extent, 7))) // 2
    return range(margin, len(cells) - margin)


def _centre(pixels: Bytes, size: Size, colour: tuple[int, ...]) -> Bytes:
    """Paste on a plain canvas. An odd spare pixel goes right or below."""
    height, width, _ = pixels.shape
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    canvas = np.empty((size[1], size[0], 3), np.uint8)
    canvas[:] = np.tile(np.array(colour, np.uint8), (size[0], 1))
    canvas[top : top + height, left : left + width] = pixels
    return canvas
