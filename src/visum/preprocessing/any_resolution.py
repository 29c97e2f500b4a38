"""LLaVA-1.6's "anyres": tiles of the canvas that suits the picture best."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.settings import Settings
from visum.errors import ModelError
from visum.layers.weights import Weights
from visum.media.resample import Size, resize
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes, Floats
from visum.preprocessing.plan import ImagePlan, cut_tiles
from visum.preprocessing.square import Square, centre_on

NEWLINE = "v.image_newline"
PINPOINTS_KEY = "image_grid_pinpoints"  # heights and widths in turn, flat or in pairs


def _canvases(reading: Reading) -> tuple[Size, ...]:
    settings, top, tile = reading.settings, reading.files.section("top"), reading.so_far.side
    top.require("mm_patch_merge_type", "spatial_unpad")
    top.require("use_image_newline_parameter", True)
    pinpoints = np.array(settings.raw(PINPOINTS_KEY) or top.raw(PINPOINTS_KEY), object).ravel().tolist()
    sides = Settings({PINPOINTS_KEY: pinpoints}, settings.origin).integers(PINPOINTS_KEY)
    if not sides or len(sides) % 2 or any(not 0 < side < 1 << 14 or side % tile for side in sides):
        raise ModelError(f"{settings.origin}: {PINPOINTS_KEY} must be pairs of multiples of {tile}. Correct it.")
    return tuple(zip(sides[1::2], sides[::2], strict=True))


def _gguf_keys(tiling: "AnyResolution") -> dict[str, Any]:
    pinpoints = [side for canvas in tiling.canvases for side in canvas[::-1]]
    return {PINPOINTS_KEY: pinpoints, "mm_patch_merge_type": "spatial_unpad"}


def _newline(reading: Reading) -> Floats:
    tensors = reading.files.tensors
    if "model.image_newline" in tensors:  # in older GGUF files
        tensors[NEWLINE] = tensors.pop("model.image_newline")
    weights = Weights(tensors, reading.files.origin)
    return weights.get(NEWLINE, weights.get("mm.2.weight", None, None).shape[0]).to_float().copy()


@dataclass(frozen=True, kw_only=True)
class AnyResolution(Square):
    """An overview, then the tiles of a padded canvas as one grid, less the padding, with a row that ends each line."""

    held_tensors = (NEWLINE,)
    inert_keys = "do_center_crop"

    canvases: tuple[Size, ...] = key(_canvases, _canvases, write=_gguf_keys)
    newline: Floats = key(_newline, _newline, repr=False, compare=False)

    def check(self, processor: Settings) -> None:
        square = {"height": self.side, "width": self.side}
        processor.require("crop_size", self.side, square)
        processor.require("size", self.side, {"shortest_edge": self.side}, square)

    def edge_sizes(self) -> list[Size]:
        side = self.side  # one tile, then two; odd padding, which is then removed
        return [(side, side), (side + 1, side), (side - 1, 2 * side + 1), (2 * side, side // 2 + 1)]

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
            padded = centre_on(resize(pixels, fitted, self.filter, backend), canvas, (0, 0, 0))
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
