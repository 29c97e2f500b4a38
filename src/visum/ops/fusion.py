"""Fusing a recorded program's small ops into the prologues and epilogues of its large ones.

The NumPy back end runs programs as they were recorded, and so checks these rules too.
"""

from collections import Counter, defaultdict
from typing import Any, TypeVar

from visum.ops import program as ops
from visum.ops.program import Op, Program, Value

MOST_STACKED = 4  # matrices in one Linear

Kind = TypeVar("Kind", bound=Op)


def fuse(program: Program) -> Program:
    """A program that computes the same outputs with fewer passes over memory."""
    outputs = list(program.outputs.values())
    fused = _fold_prologues(_stack_linears(_fold_epilogues(program.ops, outputs)), outputs)
    return Program(program.inputs, _select_rows_early(fused, outputs), program.outputs, {}, program.weights_stamp)


def _changed(op: Kind, **changes: Any) -> Kind:
    copy = object.__new__(type(op))  # `dataclasses.replace` would be most of the time that fusion takes
    vars(copy).update(vars(op), **changes)
    return copy


class _Folder:
    """Ops in their order, from which the producer of a value with one reader can be taken back."""

    def __init__(self, recorded: list[Op], outputs: list[Value]) -> None:
        self._readers = Counter([*outputs, *(value for op in recorded for value in op.operands())])
        self.ops: dict[Value, Op] = {}

    def producer(self, value: Value | None, kind: type[Kind]) -> Kind | None:
        op = self.ops.get(value) if value and self._readers[value] == 1 else None
        return op if type(op) is kind else None

    def absorb(self, first: Kind, out: Value, **changes: Any) -> Kind:
        del self.ops[first.out]
        return _changed(first, out=out, **changes)


def _fold_epilogues(recorded: list[Op], outputs: list[Value]) -> list[Op]:
    folder = _Folder(recorded, outputs)
    for op in recorded:
        folder.ops[op.out] = _with_epilogue(op, folder) or op
    return list(folder.ops.values())


def _with_epilogue(op: Op, folder: _Folder) -> Op | None:
    """The op that made one of this op's operands, now doing this op's work as well."""
    match op:
        case ops.Activate():
            if (linear := folder.producer(op.x, ops.Linear)) and _is_plain(linear):
                return folder.absorb(linear, op.out, activation=op.activation)
            if (conv := folder.producer(op.x, ops.CausalConv)) and not (conv.activation or conv.output_gate):
                return folder.absorb(conv, op.out, activation=op.activation)
        case ops.Scale():
            if (linear := folder.producer(op.x, ops.Linear)) and not linear.residual:
                return folder.absorb(linear, op.out, scale=linear.scale * op.factor)
            if embed := folder.producer(op.x, ops.Embed):
                scales = {"scale": embed.scale * op.factor, "given_scale": embed.given_scale * op.factor}
                return folder.absorb(embed, op.out, **scales)
        case ops.Add() if _same_shape(op.x, op.y):
            for branch, residual in ((op.y, op.x), (op.x, op.y)):
                last = folder.producer(branch, ops.Linear) or folder.producer(branch, ops.Norm)
                if last and not last.residual:
                    return folder.absorb(last, op.out, residual=residual)
        case ops.Multiply() if _same_shape(op.x, op.y):
            for first, second in ((op.x, op.y), (op.y, op.x)):
                gate, up = folder.producer(first, ops.Linear), folder.producer(second, ops.Linear)
                if gate and up and _can_gate(gate, up):
                    del folder.ops[second]
                    both = {"weights": gate.weights + up.weights, "biases": gate.biases + up.biases}
                    return folder.absorb(gate, op.out, gated=True, **both)
                if (conv := folder.producer(first, ops.CausalConv)) and not conv.output_gate:
                    return folder.absorb(conv, op.out, output_gate=second)
    return None


def _same_shape(x: Value, y: Value) -> bool:
    return (x.rows, x.width) == (y.rows, y.width)


def _is_plain(linear: ops.Linear) -> bool:
    return not (linear.activation or linear.gated or linear.residual) and linear.scale == 1


def _can_gate(gate: ops.Linear, up: ops.Linear) -> bool:
    alike = gate.x is up.x and gate.norm is up.norm and len(gate.weights) == len(up.weights) == 1
    return alike and _is_plain(up) and _is_plain(_changed(gate, activation=None))


def _stack_linears(recorded: list[Op]) -> list[Op]:
    """Plain products of one input, such as Q, K and V, become one GEMM, and their results slices of it."""
    siblings: defaultdict[Value, list[ops.Linear]] = defaultdict(list)
    for op in recorded:
        plain = type(op) is ops.Linear and _is_plain(op) and len(op.weights) == 1 and not op.norm
        if plain and isinstance(op, ops.Linear) and len(siblings[op.x]) < MOST_STACKED:
            siblings[op.x].append(op)
    replacements: dict[Op, list[Op]] = {}
    for x, linears in siblings.items():
        if len(linears) > 1:
            out = Value(x.rows, sum(linear.out.width for linear in linears))
            weights, biases = zip(*((linear.weights[0], linear.biases[0]) for linear in linears), strict=True)
            start = 0
            for linear in linears:
                replacements[linear] = [ops.Slice(linear.out, out, start)]
                start += linear.out.width
            replacements[linears[0]].insert(0, ops.Linear(out, x, weights, biases))
    return [new for op in recorded for new in replacements.get(op, (op,))]


def _fold_prologues(recorded: list[Op], outputs: list[Value]) -> list[Op]:
    folder = _Folder(recorded, outputs)

    def take_norm(op: Kind, operand: str, attribute: str, size: int) -> Kind:
        norm = folder.producer(getattr(op, operand), ops.Norm)
        if norm is None or norm.residual or norm.norm.size != size or getattr(op, attribute):
            return op
        del folder.ops[norm.out]
        return _changed(op, **{operand: norm.x, attribute: norm.norm})

    for op in recorded:
        if isinstance(op, ops.Linear):
            op = take_norm(op, "x", "norm", op.x.width)
        elif isinstance(op, ops.CachedAttention):
            size = op.slot.key_size
            op = take_norm(take_norm(op, "queries", "query_norm", size), "keys", "key_norm", size)
        elif isinstance(op, ops.CausalConv) and not op.input_gate:
            product = folder.producer(op.x, ops.Multiply)
            if product and _same_shape(product.x, product.y):
                del folder.ops[op.x]
                op = _changed(op, x=product.x, input_gate=product.y)
        folder.ops[op.out] = op
    return list(folder.ops.values())


def _select_rows_early(recorded: list[Op], outputs: list[Value]) -> list[Op]:
    """After the last op that mixes rows, compute only those that the program's last selection keeps.

    A prefill thus runs the last layer's feed-forward part for one row.
    """
    select = next((op for op in reversed(recorded) if type(op) is ops.Gather and op.indexes.width == 1), None)
    if select is None or select.out.rows == select.x.rows or select.out.rows != recorded[-1].out.rows:
        return recorded
    needed_whole, narrowed = set(outputs), set[Op]()
    for op in reversed(recorded):
        if op.rowwise and op.out.rows == select.x.rows and op.out not in needed_whole:
            narrowed.add(op)
        elif op is not select:
            needed_whole.update(op.operands())
    result: list[Op] = []
    selected: dict[Value, Value] = {}

    def narrow(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(narrow, value))
        if type(value) is not Value or value.rows != select.x.rows:
            return value
        if value not in selected:
            selected[value] = select.out if value is select.x else Value(select.out.rows, value.width)
            result.append(ops.Gather(selected[value], value, select.indexes))
        return selected[value]

    for op in recorded:
        if op in narrowed:
            operands = {name: narrow(entry) for name, entry in vars(op).items() if name != "out"}
            selected[op.out] = select.out if op.out is select.x else Value(select.out.rows, op.out.width)
            result.append(_changed(op, out=selected[op.out], **operands))
        elif op is select:
            narrow(select.x)
        else:
            result.append(op)
    return result
