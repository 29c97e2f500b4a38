"""A program's weights on the device. Quantised types are expanded as they load."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from visum.backends.torch.device import Device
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
        self.tables: dict[Tensor, torch.Tensor] = {}
        linears = [op for op in program.ops if isinstance(op, ops.Linear)]
        for linear in linears:
            wide = linear.out in program.outputs.values() and linear.residual is None  # logits, or a picture's rows
            dtype = torch.float32 if wide and not device.widens_products else device.dtype
            bias = self._load(linear.biases, torch.float32 if wide else dtype) if linear.biases else None
            self.products[linear] = Product(self._load(linear.weights, dtype), bias, wide)
        tied = {op.weights[0]: self.products[op].matrix for op in linears if len(op.weights) == 1}
        for op in program.ops:
            if isinstance(op, ops.Embed):
                self.tables[op.table] = tied[op.table] if op.table in tied else self._load([op.table], device.dtype)
            self.tables |= {tensor: self._load([tensor], torch.float32) for tensor in _float32_tensors(op)}

    def _load(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> torch.Tensor:
        lengths = [tensor.shape[0] for tensor in tensors]
        stack = torch.empty((sum(lengths), *tensors[0].shape[1:]), dtype=dtype, device=self._device.place)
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


def _read(matrix: Tensor, rows: slice) -> torch.Tensor:
    if matrix.type in _FLOAT_TYPES:
        # A copy, since a file's bytes are read-only and may be unaligned.
        return torch.from_numpy(np.array(matrix.stored(rows), order="C")).view(_FLOAT_TYPES[matrix.type])
    return torch.from_numpy(matrix.to_float(rows))


def _float32_tensors(op: ops.Op) -> list[Tensor]:
    norms: list[ops.Normalisation | None] = []
    match op:
        case ops.ShortConv():
            return [op.kernel]
        case ops.Interpolate():
            return [op.table]
        case ops.Norm() | ops.Linear():
            norms = [op.norm]
        case ops.CachedAttention():
            norms = [op.query_norm, op.key_norm]
    return [tensor for norm in norms if norm for tensor in (norm.weight, norm.bias) if tensor]
