"""Running the tower and the projector: views in, rows for the decoder out."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from visum.backends import Backends
from visum.layers.encoder_graph import EncoderGraph, Grid, Views
from visum.media.resample import Size
from visum.ops.backend import Call, Work, complete
from visum.ops.program import Attention, Linear
from visum.ops.tensor import Bytes, Floats


class EncoderRunner:
    def __init__(self, graph: EncoderGraph, backends: Backends) -> None:
        self.graph = graph
        self._backend = backends.choose(graph.program)
        self.executable = self._backend.compile(graph.program)
        self.stages = {"encode": self._backend.name}
        if graph.table_resizer:
            backend = backends.choose(graph.table_resizer)
            self._resizer = backend.compile(graph.table_resizer)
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
        return results[0] if len(results) == 1 else np.concatenate(results)

    def run(self, views: Sequence[Bytes]) -> Work[dict[str, Floats]]:
        """Every output of the program, for views that share one call."""
        return self.executable.run(Call(self.inputs(views)))

    def inputs(self, views: Sequence[Bytes]) -> dict[str, Any]:
        return self.graph.make_inputs(Views(views, [self.graph.grid(view) for view in views], self._resized_table))

    def patches(self, view: Size) -> int:
        return math.prod(side // self.graph.patch for side in view)

    def estimate_seconds(self, view: Size) -> float:
        """From the tower's arithmetic. Attention over windows, not whole views, is left out."""
        patches, program, operations = self.patches(view), self.graph.program, 0
        for op in program.ops:
            if isinstance(op, Linear) and op.out.rows == "patches":
                operations += 2 * patches * op.x.width * op.out.width
            elif isinstance(op, Attention) and op.segments is program.inputs.get("views"):
                operations += 4 * patches**2 * op.out.width
        return operations / self._backend.operations_per_second()

    def _resized_table(self, grid: Grid) -> Floats:
        return complete(self._resizer.run(Call(grid=grid)))["positions"]

    def _batches(self, views: Sequence[Bytes]) -> Iterator[list[Bytes]]:
        batch: list[Bytes] = []
        patches = 0
        for view in views:
            count = math.prod(self.graph.grid(view))
            if batch and patches + count > self._backend.patches_per_call:
                yield batch
                batch, patches = [], 0
            batch.append(view)
            patches += count
        yield batch
