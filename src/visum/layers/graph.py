"""The builder. Nodes add, multiply and slice, and each step is recorded as an op."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Generic, TypeVar

from visum.layers.weights import Weights
from visum.ops import program as ops
from visum.ops.program import Op, Program, Value
from visum.ops.tensor import Floats, Ints, Tensor

Work = TypeVar("Work")  # what one call's inputs are made from: a decoder step, or an encoder's views


class Recorder:
    def __init__(self, weights: Weights) -> None:
        self.program = Program()
        self.weights = weights
        self._prefix = ""

    def add(self, op: Op) -> "Node":
        return Node(self, self.program.add(op))

    def weight(self, name: str, *shape: int | None) -> Tensor:
        """A tensor of the present scope. None in `shape` stands for any size."""
        return self.weights.get(self._prefix + name, *shape)

    def has(self, name: str) -> bool:
        return self._prefix + name in self.weights

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such tensor."""
        return self.weights.tensors[self._prefix + name].shape if self.has(name) else ()

    def constant(self, vector: Tensor) -> "Node":
        return self.add(ops.Constant(Value(ops.ONE_ROW, vector.shape[0]), vector))

    @contextmanager
    def scope(self, prefix: str) -> Iterator[None]:
        """Inside it, tensor names start with this prefix."""
        outer, self._prefix = self._prefix, prefix
        try:
            yield
        finally:
            self._prefix = outer

    def layers(self, count: int, prefix: str = "blk") -> Iterator[int]:
        """Each layer's number, with its tensors in scope."""
        for layer in range(count):
            with self.scope(f"{prefix}.{layer}."):
                yield layer


class Graph(Recorder, Generic[Work]):
    """A program, and how to make each of its inputs for a call."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self._makers: dict[str, Callable[[Work], Floats | Ints]] = {}

    def input(
        self, name: str, rows: str, width: int, make: Callable[[Work], Floats | Ints], *, integer: bool = False
    ) -> "Node":
        """Asking again for a name gives the same input."""
        if name not in self._makers:
            self._makers[name] = make
            self.program.input(name, rows, width, integer=integer)
        return Node(self, self.program.inputs[name])

    def make_inputs(self, work: Work) -> dict[str, Floats | Ints]:
        return {name: make(work) for name, make in self._makers.items()}


class Node:
    """A matrix with one row for each token or patch. Indexes choose columns."""

    __slots__ = ("graph", "value")

    def __init__(self, graph: Recorder, value: Value) -> None:
        self.graph, self.value = graph, value

    @property
    def width(self) -> int:
        return self.value.width

    def like(self, width: int | None = None) -> Value:
        """A new value with the same rows."""
        return Value(self.value.rows, self.value.width if width is None else width)

    def __add__(self, other: "Node") -> "Node":
        return self.graph.add(ops.Add(self.like(), self.value, self._operand(other)))

    def __mul__(self, other: "Node | float") -> "Node":
        if isinstance(other, Node):
            return self.graph.add(ops.Multiply(self.like(), self.value, self._operand(other)))
        return self if other == 1 else self.graph.add(ops.Scale(self.like(), self.value, other))

    def __truediv__(self, divisor: float) -> "Node":
        return self * (1 / divisor)

    def __getitem__(self, columns: slice) -> "Node":
        start, stop, step = columns.indices(self.width)
        if step != 1 or start >= stop or (columns.stop or 0) > self.width:
            raise ValueError(f"{columns} of {self.width} columns")
        return (
            self
            if stop - start == self.width
            else self.graph.add(ops.Slice(self.like(stop - start), self.value, start))
        )

    def split(self, *widths: int) -> list["Node"]:
        return [self[start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]

    def chunk(self, count: int) -> list["Node"]:
        return self.split(*[self.width // count] * count)

    def _operand(self, other: "Node") -> Value:
        """The kernels trust these shapes."""
        if other.value.rows not in (self.value.rows, ops.ONE_ROW) or other.width not in (self.width, 1):
            raise ValueError(f"{other.value} does not fit {self.value}")
        return other.value


def concat(*parts: Node) -> Node:
    if len(parts) == 1:
        return parts[0]
    out = parts[0].like(sum(part.width for part in parts))
    return parts[0].graph.add(ops.Concat(out, tuple(part.value for part in parts)))


def gather(x: Node, indexes: Node, *, mean: bool = False) -> Node:
    """One row for each row of indexes: the rows of `x` that it lists, side by side, or their mean."""
    return x.graph.add(ops.Gather(indexes.like(x.width * (1 if mean else indexes.width)), x.value, indexes.value, mean))
