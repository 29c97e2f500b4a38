"""What a back end provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from visum.ops.capabilities import Capabilities
from visum.ops.program import GRID_ROWS, ONE_ROW, Op, Program
from visum.ops.span import Span
from visum.ops.state import SequenceState
from visum.ops.tensor import Bytes, Floats, Ints

Precision = Literal["exact", "fast"]
Result = TypeVar("Result")

# Long work is a generator. It yields the share that is done, several times a second, and returns its result. Between
# yields the caller can show progress, serve other requests or drop the work.
Work: TypeAlias = Generator[float, None, Result]


def complete(work: Work[Result]) -> Result:
    try:
        while True:
            next(work)
    except StopIteration as finished:
        result: Result = finished.value
        return result


@dataclass(frozen=True)
class Call:
    """The run-time values of one replay."""

    inputs: Mapping[str, Floats | Ints] = field(default_factory=dict)  # each [rows, width] and C-contiguous
    spans: Sequence[Span] = ()  # for the ops that have a slot; each state has reserved its span's rows
    grid: tuple[int, int] = (0, 0)  # rows and columns, for Interpolate

    def row_counts(self, program: Program) -> dict[str, int]:
        counts = {value.rows: len(self.inputs[name]) for name, value in program.inputs.items()}
        return counts | {GRID_ROWS: self.grid[0] * self.grid[1], ONE_ROW: 1}


@dataclass(frozen=True)
class Taps:
    """An 8-bit filter along one axis: `out[i] = clip((weights[i] . in[starts[i]:] + half) >> shift)`."""

    starts: Ints  # [outputs]; no window reaches past the input's end
    weights: NDArray[np.int16]  # [outputs, taps]
    shift: int


class Executable(ABC):
    """A program with its weights in place. Starting a run abandons any earlier one that is unfinished."""

    pause_seconds = math.inf  # asks a run, even one that has begun, to yield this soon if it can

    @abstractmethod
    def run(self, call: Call) -> Work[dict[str, Floats]]:
        """Compute the program's outputs, as arrays that the caller owns. The caller advances each state's length."""

    @abstractmethod
    def new_state(self) -> SequenceState:
        """An empty sequence for this program's spans."""


class Backend(ABC):
    name: str  # the back end, then what it runs on: "cpu/avx2"
    capabilities: Capabilities
    patches_per_call = 1024  # views share an encoder call up to this many patches
    rows_per_step = 512  # a prompt is read in chunks of this many rows
    draft_rows = 32  # the most that one sequence has in a step that checks a draft
    row_cost = 0.1  # roughly what a further row adds to a decoder step, as a share of it
    batch_invariant = False  # whether a row's result is the same to the bit, whatever rows are beside it

    def declines(self, op: Op) -> str | None:
        """What the op needs that this back end lacks, or None. It never runs something similar instead."""
        return self.capabilities.lack(op)

    @staticmethod  # noqa: B027 (most have nothing to do)
    def release_memory() -> None:
        """Called once a model's executables have been dropped, for memory that does not go back with them."""

    @abstractmethod
    def operations_per_second(self) -> float:
        """Roughly what its GEMMs reach, to estimate a long wait."""

    @abstractmethod
    def compile(self, program: Program) -> Executable:
        """Load the weights of a program, none of whose ops is declined."""


class HostBackend(Backend):
    """A back end that works in main memory, and so also prepares pictures."""

    @abstractmethod
    def resample(self, pixels: Bytes, taps: Taps, axis: int) -> Bytes:
        """Filter [height, width, 3] pixels along axis 0 or 1. Safe from any thread."""
