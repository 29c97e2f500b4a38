"""Packing a program's matrices for the kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from visum.backends.cpu import abi
from visum.backends.cpu.engine import Engine, aligned
from visum.ops.tensor import Bytes, Tensor

_STRETCH_BYTES = 8 << 20  # fits a last-level cache
_BATCH_BYTES = 48 << 20  # of source pages, held beside their packed copy until the batch is done

Need = tuple[Tensor, abi.Matrix]  # a matrix, and the place in a native op that must point to its packed form


@dataclass
class _Stretch:
    """Consecutive ops whose matrices are packed together."""

    end: int = 0
    size: int = 0
    needs: list[Need] = field(default_factory=list)


class Packer:
    """Unless `keep_all` is called, the first run packs a few matrices at a time into one small buffer and keeps none.

    A tower that encodes one view, as many commands' does, then never pays for fresh memory to hold its weights. The
    second run packs them for good, in one block and in the order that a pass reads them.
    """

    def __init__(self, engine: Engine, needs_by_op: Sequence[Sequence[Need]]) -> None:
        self._engine = engine
        self._pending = [_Stretch()]
        for index, needs in enumerate(needs_by_op):
            size = sum(self._packed_bytes(matrix, matrix.shape[0]) for matrix, _ in needs)
            if self._pending[-1].size and size and self._pending[-1].size + size > _STRETCH_BYTES:
                self._pending.append(_Stretch())
            stretch = self._pending[-1]
            stretch.end, stretch.size, stretch.needs = index + 1, stretch.size + size, [*stretch.needs, *needs]
        self._ops = len(needs_by_op)
        self._unused = aligned(sum(stretch.size for stretch in self._pending))  # untouched pages cost nothing
        self._has_run = False

    def keep_all(self) -> None:
        self._pack([need for stretch in self._pending for need in stretch.needs], self._unused)
        self._pending = []

    def ready_ops(self) -> Iterator[int]:
        """For one run: how many ops from the start can go ahead, each time that more can."""
        if not self._pending:
            yield self._ops
        elif not self._has_run:
            self._has_run = True
            buffer = aligned(max(stretch.size for stretch in self._pending))
            for stretch in self._pending:
                self._pack(stretch.needs, buffer)
                yield stretch.end
        else:
            while self._pending:
                stretch = self._pending[0]
                self._pack(stretch.needs, self._unused)
                self._unused, self._pending = self._unused[stretch.size :], self._pending[1:]  # the view holds it all
                yield stretch.end

    def _packed_bytes(self, matrix: Tensor, rows: int) -> int:
        return int(
            self._engine.library.visum_packed_bytes(self._engine.handle, matrix.type.code, rows, matrix.shape[1])
        )

    def _pack(self, needs: Sequence[Need], memory: Bytes) -> None:
        address = memory.ctypes.data
        batch: list[tuple[Tensor, Bytes, int]] = []
        batch_bytes = 0
        for matrix, native in needs:
            native.data = address
            rows_at_once = abi.STRIP * max(1, _BATCH_BYTES // 4 // matrix.type.size(abi.STRIP * matrix.shape[1]))
            for first in range(0, matrix.shape[0], rows_at_once):
                source = matrix.stored(slice(first, first + rows_at_once))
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
