"""A fused program as the flat list that the native executor replays."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from visum.backends.cpu import abi
from visum.backends.cpu.buffers import Buffers
from visum.backends.cpu.engine import Engine
from visum.backends.cpu.packing import Need, PackedWeights
from visum.backends.cpu.pages import CpuAllocator
from visum.ops import program as ops
from visum.ops.backend import complete
from visum.ops.state import StateLayout
from visum.ops.tensor import Tensor


def _needs(op: ops.Op, native: abi.Op) -> list[Need]:
    """The matrices to pack for an op."""
    match op:
        case ops.Linear():
            return list(zip(op.weights, native.matrices, strict=False))
        case ops.HeadLinear():
            return [(op.weight, native.matrix)]
        case ops.Experts():
            return list(zip((op.gate, op.up, op.down), native.matrices, strict=True))
    return []


class Lowered:
    """The native ops, and the memory that they point to."""

    def __init__(self, engine: Engine, program: ops.Program) -> None:
        self.buffers = Buffers(program)
        self.allocator = CpuAllocator(engine, StateLayout.of(program))
        self.constants: dict[int, int] = {}  # the address of each buffer that holds a Constant
        self._kept: list[Any] = []
        pairs = [(op, native) for op in program.ops for native in self._lower(op)]
        self.sources, self.ops = [op for op, _ in pairs], [native for _, native in pairs]
        self.addresses = (ctypes.c_void_p * len(pairs))(*map(ctypes.addressof, self.ops))
        self.weights = PackedWeights(engine, [need for pair in pairs for need in _needs(*pair)], program.weights_stamp)
        if self.allocator.offsets:  # a decoder is certain to run; a tower waits for its first picture
            complete(self.weights.provide())

    def _lower(self, op: ops.Op) -> Iterator[abi.Op]:
        def native(kind: type[abi.Op], operands: str = "", /, **fields: Any) -> abi.Op:
            """`operands` names those that the op and its native form share."""
            shared = {name: self.buffers.operand(getattr(op, name)) for name in ("out", *operands.split())}
            return kind(abi.KINDS.index(kind), **(shared | fields))

        match op:
            case ops.Linear():
                matrices = tuple(map(self._matrix, op.weights, op.biases))
                epilogue = {"activation": abi.ACTIVATIONS.index(op.activation), "gated": op.gated, "scale": op.scale}
                layer = {"matrices": matrices, "matrix_count": len(matrices), "norm": self._norm(op.norm)}
                yield native(abi.Linear, "x residual", **layer, **epilogue)
            case ops.Slice():
                if op.out in self.buffers.external:  # any other is only a view
                    columns = self.buffers.operand(op.x, op.start, op.out.width)
                    yield native(abi.Elementwise, function=abi.SCALE, x=columns, factor=1)
            case ops.Attention():
                heads = {"heads": op.heads, "scale": op.scale, "rope": self._rope(op)}
                yield native(abi.Attention, "queries keys values segments", **heads)
            case ops.CachedAttention():
                slot = {"kv_heads": op.slot.heads, "key_size": op.slot.key_size, "value_size": op.slot.value_size}
                slot |= {
                    "group": self.allocator.layout.group_of(op.slot),
                    "page_offset": self.allocator.offsets[op.slot],
                }
                steps = {"query_norm": self._norm(op.query_norm), "key_norm": self._norm(op.key_norm)}
                yield native(
                    abi.CachedAttention,
                    "queries keys values visible",
                    scale=op.scale,
                    rope=self._rope(op),
                    **slot,
                    **steps,
                )
            case ops.Constant():
                self.constants[self.buffers.operand(op.out).value] = self._floats(op.vector) or 0
            case ops.Embed():
                table = abi.Matrix()
                if op.table:
                    table = abi.Matrix(self._keep(op.table.stored()), None, op.table.type.code, op.table.shape[0])
                yield native(abi.Embed, "ids given", table=table, scale=op.scale, given_scale=op.given_scale)
            case ops.Concat():
                start = 0
                for part in op.parts:
                    copy = {"out": self.buffers.operand(op.out, start, part.width), "x": self.buffers.operand(part)}
                    yield native(abi.Elementwise, function=abi.SCALE, factor=1, **copy)
                    start += part.width
            case ops.Add() | ops.Multiply():
                yield native(abi.Elementwise, "x y", function=abi.ADD if isinstance(op, ops.Add) else abi.MULTIPLY)
            case ops.Scale():
                yield native(abi.Elementwise, "x", function=abi.SCALE, factor=op.factor)
            case ops.Clamp():
                yield native(abi.Elementwise, "x", function=abi.CLAMP, lowest=op.lowest, highest=op.highest)
            case ops.Activate():
                yield native(
                    abi.Elementwise, "x", function=abi.ACTIVATE, activation=abi.ACTIVATIONS.index(op.activation)
                )
            case ops.Norm():
                yield native(abi.Norm, "x residual", norm=self._norm(op.norm))
            case ops.CausalConv():
                kernel = {"kernel": self._keep(op.kernel.to_float().T.copy()), "taps": op.kernel.shape[1]}
                rest = {
                    "state_offset": self.allocator.offsets[op.slot],
                    "activation": abi.ACTIVATIONS.index(op.activation),
                }
                yield native(abi.CausalConv, "x input_gate output_gate", **kernel, **rest)
            case ops.DeltaNet():
                rates = {"decay_rate": self._floats(op.decay_rate), "step_bias": self._floats(op.step_bias)}
                sizes = {"key_size": op.slot.shape[1], "value_size": op.slot.shape[2]}
                offset = self.allocator.offsets[op.slot]
                yield native(abi.DeltaNet, "queries keys values betas steps", state_offset=offset, **rates, **sizes)
            case ops.HeadLinear():
                yield native(abi.HeadLinear, "x", matrix=self._matrix(op.weight), heads=op.weight.shape[0])
            case ops.Route():
                vectors = {name: self._floats(getattr(op, name)) for name in ("weight", "choice_bias", "expert_scales")}
                yield native(abi.Route, "x", experts=op.weight.shape[0], sigmoid=op.scoring == "sigmoid", **vectors)
            case ops.Experts():
                matrices, activation = (
                    tuple(map(self._matrix, (op.gate, op.up, op.down))),
                    abi.ACTIVATIONS.index(op.activation),
                )
                yield native(
                    abi.Experts, "x routes", matrices=matrices, experts=op.gate.shape[0], activation=activation
                )
            case ops.Gather():
                yield native(abi.Gather, "x indexes", mean=op.mean)
            case ops.Interpolate():
                size = {"rows": op.table.shape[0], "columns": op.table.shape[1]}
                method = {"bicubic": op.mode == "bicubic", "antialias": op.antialias, "align_corners": op.align_corners}
                yield native(abi.Interpolate, table=self._floats(op.table), **size, **method)
            case ops.Argmax():
                yield native(abi.Argmax, "logits")
            case _:
                raise TypeError(op)

    def _keep(self, array: Any) -> int:
        self._kept.append(array)
        return int(array.ctypes.data)

    def _floats(self, tensor: Tensor | None) -> int | None:
        """A copy in float32, padded with zeros to whole panels."""
        if tensor is None:
            return None
        values = tensor.to_float().reshape(-1)
        return self._keep(np.concatenate([values, np.zeros(-len(values) % abi.PANEL, np.float32)]))

    def _matrix(self, weight: Tensor, bias: Tensor | None = None) -> abi.Matrix:
        return abi.Matrix(None, self._floats(bias), weight.type.code, weight.shape[-2])

    def _norm(self, norm: ops.Normalisation | None) -> abi.Normalisation:
        if norm is None:
            return abi.Normalisation()
        return abi.Normalisation(self._floats(norm.weight), self._floats(norm.bias), norm.size, norm.centred, norm.eps)

    def _rope(self, op: ops.Attention | ops.CachedAttention) -> abi.Rope:
        return abi.Rope(self.buffers.operand(op.rotation), op.pairing == "adjacent")
