"""What a tower's and a projector's forward pass is recorded on: the patches, positions and segments of some views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from visum.layers.graph import Graph, Node, gather
from visum.layers.rope import GridRope
from visum.layers.weights import Weights
from visum.ops import program as ops
from visum.ops.program import Program, Value
from visum.ops.tensor import Bytes, Floats, Ints, Tensor


class Grid(NamedTuple):
    """Of patches."""

    rows: int
    columns: int

    @property
    def cells(self) -> Ints:
        """Each patch's row and column, row by row."""
        return np.indices(self, np.int32).reshape(2, -1).T

    def blocks(self, side: int) -> Ints:
        """The patches of each whole side x side block: blocks row by row, and within a block row by row."""
        down, across = self.rows // side, self.columns // side
        cells = np.arange(self.rows * self.columns, dtype=np.int32).reshape(self)[: down * side, : across * side]
        return cells.reshape(down, side, across, side).swapaxes(1, 2).reshape(-1, side**2)


@dataclass(frozen=True)
class Views:
    """The views that share one call."""

    pixels: Sequence[Bytes]  # with six channels for a pair of video frames
    grids: Sequence[Grid]
    resized_table: Callable[[Grid], Floats]  # runs `EncoderGraph.table_resizer`
    patches: dict[int, Floats] = field(default_factory=dict)  # by frame, once they have been made


class EncoderGraph(Graph[Views]):
    """Rows are one view's after another's: a class token's, if there is one, and then its patches row by row."""

    def __init__(self, weights: Weights, patch: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(weights)
        self.patch = patch
        self._mean, self._std = (np.array(values, np.float32)[:, None] * 255 for values in (mean, std))
        self.first_patch_row = 0  # the one place that says which of a view's rows are patches; 1 with a class token
        self.table_resizer: Program | None = None  # a stage of its own, so that it can run on another back end

    def grid(self, view: Bytes) -> Grid:
        return Grid(view.shape[0] // self.patch, view.shape[1] // self.patch)

    def view_rows(self, grid: Grid) -> int:
        return self.first_patch_row + grid.rows * grid.columns

    def normalised_patches(self, view: Bytes) -> Floats:
        """Each in (channel, y, x) order. A class token's row is blank. Pixels past the last whole patch are unused."""
        patch, (rows, columns) = self.patch, self.grid(view)
        cut = view[: rows * patch, : columns * patch].reshape(rows, patch, columns, patch, 3)
        out = np.zeros((self.first_patch_row + rows * columns, 3, patch**2), np.float32)
        patches = out[self.first_patch_row :]
        patches[:] = cut.transpose(0, 2, 4, 1, 3).reshape(patches.shape)
        patches -= self._mean
        patches /= self._std
        return out.reshape(len(out), -1)

    def patches(self, frame: int = 0) -> Node:
        """Frame 1 is the later of a video's pair. A still picture fills both frames, with the same array."""

        def make(views: Views) -> Floats:
            own = frame if any(view.shape[2] > 3 for view in views.pixels) else 0
            if own not in views.patches:
                frames = (view[:, :, -3:] if own else view[:, :, :3] for view in views.pixels)
                views.patches[own] = _joined(map(self.normalised_patches, frames))
            return views.patches[own]

        return self.input("later patches" if frame else "patches", "patches", 3 * self.patch**2, make)

    def per_view(self, name: str, rows: str, width: int, make: Callable[[Grid], Any], *, integer: bool = False) -> Node:
        """An input whose rows follow from each view's grid."""
        kind: Any = np.int32 if integer else np.float32
        return self.input(
            name,
            rows,
            width,
            lambda views: np.ascontiguousarray(_joined(map(make, views.grids)), kind).reshape(-1, width),
            integer=integer,
        )

    def indexes(self, name: str, rows: str, width: int, make: Callable[[Grid], Ints]) -> Node:
        """For `gather`. `make` gives patch numbers within one view."""

        def make_all(views: Views) -> Ints:
            starts = np.cumsum([self.first_patch_row, *map(self.view_rows, views.grids)]).tolist()
            parts = (make(grid) + start for grid, start in zip(views.grids, starts, strict=False))
            return np.ascontiguousarray(_joined(parts), np.int32).reshape(-1, width)

        return self.input(name, rows, width, make_all, integer=True)

    def fixed_positions(self, width: int, table: Callable[[], Floats]) -> Node:
        """The same rows for every view. `table` is called once, at the first call."""
        read = cache(table)
        return self.per_view("positions", "patches", width, lambda grid: read())

    def resized_positions(self, table: Tensor, mode: Literal["bilinear", "bicubic"], **options: bool) -> Node:
        """A [rows, columns, width] table, resized to each view's grid with Interpolate's options."""
        self.table_resizer = resizer = Program()
        width = table.shape[2]
        resizer.outputs["positions"] = resizer.add(ops.Interpolate(Value(ops.GRID_ROWS, width), table, mode, **options))
        return self.input("positions", "patches", width, lambda views: _joined(map(views.resized_table, views.grids)))

    def attend(
        self,
        queries: Node,
        keys: Node,
        values: Node,
        heads: int,
        rope: GridRope | None = None,
        *,
        scale: float | None = None,
        segments: Node | None = None,
        cells: Callable[[Grid], Ints] = lambda grid: grid.cells,
    ) -> Node:
        """Within each view, or each of `segments`. `cells` says where the rows lie, if they are in another order."""
        size = queries.width // heads
        if not queries.width == keys.width == values.width == heads * size or (rope and rope.size > size):
            raise self.weights.damaged(f"a vision width of {queries.width} cannot be split into {heads} heads")
        segments = segments or self.per_view("views", "views", 1, lambda grid: [self.view_rows(grid)], integer=True)
        operands = queries.value, keys.value, values.value, segments.value
        attention = ops.Attention(queries.like(), *operands, heads, size**-0.5 if scale is None else scale)
        if rope:
            rotation = self.per_view("rotation", "patches", rope.size, lambda grid: rope.rotation(cells(grid)))
            attention.rotation, attention.pairing = rotation.value, rope.pairing
        return self.add(attention)

    def merge(self, x: Node, side: int, *, mean: bool = False) -> Node:
        """One row for each side x side block of patches, which it joins or averages. A class token is dropped."""
        if side == 1 and not self.first_patch_row:
            return x
        return gather(
            x, self.indexes(f"blocks of {side}", "tokens", side**2, lambda grid: grid.blocks(side)), mean=mean
        )

    def tap(self, x: Node) -> Node:
        """Note the tower's next hidden state, for `visum verify`. State k is the output of the first k blocks."""
        self.program.taps[f"state {len(self.program.taps)}"] = x.value
        return x


def _joined(parts: Any) -> Any:
    arrays = list(parts)
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
