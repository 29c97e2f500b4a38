"""Keys and values: one preallocated pool of pages, so that one captured graph serves any sequences."""

import weakref
from collections import deque
from typing import Self

import torch

from visum.backends.torch.device import Device, is_shortage
from visum.ops.state import SequenceState, StateShape

PAGE = 64  # slots; as a multiple of 16, it spares the fused attention kernel from padding its mask
SCRATCH_PAGE = 0  # belongs to no sequence; the rows that pad a step write here


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


class PagePool:
    def __init__(self, device: Device, shape: StateShape) -> None:
        self.device, self.shape = device, shape
        self.slot_bytes = 2 * shape.kv_heads * shape.head_size * device.dtype.itemsize  # in one layer
        self.page_bytes = shape.attention_layers * PAGE * self.slot_bytes
        self._least_pages = max(2, device.sizes.cache_bytes // self.page_bytes) if self.page_bytes else 2
        self.data = self._allocate(self._least_pages)  # [layers, pages, slots, key heads then value heads, head size]
        self.blank_conv = torch.zeros(shape.conv, dtype=torch.float32, device=device.place)
        self.moves = 0  # a graph holds the address of `data`, so each move ends those captured before it
        self._taken = {SCRATCH_PAGE}
        # The garbage collector returns pages, at any moment and on any thread, so it only queues them.
        self.returned: deque[list[int]] = deque()

    @property
    def capacity(self) -> int:
        return self.data.shape[1]

    def take(self, count: int) -> list[int]:
        """Blank pages. A mask hides a stale number, but not a stale NaN."""
        while self.returned:
            self._taken.difference_update(self.returned.popleft())
        pages = [page for page in range(len(self._taken) + count) if page not in self._taken][:count]
        self._fit(max([*self._taken, *pages]) + 1)
        self.data.index_fill_(1, self._indexes(pages), 0)
        self._taken.update(pages)
        return pages

    def copy(self, sources: list[int], targets: list[int]) -> None:
        source_indexes, target_indexes = self._indexes(sources), self._indexes(targets)
        for layer in self.data:  # a layer at a time keeps the temporary copy small
            layer[target_indexes] = layer[source_indexes]

    def _fit(self, needed: int) -> None:
        """Leave room to grow where memory allows, and give back what one huge prompt took."""
        roomy = max(self._least_pages, needed * 3 // 2)
        if needed <= self.capacity < 4 * roomy:
            return
        try:
            self._move(roomy)
        except RuntimeError as fault:
            if not is_shortage(fault):
                raise
        if needed > self.capacity:
            self._move(needed)

    def _move(self, capacity: int) -> None:
        data, kept = self._allocate(capacity), min(capacity, self.capacity)
        data[:, :kept] = self.data[:, :kept]
        self.moves += 1
        self.data = data

    def _allocate(self, pages: int) -> torch.Tensor:
        size = self.shape.attention_layers, pages, PAGE, 2 * self.shape.kv_heads, self.shape.head_size
        return torch.zeros(size, dtype=self.device.dtype, device=self.device.place)

    def _indexes(self, pages: list[int]) -> torch.Tensor:
        return self.device.upload(torch.tensor(pages, dtype=torch.int64, device="cpu"))


class PagedState(SequenceState):
    def __init__(self, pool: PagePool) -> None:
        super().__init__(pool.shape, pool.blank_conv)
        self._pool = pool
        self.pages: list[int] = []
        weakref.finalize(self, pool.returned.append, self.pages).atexit = False

    def reserve(self, slots: int) -> None:
        if (missing := pages_for(slots) - len(self.pages)) > 0:
            with self._pool.device.in_use():
                self.pages += self._pool.take(missing)

    def _copy_keys(self, length: int) -> Self:
        twin = type(self)(self._pool)
        twin.reserve(length)
        with self._pool.device.in_use():
            self._pool.copy(self.pages[: len(twin.pages)], twin.pages)
        return twin

    @property
    def key_bytes(self) -> int:
        return len(self.pages) * self._pool.page_bytes
