"""Packing a program's matrices for the kernels."""

from collections.abc import Sequence

from visum.backends.cpu import abi
from visum.backends.cpu.engine import Engine, aligned
from visum.ops.tensor import Bytes, Tensor

_BATCH_BYTES = 48 << 20  # of source pages, held beside their packed copy until the batch is done


def pack(engine: Engine, matrices: Sequence[Tensor]) -> tuple[Bytes, dict[Tensor, int]]:
    """One block of memory, in the order that a forward pass reads it, and each matrix's address there."""

    def packed_bytes(matrix: Tensor, rows: int) -> int:
        return int(engine.library.visum_packed_bytes(engine.handle, matrix.type.code, rows, matrix.shape[1]))

    memory = aligned(sum(packed_bytes(matrix, matrix.shape[0]) for matrix in matrices))
    address = memory.ctypes.data
    addresses = {}
    batch: list[tuple[Tensor, Bytes, int]] = []
    batch_bytes = 0
    for matrix in matrices:
        addresses[matrix] = address
        rows_at_once = abi.STRIP * max(1, _BATCH_BYTES // 4 // matrix.type.size(abi.STRIP * matrix.shape[1]))
        for first in range(0, matrix.shape[0], rows_at_once):
            source = matrix.stored(slice(first, first + rows_at_once))
            batch.append((matrix, source, address))
            address += packed_bytes(matrix, len(source))
            batch_bytes += source.nbytes
            if batch_bytes >= _BATCH_BYTES:
                _pack_batch(engine, batch)
                batch, batch_bytes = [], 0
    _pack_batch(engine, batch)
    return memory, addresses


def _pack_batch(engine: Engine, batch: Sequence[tuple[Tensor, Bytes, int]]) -> None:
    jobs = [
        abi.PackJob(source.ctypes.data, address, matrix.type.code, len(source), matrix.shape[1])
        for matrix, source, address in batch
    ]
    abi.check(engine.library.visum_pack(engine.handle, (abi.PackJob * len(jobs))(*jobs), len(jobs)))
    for release in {matrix.release for matrix, _, _ in batch}:
        release()
