"""What a sequence remembers between decoder steps."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from visum.ops.program import CachedAttention, Program, ShortConv
from visum.ops.tensor import Ints


@dataclass(frozen=True)
class StateShape:
    attention_layers: int
    kv_heads: int
    head_size: int
    conv: tuple[int, int, int]  # layers, rows remembered, width

    @classmethod
    def of(cls, program: Program) -> Self:
        attention = [op for op in program.ops if isinstance(op, CachedAttention)]
        kernels = [op.kernel.shape for op in program.ops if isinstance(op, ShortConv)]
        kv_heads, head_size = (attention[0].kv_heads, attention[0].head_size) if attention else (0, 0)
        conv = (len(kernels), kernels[0][1] - 1, kernels[0][0]) if kernels else (0, 0, 0)
        return cls(len(attention), kv_heads, head_size, conv)


class SequenceState(ABC):
    """Keys and values can be cut back to any length; convolution state only to a length that was marked.

    A step replaces `conv` when it completes and never writes into it. A mark is therefore just a reference, and an
    abandoned step can be run again.
    """

    def __init__(self, shape: StateShape, conv: Any) -> None:
        self.shape = shape
        self.length = 0
        self.conv = conv
        self._marks = {0: conv}

    @abstractmethod
    def reserve(self, slots: int) -> None:
        """Make room for keys and values in this many slots, keeping the first `length`."""

    @abstractmethod
    def _copy_keys(self, length: int) -> Self:
        """A new state that holds the keys and values of the first `length` slots."""

    @property
    @abstractmethod
    def key_bytes(self) -> int:
        """The memory that the keys and values occupy."""

    @property
    def nbytes(self) -> int:
        return self.key_bytes + len(self._marks) * int(self.conv.nbytes)

    def mark(self) -> None:
        if self.shape.conv[0]:
            self._marks[self.length] = self.conv

    def reachable(self, length: int) -> int:
        """The greatest length, up to the given one, that `rewind` and `fork` accept."""
        if self.shape.conv[0]:
            return max(mark for mark in self._marks if mark <= length)
        return min(length, self.length)

    def rewind(self, length: int) -> None:
        self._marks = {mark: conv for mark, conv in self._marks.items() if mark <= length}
        if self.shape.conv[0]:
            self.conv = self._marks[length]
        self.length = length

    def fork(self, length: int) -> Self:
        """An independent copy of the first `length` positions."""
        twin = self._copy_keys(length)
        twin._marks = self._marks
        twin.rewind(length)
        return twin


@dataclass(frozen=True)
class Span:
    """Consecutive rows of a step that continue one sequence. They fill the slots from `state.length` on.

    The last `window` rows are not causal. They stand in for the row before them: they see each other and every
    earlier slot except that row's.
    """

    state: SequenceState
    rows: int
    window: int = 0

    def visibility(self) -> tuple[Ints, Ints]:
        """Per row: how many slots it sees from the start, and the one among them that it does not see, or -1."""
        end = self.state.length + self.rows
        limits = np.arange(self.state.length + 1, end + 1, dtype=np.int32)
        hidden = np.full(self.rows, -1, np.int32)
        if self.window:
            limits[-self.window :] = end
            hidden[-self.window :] = end - self.window - 1
        return limits, hidden
