"""A weight as its file stores it: raw bytes, a number format and a shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from visum.ops.weight_types import F32, WeightType

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Bytes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Tensor:
    """Nothing is read or copied until `stored` or `to_float` is called."""

    type: WeightType
    shape: tuple[int, ...]  # NumPy order; a matrix is [outputs, inputs]
    data: Bytes = field(repr=False)  # flat, usually a view of a memory map
    release: Callable[[], None] = field(default=lambda: None, repr=False)  # drops mapped pages; they reload on use
    row_order: Ints | None = field(default=None, repr=False)  # which rows of `data` make up the tensor

    @classmethod
    def from_floats(cls, values: NDArray[np.floating]) -> "Tensor":
        return cls(F32, values.shape, np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8))

    @property
    def nbytes(self) -> int:
        return self.type.size(math.prod(self.shape))

    def stored(self, rows: slice | Ints = slice(None)) -> Bytes:
        """The stored bytes of some entries of the first axis, as [entries, bytes]."""
        if len(self.shape) == 1 and self.type.block > 1:
            return self.data.reshape(-1, self.type.block_bytes)[rows]
        table = self.data.reshape(-1, self.type.size(math.prod(self.shape[1:])))
        return table[rows if self.row_order is None else self.row_order[rows]]

    def to_float(self, rows: slice | Ints = slice(None)) -> Floats:
        return self.type.dequantise(self.stored(rows)).reshape(-1, *self.shape[1:])

    def take_rows(self, rows: Ints) -> "Tensor":
        """The chosen entries of the first axis, in the given order."""
        order = rows if self.row_order is None else self.row_order[rows]
        return replace(self, shape=(len(rows), *self.shape[1:]), row_order=order)

    def reshape(self, *shape: int) -> "Tensor":
        return replace(self, shape=shape, data=self.stored().reshape(-1), row_order=None)
