"""Pixtral's preprocessing: scaled down to a longest side, then stretched up to whole patches or tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from visum.checkpoint.key_table import key
from visum.media.resample import Filter, Size, resize
from visum.preprocessing.plan import ImagePlan, Preprocessing, filter_key


@dataclass(frozen=True, kw_only=True)
class LongestSide(Preprocessing):
    only = {"do_resize": (True,)}
    inert_keys = "patch_size"

    unit: int  # the side of one token, in pixels
    step: int  # sides are rounded up to this. Patches past the last whole token are encoded, and then dropped
    row_markers: tuple[str, str] | None = None  # after each row of tokens, and instead after the last
    longest: int = key(lambda reading: reading.settings.section("size").integer("longest_edge", 1024), "image_size")
    filter: Filter = filter_key("bicubic")

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        yield self._plan(size, self.longest)
        for tokens in range(min(self.longest, max(size)) // self.unit, 0, -1) if budget else ():
            yield self._plan(size, tokens * self.unit)

    def edge_sizes(self) -> list[Size]:
        unit, longest = self.unit, self.longest  # whole tokens; an odd patch; rounded up; a reduction
        return [(4 * unit, 3 * unit), (4 * unit + 1, 3 * unit + unit // 2 + 1), (longest + 1, 2 * unit + 1)]

    def _plan(self, size: Size, longest: int) -> ImagePlan:
        ratio = max(max(size) / longest, 1)
        # The reference leaves a sliver with no tokens at all. Here it gets one row or column.
        width, height = (max(math.ceil(math.floor(side / ratio) / self.step) * self.step, self.unit) for side in size)
        columns, rows = width // self.unit, height // self.unit
        layout: tuple[str | int, ...] = (rows * columns,)
        if self.row_markers:
            layout = (*(columns, self.row_markers[0]) * (rows - 1), columns, self.row_markers[1])
        return ImagePlan(
            layout, ((width, height),), lambda pixels, host: [resize(pixels, (width, height), self.filter, host)]
        )
