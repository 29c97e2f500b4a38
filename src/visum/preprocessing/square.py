"""Three ways to fit a picture to a tower that takes one square."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.settings import Settings
from visum.media.resample import Filter, Size, resize, resize_strip_with_pillow, resize_with_pillow
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes
from visum.preprocessing.plan import ImagePlan, Preprocessing, filter_key

_STRIP_RATIO = 8  # past this ratio of sides, the padding would cost far more than the picture
_BAND_PIXELS = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Square(Preprocessing):
    side: int  # in pixels
    cells: int  # tokens along a side
    filter: Filter = filter_key("bicubic")

    @classmethod
    def read(cls, files: ModelFiles, defaults: Mapping[str, Any] = {}, **fixed: Any) -> Self:
        square = super().read(files, defaults, **fixed)
        if not files.is_gguf:
            files.section("processor").require("do_resize", True)
            square.check(files.section("processor"))
        return square

    def check(self, processor: Settings) -> None:
        """Refuse a checkpoint whose processor does something else."""

    def edge_sizes(self) -> list[Size]:
        side = self.side  # no resize; an odd pixel to crop or pad; a reduction, with a fraction to drop
        return [(side, side), (side + 1, side), (side, side + 3), (3 * side + 1, 2 * side + 1)]


@dataclass(frozen=True, kw_only=True)
class Stretch(Square):
    filter: Filter = filter_key("bilinear")
    markers: tuple[str, str] = ("", "")  # the text before and after the rows

    def check(self, processor: Settings) -> None:
        processor.require("size", {"height": self.side, "width": self.side})
        processor.require("do_center_crop", False)

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        view, layout = (self.side, self.side), (self.markers[0], self.cells**2, self.markers[1])
        yield ImagePlan(layout, (view,), lambda pixels, host: [resize(pixels, view, self.filter, host)])


@dataclass(frozen=True, kw_only=True)
class CentreCrop(Square):
    def check(self, processor: Settings) -> None:
        processor.require("crop_size", self.side, {"height": self.side, "width": self.side})
        processor.require("size", self.side, {"shortest_edge": self.side})
        processor.require("do_center_crop", True)
        processor.require("do_pad", False)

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
                resize_with_pillow(centre_on(b, (square, len(b)), self.colour), (self.side, len(b)), self.filter)
                for b in bands
            ]
        )
        return [
            resize_with_pillow(centre_on(narrow, (self.side, square), self.colour), (self.side, self.side), self.filter)
        ]


def centre_on(pixels: Bytes, size: Size, colour: tuple[int, ...]) -> Bytes:
    """Paste on a plain canvas. An odd spare pixel goes right or below."""
    height, width, _ = pixels.shape
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    canvas = np.empty((size[1], size[0], 3), np.uint8)
    canvas[:] = np.tile(np.array(colour, np.uint8), (size[0], 1))
    canvas[top : top + height, left : left + width] = pixels
    return canvas
