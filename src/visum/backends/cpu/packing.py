"""Packing a program's matrices for the kernels, in one block and in the order that a pass reads them."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from visum.backends.cpu import abi, packed_cache
from visum.backends.cpu.engine import Engine, aligned
from visum.ops.backend import Work
from visum.ops.tensor import Bytes, Tensor

_BATCH_BYTES = 48 << 20  # of source pages, held beside their packed copy until the batch is done
_SAMPLE_BYTES = 256  # of each matrix, in the cache's key

# A matrix or a stack of them, and the place in a native op that must point to its packed form.
Need = tuple[Tensor, abi.Matrix]
_Piece = tuple[Tensor, Bytes, int]  # a matrix, some of its stored rows, and where they go in the block


class PackedWeights:
    """`stamp` is the program's; without one, the cache on disk takes no part."""

    def __init__(self, engine: Engine, needs: Sequence[Need], stamp: str) -> None:
        self._engine, self._needs = engine, needs
        self._sizes = [math.prod(m.shape[:-2]) * self._packed_bytes(m, m.shape[-2]) for m, _ in needs]
        self._stamp = stamp if stamp and packed_cache.takes(sum(self._sizes)) else ""
        self._memory: Bytes | None = None

    def provide(self) -> Work[None]:
        """Point the ops at the block, which is mapped from the cache or else packed, unless that has been done."""
        if self._memory is not None:
            return
        size, key = sum(self._sizes), self._stamp and self._key()
        memory = packed_cache.find(key, size) if key else None
        if memory is None:
            memory = aligned(size)
            for number, batch in enumerate(self._batches()):
                if number:
                    yield 0.0
                self._pack(batch, memory)
            if key:
                packed_cache.keep(key, memory)
        address = memory.ctypes.data
        for (_, native), own in zip(self._needs, self._sizes, strict=True):
            native.data, address = address, address + own
        self._memory = memory

    def _key(self) -> str:
        """Of the files, the layout, and a sample of each matrix as it is after renaming, permuting and merging."""
        engine = self._engine
        layout = engine.instruction_set, engine.exact, abi.build_stamp(engine.instruction_set)
        digest = hashlib.sha256(repr((self._stamp, layout)).encode())
        for matrix, _ in self._needs:
            row = matrix.shape[0] // 3
            digest.update(repr((matrix.type.code, matrix.shape)).encode())
            digest.update(matrix.stored(slice(row, row + 1))[0, :_SAMPLE_BYTES].tobytes())
            matrix.release()
        return digest.hexdigest()[:32]

    def _packed_bytes(self, matrix: Tensor, rows: int) -> int:
        engine = self._engine
        return int(engine.library.visum_packed_bytes(engine.handle, matrix.type.code, rows, matrix.shape[-1]))

    def _batches(self) -> Iterator[list[_Piece]]:
        batch: list[_Piece] = []
        offset = batch_bytes = 0
        for tensor, _ in self._needs:
            rows_at_once = abi.PANEL * max(1, _BATCH_BYTES // 4 // tensor.type.size(abi.PANEL * tensor.shape[-1]))
            for matrix in map(tensor.entry, range(tensor.shape[0])) if len(tensor.shape) == 3 else (tensor,):
                for first in range(0, matrix.shape[0], rows_at_once):
                    source = np.ascontiguousarray(matrix.stored(slice(first, first + rows_at_once)))
                    batch.append((matrix, source, offset))
                    offset, batch_bytes = offset + self._packed_bytes(matrix, len(source)), batch_bytes + source.nbytes
                    if batch_bytes >= _BATCH_BYTES:
                        yield batch
                        batch, batch_bytes = [], 0
        yield batch

    def _pack(self, batch: Sequence[_Piece], memory: Bytes) -> None:
        address = memory.ctypes.data
        jobs = [
            abi.PackJob(source.ctypes.data, address + offset, matrix.type.code, len(source), matrix.shape[1])
            for matrix, source, offset in batch
        ]
        abi.check(self._engine.library.visum_pack(self._engine.handle, (abi.PackJob * len(jobs))(*jobs), len(jobs)))
        for release in {matrix.release for matrix, _, _ in batch}:
            release()
