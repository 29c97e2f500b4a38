"""A program as the flat list that the native executor replays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from visum.backends.cpu import abi
from visum.backends.cpu.engine import Engine
from visum.backends.cpu.packing import Packer
from visum.ops import program as ops
from visum.ops.state import StateShape
from visum.ops.tensor import Tensor


def assign_slots(program: ops.Program) -> tuple[dict[ops.Value, int], list[ops.Value]]:
    """Each value's slot, and one value for each slot. A slot is reused once nothing reads it any more."""
    slots: list[ops.Value] = list(dict.fromkeys([*program.inputs.values(), *program.outputs.values()]))
    slot_of = {value: index for index, value in enumerate(slots)}
    free: dict[tuple[str, int], list[int]] = {}
    for op, dying in zip(program.ops, program.last_uses(), strict=True):
        if op.out not in slot_of:
            if isinstance(op, ops.Linear) and op.residual in dying:  # adding in place saves a pass over memory
                slot_of[op.out] = slot_of[op.residual]
                dying.remove(op.residual)
            elif spare := free.get((op.out.rows, op.out.width)):
                slot_of[op.out] = spare.pop()
            else:
                slot_of[op.out] = len(slots)
                slots.append(op.out)
        for value in dying:
            free.setdefault((value.rows, value.width), []).append(slot_of[value])
    return slot_of, slots


class Lowered:
    """The native ops, and the memory that they point to."""

    def __init__(self, engine: Engine, program: ops.Program) -> None:
        self.slot_of, self.slots = assign_slots(program)
        self.state_shape = StateShape.of(program)
        self._kept: list[Any] = []
        pairs = [(op, native) for op in program.ops for native in self._lower(op)]
        self.sources = [op for op, _ in pairs]
        self.ops = (abi.Op * len(pairs))(*(native for _, native in pairs))
        needs = [
            list(zip(op.weights, native.matrices, strict=False)) if isinstance(op, ops.Linear) else []
            for op, native in zip(self.sources, self.ops, strict=True)
        ]
        self.packer = Packer(engine, needs)
        if self.state_shape.attention_layers or self.state_shape.conv[0]:  # a decoder is certain to run many times
            self.packer.keep_all()

    def _lower(self, op: ops.Op) -> Iterator[abi.Op]:
        def native(kind: int, x: ops.Value | None, second: ops.Value | None = None, /, **fields: Any) -> abi.Op:
            slots = (-1 if value is None else self.slot_of[value] for value in (op.out, x, second))
            return abi.Op(kind, *slots, **fields)

        match op:
            case ops.Embed():
                table = abi.Matrix(self._keep(op.table.stored()), None, op.table.type.code, op.table.shape[0])
                yield native(abi.EMBED, op.ids, op.given, scale=op.scale, matrices=(table,))
            case ops.Norm():
                yield native(abi.NORM, op.x, norm=self._norm(op.norm))
            case ops.Linear():
                matrices = tuple(map(self._matrix, op.weights, op.biases or [None] * len(op.weights)))
                epilogue = {"activation": abi.ACTIVATIONS.index(op.activation), "gated": op.gated, "scale": op.scale}
                layer = {"matrices": matrices, "matrix_count": len(matrices), "norm": self._norm(op.norm)}
                yield native(abi.LINEAR, op.x, op.residual, **layer, **epilogue)
            case ops.Attention():
                yield native(abi.ATTENTION, op.qkv, op.rotation, heads=op.heads, head_size=op.head_size, scale=op.scale)
            case ops.CachedAttention():
                heads = {"heads": op.heads, "kv_heads": op.kv_heads, "head_size": op.head_size, "scale": op.scale}
                norms = {"norm": self._norm(op.query_norm), "key_norm": self._norm(op.key_norm)}
                layer = {"part": op.layer, "parts": self.state_shape.attention_layers}
                yield native(abi.CACHED_ATTENTION, op.qkv, op.rotation, **heads, **norms, **layer)
            case ops.ShortConv():
                kernel = self._keep(op.kernel.to_float().T.copy())
                yield native(abi.SHORT_CONV, op.x, part=op.layer, table=kernel, table_rows=op.kernel.shape[1])
            case ops.Gather():
                for part, source in enumerate(op.sources):
                    yield native(abi.GATHER, source, op.indexes, part=part, parts=len(op.sources))
            case ops.Interpolate():
                size = {"table_rows": op.table.shape[0], "table_columns": op.table.shape[1]}
                method = {"bicubic": op.mode == "bicubic", "antialias": op.antialias}
                yield native(abi.INTERPOLATE, None, table=self._floats(op.table), **size, **method)
            case ops.Rank():
                yield native(abi.RANK, op.logits)

    def _keep(self, array: Any) -> int:
        self._kept.append(array)
        return int(array.ctypes.data)

    def _floats(self, tensor: Tensor | None) -> int | None:
        """A copy in float32, padded with zeros to whole strips."""
        if tensor is None:
            return None
        values = tensor.to_float().reshape(-1)
        return self._keep(np.concatenate([values, np.zeros(-len(values) % abi.STRIP, np.float32)]))

    def _matrix(self, weight: Tensor, bias: Tensor | None) -> abi.Matrix:
        return abi.Matrix(None, self._floats(bias), weight.type.code, weight.shape[0])

    def _norm(self, norm: ops.Normalisation | None) -> abi.Normalisation:
        if norm is None:
            return abi.Normalisation()
        return abi.Normalisation(self._floats(norm.weight), self._floats(norm.bias), norm.eps)
