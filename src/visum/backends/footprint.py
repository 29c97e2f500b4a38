"""How much main memory a back end holds for a program's weights. Vectors, caches and activations are left out."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from visum.backends import Backends
from visum.backends.cpu import CpuBackend
from visum.ops import program as ops
from visum.ops.backend import HostBackend
from visum.ops.tensor import Tensor
from visum.ops.weight_types import F32, WeightType

Retype = Callable[[Tensor], WeightType]


def held_bytes(backends: Backends, program: ops.Program, retype: Retype = lambda tensor: tensor.type) -> int:
    """With `retype`, for the same program with its matrices stored in other types."""
    backend = next((one for one in backends.chain if not any(map(one.declines, program.ops))), backends.chain[-1])
    matrices = [matrix for op in program.ops for matrix in _matrices(op)]
    if isinstance(backend, CpuBackend):  # it packs each matrix, and reads an embedding's rows from the mapped file
        size, engine = backend.engine.library.visum_packed_bytes, backend.engine.handle
        return sum(math.prod(m.shape[:-2]) * int(size(engine, retype(m).code, *m.shape[-2:])) for m in matrices)
    if isinstance(backend, HostBackend):  # NumPy expands one matrix at a time
        return max((F32.size(math.prod(m.shape[-2:])) for m in matrices if retype(m) is not F32), default=0)
    device: Any = getattr(backend, "device", None)  # PyTorch's, which must not be imported here
    if device.is_cuda:  # the card has memory of its own, and reports its own shortage
        return 0
    tables = {op.table for op in program.ops if isinstance(op, ops.Embed) and op.table} - set(matrices)
    return sum(math.prod(tensor.shape) for tensor in (*matrices, *tables)) * int(device.dtype.itemsize)


def _matrices(op: ops.Op) -> Iterable[Tensor]:
    match op:
        case ops.Linear():
            return op.weights
        case ops.HeadLinear():
            return (op.weight,)
        case ops.Experts():
            return op.gate, op.up, op.down
    return ()
