"""Which buffer holds each value of a program. A slice is a view, and a buffer is reused once nothing reads it."""

from visum.backends.cpu import abi
from visum.ops import program as ops
from visum.ops.program import Value


class Buffers:
    def __init__(self, program: ops.Program) -> None:
        self.shapes: list[Value] = list(dict.fromkeys([*program.inputs.values(), *program.outputs.values()]))
        self.external = set(self.shapes)  # the caller's arrays
        self._index = {value: index for index, value in enumerate(self.shapes)}
        self._views: dict[Value, tuple[Value, int]] = {}  # the whole value, and the view's first column in it
        last_reader: dict[Value, ops.Op] = {}
        for op in program.ops:
            if type(op) is ops.Slice and op.out not in self.external:
                whole, column = self._views.get(op.x, (op.x, 0))
                self._views[op.out] = whole, column + op.start
            last_reader.update(dict.fromkeys(self._wholes(op), op))

        free: dict[tuple[str, int], list[int]] = {}
        for op in program.ops:
            dying = [value for value in self._wholes(op) if last_reader[value] is op and value not in self.external]
            if op.out not in self._index and op.out not in self._views:
                if type(op) is ops.Linear and op.residual in dying:  # adding in place saves a pass over memory
                    self._index[op.out] = self._index[op.residual]
                    dying.remove(op.residual)
                elif type(op) is not ops.Constant and (spare := free.get((op.out.rows, op.out.width))):
                    self._index[op.out] = spare.pop()
                else:
                    self._index[op.out] = len(self.shapes)
                    self.shapes.append(op.out)
            for value in dying:
                if value.rows != ops.ONE_ROW:
                    free.setdefault((value.rows, value.width), []).append(self._index[value])

    def operand(self, value: Value | None, start: int = 0, width: int | None = None) -> abi.Operand:
        if value is None:
            return abi.Operand()
        whole, column = self._views.get(value, (value, 0))
        return abi.Operand(self._index[whole], column + start, width or value.width)

    def _wholes(self, op: ops.Op) -> list[Value]:
        return list(dict.fromkeys(self._views[x][0] if x in self._views else x for x in op.operands()))
