"""Values to quantised blocks. native/quantise.cpp searches; this says where, for each type."""

import ctypes
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from visum.backends.cpu import abi
from visum.backends.cpu.engine import Engine
from visum.backends.cpu.threads import usable_cpus
from visum.checkpoint.gguf_writer import round_to
from visum.ops.block_layouts import Blocks
from visum.ops.tensor import Bytes, Floats
from visum.ops.weight_types import IQ4_LEVELS, WeightType

# Large weights matter more to the answer than their squared error says, and plain least squares would clip them.
_EMPHASIS = 0.5


@dataclass(frozen=True)
class _Grid:
    """The numbers that a type can store."""

    sub_block: int
    lowest: int  # level. Where it is 0, the type has minimums
    highest: int
    lowest_sub: int = 1  # sub-scale or sub-minimum
    highest_sub: int = 1
    non_linear: bool = False

    @cached_property
    def reaches(self) -> Floats:
        """The levels on which to try a sub-block's extremes: from a little beyond the last ones to some way inside."""
        if self.lowest == 0:
            shifts = np.linspace(-0.6, 0.6, 6) * (self.highest / 15) ** 0.5
            return np.array([(low, self.highest + high) for low in shifts for high in shifts], np.float32)
        beyond = 1 + (0.12 if self.non_linear else 0.9 / -self.lowest)
        ends = np.outer([self.lowest, self.highest], np.linspace(0.78, beyond, 16)).ravel()
        return np.stack([np.zeros_like(ends), ends], axis=1).astype(np.float32)


_GRIDS = {
    "Q4_0": _Grid(32, -8, 7),
    "Q4_1": _Grid(32, 0, 15),
    "Q5_0": _Grid(32, -16, 15),
    "Q5_1": _Grid(32, 0, 31),
    "IQ4_NL": _Grid(32, -127, 113, non_linear=True),
    "IQ4_XS": _Grid(32, -127, 113, -32, 31, non_linear=True),
    "Q2_K": _Grid(16, 0, 3, 0, 15),
    "Q3_K": _Grid(16, -4, 3, -32, 31),
    "Q4_K": _Grid(32, 0, 15, 0, 63),
    "Q5_K": _Grid(32, 0, 31, 0, 63),
    "Q6_K": _Grid(16, -32, 31, -128, 127),
}


class Quantiser:
    """The result depends on neither the thread count nor the instruction set."""

    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads

    @cached_property
    def _engine(self) -> Engine:
        return Engine(abi.chosen_instruction_set(), self._threads or usable_cpus(), exact=True)

    def __call__(self, values: Floats, kind: WeightType) -> Bytes:
        """Finite values, in whole blocks, as the bytes that a file stores."""
        if kind.name not in _GRIDS:  # floats and Q8_0, where rounding is all that there is to do
            return np.ascontiguousarray(round_to(values, kind)).view(np.uint8)
        grid, table = _GRIDS[kind.name], IQ4_LEVELS.astype(np.int8)
        values = np.require(values, np.float32, ["C", "A"]).reshape(-1, kind.block)
        levels, factors = np.empty(values.shape, np.uint8), np.empty((len(values), 2), np.float32)
        sub_factors = np.empty((len(values), 2, kind.block // grid.sub_block), np.int8)
        job = abi.QuantiseJob(
            *(values.ctypes.data, grid.reaches.ctypes.data, table.ctypes.data if grid.non_linear else None),
            *(levels.ctypes.data, factors.ctypes.data, sub_factors.ctypes.data),
            *(len(values), kind.block, grid.sub_block, len(grid.reaches)),
            *(grid.lowest, grid.highest, grid.lowest_sub, grid.highest_sub, grid.lowest == 0, _EMPHASIS),
        )
        abi.check(self._engine.library.visum_quantise(self._engine.handle, ctypes.byref(job)))
        return Blocks(levels, factors[:, :1], factors[:, 1:], sub_factors[:, 0], sub_factors[:, 1]).pack(kind)
