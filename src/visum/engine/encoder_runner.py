"""Running the tower and the projector: views in, rows for the decoder out."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from visum.backends import Backends
from visum.layers.encoder_graph import EncoderGraph, Grid, Views
from visum.media.resample import Size
from visum.ops.backend import Call, Work, complete
from visum.ops.program import Attention, Linear
from visum.ops.tensor import Bytes, Floats

_SAMPLE_STEP = 13  # pixels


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
        """The projected rows of all the views, one view after another. Identical views are encoded once."""
        originals = self.originals(views)
        encoded: dict[int, Floats] = {}  # by the first view of a batch
        results = []
        done, total = 0, len(set(originals))
        for batch in self._batches(views, originals):
            if batch[0] not in encoded:
                work = self.run([views[index] for index in batch])
                try:
                    while True:
                        yield (done + next(work) * len(batch)) / total
                except StopIteration as finished:
                    encoded[batch[0]] = finished.value["rows"]
                done += len(batch)
            results.append(encoded[batch[0]])
        return results[0] if len(results) == 1 else np.concatenate(results)

    def originals(self, views: Sequence[Bytes]) -> list[int]:
        """For each view, the index of the first that has the same pixels. A sample of them tells most views apart."""
        alike: dict[object, list[int]] = {}
        originals = []
        for index, view in enumerate(views):
            earlier = alike.setdefault((view.shape, view[::_SAMPLE_STEP, ::_SAMPLE_STEP].tobytes()), [])
            originals.append(next((other for other in earlier if np.array_equal(views[other], view)), index))
            if originals[-1] == index:
                earlier.append(index)
        return originals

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

    def _batches(self, views: Sequence[Bytes], originals: Sequence[int]) -> Iterator[list[int]]:
        """A view that comes again has a call to itself, whose rows can then be used whole."""
        batch: list[int] = []
        patches, most, copies = 0, self._backend.patches_per_call, Counter(originals)
        for index in originals:
            count = most if copies[index] > 1 else math.prod(self.graph.grid(views[index]))
            if batch and patches + count > most:
                yield batch
                batch, patches = [], 0
            batch.append(index)
            patches += count
        yield batch
