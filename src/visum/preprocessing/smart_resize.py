"""Qwen's preprocessing: the whole picture, stretched to the nearest whole tokens within two limits of area."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.model_files import ModelFiles
from visum.errors import ImageError, ModelError
from visum.media.resample import Filter, Size, resize
from visum.preprocessing.plan import ImagePlan, Preprocessing, filter_key

_THINNEST = 200  # the reference's limit
_MOST_PIXELS = 1 << 28


def stated_area(name: str, edge: str, frames: int = 1) -> Callable[[Reading], int]:
    """`size` calls its areas edges. `min_pixels` and `max_pixels`, where present, win over it."""

    def in_checkpoint(reading: Reading) -> int:
        size = reading.settings.section("size")
        stated = [
            home.integer(own) for home, own in ((reading.settings, name), (size, name), (size, edge)) if own in home
        ]
        return max((stated[0] if stated else size.integer(edge, reading.default)) // frames, 1)

    return in_checkpoint


def area_key(name: str, edge: str, default: int, *, frames: int = 1, gguf_default: int | None = None) -> Any:
    return key(stated_area(name, edge, frames), f"image_{name}", default, gguf_default=gguf_default or default)


def smart_size(size: Size, unit: int, least: int, most: int, frames: int = 1) -> Size:
    """Whole units: the nearest (Python's round takes halves to even), unless that leaves the limits of area."""
    area = frames * size[0] * size[1]
    columns, rows = (round(side / unit) for side in size)
    if frames * columns * rows * unit**2 > most:
        columns, rows = (max(1, math.floor(side / math.sqrt(area / most) / unit)) for side in size)
    elif frames * columns * rows * unit**2 < least:
        columns, rows = (math.ceil(side * math.sqrt(least / area) / unit) for side in size)
    return columns * unit, rows * unit


@dataclass(frozen=True, kw_only=True)
class SmartResize(Preprocessing):
    only = {"do_resize": (True,), "temporal_patch_size": (2,)}

    unit: int  # the side of one token, in pixels
    markers: tuple[str, str] = ("<|vision_start|>", "<|vision_end|>")
    min_pixels: int = area_key("min_pixels", "shortest_edge", 65536)
    max_pixels: int = area_key("max_pixels", "longest_edge", 16777216)
    filter: Filter = filter_key("bicubic")

    def __post_init__(self) -> None:
        if self.min_pixels > _MOST_PIXELS:
            raise ModelError(f"the model's settings enlarge pictures to {self.min_pixels} pixels. Check the files.")

    @classmethod
    def for_tower(cls, files: ModelFiles, patch: int, merge: int) -> Self:
        files.section("processor").require("patch_size", patch)
        files.section("processor").require("merge_size", merge)
        return cls.read(files, unit=patch * merge)

    def enlarged(self, size: Size) -> Size:
        """Some references first scale up a picture with a side under one token."""
        return size

    def reference_size(self, size: Size) -> Size:
        return smart_size(size, self.unit, self.min_pixels, self.max_pixels)

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        if max(size) > _THINNEST * min(size):
            raise ImageError(f"a {size[0]}x{size[1]} picture is too thin for this model. Crop it to {_THINNEST} to 1.")
        size = self.enlarged(size)
        yield self._plan(self.reference_size(size))
        if budget is not None:  # as if max_pixels were lower. A side that was raised to one token needs the cut
            scale = math.sqrt(budget * self.unit**2 / math.prod(size))
            columns, rows = (min(max(1, math.floor(side * scale / self.unit)), budget) for side in size)
            yield self._plan((columns * self.unit, rows * self.unit))

    def edge_sizes(self) -> list[Size]:
        unit, least = self.unit, math.isqrt(self.min_pixels) // self.unit + 1
        even = least + least % 2  # one half goes down to even, and one up
        return [(even * unit + unit // 2, (even + 1) * unit + unit // 2), ((least - 2) * unit or 1, least * unit)]

    def _plan(self, view: Size) -> ImagePlan:
        rows, columns = view[1] // self.unit, view[0] // self.unit
        layout = self.markers[0], rows * columns, self.markers[1]
        return ImagePlan(
            layout, (view,), lambda pixels, host: [resize(pixels, view, self.filter, host)], grid=(rows, columns)
        )
