"""A program's weights on the device. Quantised types are expanded as they load."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from visum.backends.torch.device import Device
from visum.backends.torch.experts import ExpertWeights
from visum.ops import program as ops
from visum.ops.tensor import Tensor
from visum.ops.weight_types import BF16, F16, F32

_FLOAT_TYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}
_CHUNK_VALUES = 1 << 22  # so that main memory never holds a whole expanded matrix


class Product(NamedTuple):
    """A Linear's stacked weights."""

    matrix: torch.Tensor
    bias: torch.Tensor | None
    wide: bool  # the result is float32, whatever the matrix is


class DeviceWeights:
    def __init__(self, device: Device, program: ops.Program) -> None:
        self._device = device
        self.products: dict[ops.Linear, Product] = {}
        self.experts: dict[ops.Experts, ExpertWeights] = {}
        self.tables: dict[Tensor, torch.Tensor] = {}
        linears = [op for op in program.ops if isinstance(op, ops.Linear)]
        finals = _final_values(program)
        for linear in linears:
            wide = linear.out in finals and linear.residual is None
            dtype = torch.float32 if wide and not device.widens_products else device.dtype
            bias = self._load(_biases(linear), torch.float32 if wide else dtype) if any(linear.biases) else None
            self.products[linear] = Product(self._load(linear.weights, dtype), bias, wide)
        tied = {op.weights[0]: self.products[op].matrix for op in linears if len(op.weights) == 1}
        for op in program.ops:
            if isinstance(op, ops.Embed) and op.table:
                self.tables[op.table] = tied[op.table] if op.table in tied else self._load([op.table], device.dtype)
            elif isinstance(op, ops.HeadLinear):
                self.tables[op.weight] = self._load_stacks(op.weight)
            elif isinstance(op, ops.Experts):
                self.experts[op] = ExpertWeights(self._load_stacks(op.gate, op.up), self._load_stacks(op.down))
            self.tables |= {tensor: self._load([tensor], torch.float32) for tensor in _float32_tensors(op)}

    def _load_stacks(self, *stacks: Tensor) -> torch.Tensor:
        """Each is [count, outputs, inputs]. Their matrices of the same number go one below the other."""
        count, _, inputs = stacks[0].shape
        shape = count, sum(stack.shape[1] for stack in stacks), inputs
        loaded = torch.empty(shape, dtype=self._device.dtype, device=self._device.place)
        for index, target in enumerate(loaded):  # an entry may be computed when it is read, so one at a time
            self._fill(target, [stack.entry(index) for stack in stacks])
        return loaded

    def _load(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> torch.Tensor:
        shape = sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:]
        return self._fill(torch.empty(shape, dtype=dtype, device=self._device.place), tensors)

    def _fill(self, stack: torch.Tensor, tensors: Sequence[Tensor]) -> torch.Tensor:
        lengths = [tensor.shape[0] for tensor in tensors]
        for tensor, target in zip(tensors, torch.split(stack, lengths), strict=True):
            if len(tensor.shape) != 2:
                target.copy_(torch.from_numpy(tensor.to_float().copy()))
                continue
            step = max(1, _CHUNK_VALUES // tensor.shape[1])
            for first in range(0, len(target), step):
                rows = slice(first, first + step)
                target[rows].copy_(self._device.upload(_read(tensor, rows)))
            tensor.release()
        return stack


def _final_values(program: ops.Program) -> set[ops.Value]:
    """Logits or a picture's rows: the outputs, and what they are made of by steps as small as a soft cap."""
    finals = set(program.outputs.values())
    for op in reversed(program.ops):
        if op.out in finals and isinstance(op, ops.Argmax | ops.Activate | ops.Scale | ops.Clamp | ops.Slice):
            finals.update(op.operands())
    return finals


def _biases(linear: ops.Linear) -> list[Tensor]:
    pairs = zip(linear.weights, linear.biases, strict=True)
    return [bias or Tensor.from_floats(np.zeros(weight.shape[0])) for weight, bias in pairs]


def _read(matrix: Tensor, rows: slice) -> torch.Tensor:
    if matrix.type in _FLOAT_TYPES:
        # A copy, since a file's bytes are read-only and may be unaligned.
        return torch.from_numpy(np.array(matrix.stored(rows), order="C")).view(_FLOAT_TYPES[matrix.type])
    return torch.from_numpy(matrix.to_float(rows))


def _float32_tensors(op: ops.Op) -> list[Tensor]:
    norms: list[ops.Normalisation | None] = []
    match op:
        case ops.Constant():
            return [op.vector]
        case ops.CausalConv():
            return [op.kernel]
        case ops.Route():
            return list(filter(None, (op.weight, op.choice_bias, op.expert_scales)))
        case ops.DeltaNet():
            return [op.decay_rate, op.step_bias]
        case ops.Interpolate():
            return [op.table]
        case ops.Norm() | ops.Linear():
            norms = [op.norm]
        case ops.CachedAttention():
            norms = [op.query_norm, op.key_norm]
    return [tensor for norm in norms if norm for tensor in (norm.weight, norm.bias) if tensor]
