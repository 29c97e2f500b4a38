"""Running the tower: views in, rows for the decoder out."""

from collections.abc import Iterator, Sequence

import numpy as np

from visum.backends import Backends
from visum.layers.tower import TowerConfig, position_table
from visum.layers.weights import Weights
from visum.ops.backend import Call, Work, complete
from visum.ops.program import Program
from visum.ops.tensor import Bytes, Floats, Ints

Grid = tuple[int, int]  # rows and columns of patches


class Encoder:
    def __init__(
        self, tower: TowerConfig, weights: Weights, program: Program, resizer: Program | None, backends: Backends
    ) -> None:
        self._tower = tower
        self._backend = backends.choose(program)
        self.executable = self._backend.compile(program)
        self.stages = {"encode": self._backend.name}
        self._resizer = None
        if resizer is None:
            self._table = position_table(tower, weights).to_float().copy()
            if tower.class_token:
                self._table[0] += weights.get("v.class_embd", tower.width).to_float()
        else:
            backend = backends.choose(resizer)
            self._resizer = backend.compile(resizer)
            self.stages["positions"] = backend.name

    def encode(self, views: Sequence[Bytes]) -> Work[Floats]:
        """The projected rows of all the views, one view after another."""
        results = []
        done = 0
        for batch in self._batches(views):
            work = self.run(batch)
            try:
                while True:
                    yield (done + next(work) * len(batch)) / len(views)
            except StopIteration as finished:
                results.append(finished.value["rows"])
            done += len(batch)
        return np.concatenate(results)

    def run(self, views: Sequence[Bytes]) -> Work[dict[str, Floats]]:
        """Every output of the program, for views that share one call."""
        grids = [self.grid(view) for view in views]
        counts = [self._tower.first_patch_row + rows * columns for rows, columns in grids]
        starts = np.cumsum([0, *counts[:-1]]).tolist()
        inputs: dict[str, Floats | Ints] = {
            "patches": np.concatenate([self.patches(view) for view in views]),
            "positions": np.concatenate([self.positions(grid) for grid in grids]),
            "groups": np.concatenate([self._groups(grid) + start for grid, start in zip(grids, starts, strict=True)]),
        }
        if self._tower.rope_theta:
            inputs["rotation"] = np.concatenate([self._rotation(grid, self._tower.rope_theta) for grid in grids])
        return self.executable.run(Call(inputs, views=counts))

    def grid(self, view: Bytes) -> Grid:
        return view.shape[0] // self._tower.patch, view.shape[1] // self._tower.patch

    def patches(self, view: Bytes) -> Floats:
        """Normalised patches row by row, each in (channel, y, x) order. Pixels past the last whole patch are unused."""
        tower, (rows, columns) = self._tower, self.grid(view)
        cut = view[: rows * tower.patch, : columns * tower.patch].reshape(rows, tower.patch, columns, tower.patch, 3)
        out = np.zeros((tower.first_patch_row + rows * columns, 3, tower.patch**2), np.float32)
        patches = out[tower.first_patch_row :]
        patches[:] = cut.transpose(0, 2, 4, 1, 3).reshape(patches.shape)
        patches -= np.array(tower.mean, np.float32)[:, None] * 255
        patches /= np.array(tower.std, np.float32)[:, None] * 255
        return out.reshape(len(out), -1)

    def positions(self, grid: Grid) -> Floats:
        return self._table if self._resizer is None else complete(self._resizer.run(Call(grid=grid)))["positions"]

    def _batches(self, views: Sequence[Bytes]) -> Iterator[list[Bytes]]:
        batch: list[Bytes] = []
        patches = 0
        for view in views:
            rows, columns = self.grid(view)
            if batch and patches + rows * columns > self._backend.patches_per_call:
                yield batch
                batch, patches = [], 0
            batch.append(view)
            patches += rows * columns
        yield batch

    def _groups(self, grid: Grid) -> Ints:
        """The rows that merge into each token: blocks row by row, and within a block row by row."""
        (rows, columns), merge = grid, self._tower.merge
        cells = np.arange(rows * columns, dtype=np.int32) + self._tower.first_patch_row
        return cells.reshape(rows // merge, merge, columns // merge, merge).swapaxes(1, 2).reshape(-1, merge**2)

    def _rotation(self, grid: Grid, theta: float) -> Floats:
        """2D rope: the first half of a head turns with the column, the second half with the row."""
        size = self._tower.head_size
        frequencies = (theta ** (-np.arange(0, size, 4) / size)).astype(np.float32)
        row, column = np.indices(grid, np.float32).reshape(2, -1, 1)
        angles = np.hstack([column * frequencies, row * frequencies])
        return np.hstack([np.cos(angles), np.sin(angles)])
