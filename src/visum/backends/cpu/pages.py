"""The memory of sequence states: KV pages and recurrent arrays, cut from slabs that the kernels can address."""

import math
import weakref
from itertools import accumulate

import numpy as np

from visum.backends.cpu import abi
from visum.backends.cpu.engine import Engine, aligned
from visum.ops.program import KvSlot, RecurrentSlot
from visum.ops.state import StateLayout
from visum.ops.tensor import Bytes

_SLAB_BYTES = 16 << 20  # enough for huge pages, and little enough that one page left in it wastes little
_MOST_PAGES = 1024  # in a slab, or listing tiny pages would take longer than using them


class _Slab:
    """It lives as long as one of its pages does."""

    def __init__(self, page_bytes: int) -> None:
        count = min(max(2, _SLAB_BYTES // page_bytes), _MOST_PAGES)
        self.memory = aligned(count * page_bytes, np.zeros)  # what no page has reached costs nothing
        self.address = self.memory.ctypes.data
        self.free = [index * page_bytes for index in reversed(range(count))]


class CpuPage:
    __slots__ = ("_offset", "_slab", "address", "nbytes")

    def __init__(self, slab: _Slab, nbytes: int) -> None:
        self._slab, self._offset, self.nbytes = slab, slab.free.pop(), nbytes
        self.address = slab.address + self._offset

    @property
    def memory(self) -> Bytes:
        return self._slab.memory[self._offset : self._offset + self.nbytes]

    def __del__(self) -> None:
        self._slab.free.append(self._offset)


class _Pool:
    def __init__(self, page_bytes: int) -> None:
        self.page_bytes = max(64, -(-page_bytes // 64) * 64)
        self._slabs: list[weakref.ref[_Slab]] = []

    def take(self) -> CpuPage:
        """From the oldest slab that has room, so that the newer ones can empty. It may hold stale numbers."""
        for reference in self._slabs:
            if (slab := reference()) and slab.free:
                return CpuPage(slab, self.page_bytes)
        slab = _Slab(self.page_bytes)
        self._slabs = [*(reference for reference in self._slabs if reference()), weakref.ref(slab)]
        return CpuPage(slab, self.page_bytes)


class CpuAllocator:
    page_size = abi.PANEL

    def __init__(self, engine: Engine, layout: StateLayout) -> None:
        self.layout = layout
        self.offsets: dict[KvSlot | RecurrentSlot, int] = {}  # bytes into a page; floats into the recurrent state
        self._pools = []
        for group in layout.groups:
            sizes = [
                engine.library.visum_kv_slot_bytes(engine.handle, s.heads, s.key_size, s.value_size) for s in group
            ]
            self.offsets.update(zip(group, accumulate(sizes, initial=0), strict=False))
            self._pools.append(_Pool(sum(sizes)))
        sizes = [-(-math.prod(slot.shape) // 16) * 16 for slot in layout.recurrent]
        self.offsets.update(zip(layout.recurrent, accumulate(sizes, initial=0), strict=False))
        self._recurrent_pool = _Pool(4 * sum(sizes))
        self._blank: CpuPage | None = None

    def new_pages(self, group: int, count: int) -> list[CpuPage]:
        return [self._pools[group].take() for _ in range(count)]

    def copy_page(self, group: int, page: CpuPage) -> CpuPage:
        copy = self._pools[group].take()
        copy.memory[:] = page.memory
        return copy

    def new_recurrent(self) -> CpuPage:
        """For a step to fill. The one that it replaces comes back, so a lone sequence alternates between two."""
        return self._recurrent_pool.take()

    def blank_recurrent(self) -> CpuPage:
        self._blank = self._blank or CpuPage(_Slab(self._recurrent_pool.page_bytes), self._recurrent_pool.page_bytes)
        return self._blank
