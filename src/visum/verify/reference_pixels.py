"""Views again, from the four ways in which transformers' processors lay out `pixel_values`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from visum.layers.encoder_graph import Grid
from visum.ops.tensor import Floats


class Pixels(NamedTuple):
    views: list[Floats]  # [height, width, 3], as far as whole patches reach
    rows: Any = slice(None)  # those of a flattened batch that are no padding: view by view, and row by row


def read_pixels(inputs: Mapping[str, Any], patch: int, merge: int) -> Pixels:
    """A processor's other outputs tell the layout."""
    values = inputs["pixel_values"].numpy()
    if "image_grid_thw" in inputs:
        return _one_sequence(values, Grid(*inputs["image_grid_thw"][0, 1:].tolist()), patch, merge)
    if "spatial_shapes" in inputs:
        return _padded(values, [Grid(*shape).cells for shape in inputs["spatial_shapes"].tolist()])
    if "image_position_ids" in inputs:  # column and row, or -1 for padding
        return _padded(values, list(inputs["image_position_ids"].numpy()[..., ::-1]))
    height, width = (side // patch * patch for side in values.shape[-2:])
    return Pixels(list(values.reshape(-1, *values.shape[-3:])[:, :, :height, :width].transpose(0, 2, 3, 1)))


def _one_sequence(values: Floats, grid: Grid, patch: int, merge: int) -> Pixels:
    """Flat patches are (channel, frame, y, x) and come block by block. Those that keep their axes come row by row."""
    rows = np.argsort(grid.blocks(merge if values.ndim == 2 else 1), axis=None)
    patches = values.reshape(len(values), 3, -1, patch, patch)[rows, :, 0]
    return Pixels([_joined(patches.transpose(0, 2, 3, 1), grid)], rows)


def _padded(values: Floats, cells: list[Any]) -> Pixels:
    """[views, patches and padding, (y, x, channel)]. `cells` has each patch's row and column."""
    views, kept, patch = [], [], math.isqrt(values.shape[2] // 3)
    for number, (patches, places) in enumerate(zip(values, cells, strict=True)):
        rows = np.lexsort(places.T[::-1])[np.count_nonzero(places[:, 0] < 0) :]
        views.append(_joined(patches[rows].reshape(-1, patch, patch, 3), Grid(*(places.max(axis=0) + 1).tolist())))
        kept.append(rows + number * len(patches))
    return Pixels(views, np.concatenate(kept))


def _joined(patches: Floats, grid: Grid) -> Floats:
    patch = patches.shape[1]
    return patches.reshape(*grid, patch, patch, 3).swapaxes(1, 2).reshape(grid.rows * patch, grid.columns * patch, 3)
