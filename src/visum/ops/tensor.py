"""A weight as its file stores it: raw bytes, a number format and a shape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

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
    reader: Callable[[slice | Ints], Bytes] | None = field(default=None, repr=False)  # see `derived`

    @classmethod
    def from_floats(cls, values: NDArray[np.floating]) -> "Tensor":
        return cls(F32, values.shape, np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8))

    @classmethod
    def derived(
        cls, kind: WeightType, shape: tuple[int, ...], read: Callable[[Ints], Bytes], sources: Sequence["Tensor"]
    ) -> "Tensor":
        """One that is computed from others whenever it is read. `read` gives what `stored` does, for these entries."""

        def release() -> None:
            for own in {source.release for source in sources}:
                own()

        numbers = np.arange(shape[0], dtype=np.int32)
        return cls(kind, shape, np.empty(0, np.uint8), release, None, lambda rows: read(numbers[rows]))

    @classmethod
    def stack(cls, entries: Sequence["Tensor"]) -> "Tensor":
        """Tensors of one type and shape along a new first axis."""
        shape = len(entries), *entries[0].shape
        return cls.derived(
            entries[0].type, shape, lambda rows: np.stack([entries[i].stored().ravel() for i in rows]), entries
        )

    @property
    def nbytes(self) -> int:
        return self.type.size(math.prod(self.shape))

    def stored(self, rows: slice | Ints = slice(None)) -> Bytes:
        """The stored bytes of some entries of the first axis, as [entries, bytes]."""
        if self.reader:
            return self.reader(rows if self.row_order is None else self.row_order[rows])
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

    def entry(self, index: int) -> "Tensor":
        """One entry of the first axis, such as an expert's matrix."""
        return Tensor(self.type, self.shape[1:], self.stored(slice(index, index + 1)).reshape(-1), self.release)

    def map_entries(self, change: Callable[["Tensor"], "Tensor"], shape: tuple[int, ...]) -> "Tensor":
        """With each entry of the first axis changed, when it is read, into one of this shape and the same type."""

        def read(rows: Ints) -> Bytes:
            return np.stack([change(self.entry(index)).stored().ravel() for index in rows])

        return self.derived(self.type, (self.shape[0], *shape), read, [self])

    def take_columns(self, columns: slice | Ints) -> "Tensor":
        """Of a matrix, when it is read: in its own type if that has no blocks, and else in float32."""
        kind, count = self.type if self.type.block == 1 else F32, len(np.arange(self.shape[1])[columns])

        def read(rows: Ints) -> Bytes:
            return np.ascontiguousarray(self._entries(rows)[:, columns]).view(np.uint8)

        return self.derived(kind, (self.shape[0], count), read, [self])

    def transposed(self) -> "Tensor":
        """A copy of a matrix, of the type that `take_columns` gives."""
        data = np.ascontiguousarray(self._entries(slice(None)).T).view(np.uint8).reshape(-1)
        return Tensor(self.type if self.type.block == 1 else F32, self.shape[::-1], data, self.release)

    def _entries(self, rows: slice | Ints) -> NDArray[Any]:
        if self.type.block > 1:
            return self.to_float(rows)
        return np.ascontiguousarray(self.stored(rows)).view(f"u{self.type.block_bytes}")

    def reshape(self, *shape: int) -> "Tensor":
        return replace(self, shape=shape, data=self.stored().reshape(-1), row_order=None, reader=None)
