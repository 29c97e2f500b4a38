"""Packing a program's matrices for the kernels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from visum.backends.cpu import abi
from visum.backends.cpu.engine import Engine, aligned
from visum.ops.tensor import Bytes, Tensor

_RANGE_BYTES = 8 << 20  # fits a last-level cache
_BATCH_BYTES = 48 << 20  # of source pages, held beside their packed copy until the batch is done

# A matrix or a stack of them, and the place in a native op that must point to its packed form.
Need = tuple[Tensor, abi.Matrix]


@dataclass
class _OpRange:
    """Consecutive ops whose matrices are packed together."""

    end: int = 0
    size: int = 0
    needs: list[Need] = field(default_factory=list)


def _pieces(tensor: Tensor) -> Iterator[tuple[Tensor, Bytes]]:
    """Each matrix of the tensor, with its stored rows a few whole panels at a time."""
    rows_at_once = abi.PANEL * max(1, _BATCH_BYTES // 4 // tensor.type.size(abi.PANEL * tensor.shape[-1]))
    for matrix in map(tensor.entry, range(tensor.shape[0])) if len(tensor.shape) == 3 else (tensor,):
        for first in range(0, matrix.shape[0], rows_at_once):
            yield matrix, np.ascontiguousarray(matrix.stored(slice(first, first + rows_at_once)))


class Packer:
    """Unless `keep_all` is called, the first run packs a few matrices at a time into one small buffer and keeps none.

    A tower that encodes one view, as many commands' does, then never pays for fresh memory to hold its weights. The
    second run packs them for good, in one block and in the order that a pass reads them.
    """

    def __init__(self, engine: Engine, needs_by_op: Sequence[Sequence[Need]]) -> None:
        self._engine = engine
        self._pending = [_OpRange()]
        for index, needs in enumerate(needs_by_op):
            size = sum(math.prod(m.shape[:-2]) * self._packed_bytes(m, m.shape[-2]) for m, _ in needs)
            if self._pending[-1].size and size and self._pending[-1].size + size > _RANGE_BYTES:
                self._pending.append(_OpRange())
            part = self._pending[-1]
            part.end, part.size, part.needs = index + 1, part.size + size, [*part.needs, *needs]
        self._ops = len(needs_by_op)
        self._unused = aligned(sum(part.size for part in self._pending))  # untouched pages cost nothing
        self._has_run = False

    def keep_all(self) -> None:
        self._pack([need for part in self._pending for need in part.needs], self._unused)
        self._pending = []

    def ready_ops(self) -> Iterator[int]:
        """For one run: how many ops from the start can go ahead, each time that more can."""
        if not self._pending:
            yield self._ops
        elif not self._has_run:
            self._has_run = True
            buffer = aligned(max(part.size for part in self._pending))
            for part in self._pending:
                self._pack(part.needs, buffer)
                yield part.end
        else:
            while self._pending:
                part = self._pending[0]
                self._pack(part.needs, self._unused)
                self._unused, self._pending = self._unused[part.size :], self._pending[1:]  # the view holds it all
                yield part.end

    def _packed_bytes(self, matrix: Tensor, rows: int) -> int:
        return int(
            self._engine.library.visum_packed_bytes(self._engine.handle, matrix.type.code, rows, matrix.shape[-1])
        )

    def _pack(self, needs: Sequence[Need], memory: Bytes) -> None:
        address = memory.ctypes.data
        batch: list[tuple[Tensor, Bytes, int]] = []
        batch_bytes = 0
        for tensor, native in needs:
            native.data = address
            for matrix, source in _pieces(tensor):
                batch.append((matrix, source, address))
                address += self._packed_bytes(matrix, len(source))
                batch_bytes += source.nbytes
                if batch_bytes >= _BATCH_BYTES:
                    self._pack_batch(batch)
                    batch, batch_bytes = [], 0
        self._pack_batch(batch)

    def _pack_batch(self, batch: Sequence[tuple[Tensor, Bytes, int]]) -> None:
        jobs = [
            abi.PackJob(source.ctypes.data, address, matrix.type.code, len(source), matrix.shape[1])
            for matrix, source, address in batch
        ]
        abi.check(self._engine.library.visum_pack(self._engine.handle, (abi.PackJob * len(jobs))(*jobs), len(jobs)))
        for release in {matrix.release for matrix, _, _ in batch}:
            release()
