"""The paged KV cache: a preallocated pool for each group of slots, so that one captured graph serves any sequences."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from visum.backends.torch.device import Device, is_shortage
from visum.ops.program import KvSlot, RecurrentSlot
from visum.ops.state import StateLayout

PAGE = 64  # positions; as a multiple of 16, it spares the fused attention kernel from padding its mask
SCRATCH_PAGE = 0  # belongs to no sequence; the rows that pad a step write here


class DevicePage:
    __slots__ = ("_returned", "address", "nbytes")

    def __init__(self, address: int, nbytes: int, returned: deque[int]) -> None:
        self.address, self.nbytes, self._returned = address, nbytes, returned

    def __del__(self) -> None:
        self._returned.append(self.address)  # this runs at any moment and on any thread, so it only queues the page


class PagePool:
    def __init__(self, device: Device, slots: Sequence[KvSlot], least_pages: int) -> None:
        self._device, self._slots, self._least_pages = device, slots, least_pages
        self.data = self._allocate(least_pages)  # by slot: [pages, positions, heads, key and then value]
        self.capacity = least_pages
        self.moves = 0  # a graph holds the addresses of `data`, so each move ends those captured before it
        self._page_bytes = sum(layer[0].nbytes for layer in self.data.values())
        self._taken = {SCRATCH_PAGE}
        self._returned: deque[int] = deque()

    def take(self, count: int) -> list[DevicePage]:
        """They hold what their last owner left. A step clears what it would read of that."""
        while self._returned:
            self._taken.remove(self._returned.popleft())
        addresses = [address for address in range(len(self._taken) + count) if address not in self._taken][:count]
        self._fit(max([*self._taken, *addresses]) + 1)
        self._taken.update(addresses)
        return [DevicePage(address, self._page_bytes, self._returned) for address in addresses]

    def copy(self, page: DevicePage) -> DevicePage:
        (twin,) = self.take(1)
        for layer in self.data.values():
            layer[twin.address] = layer[page.address]
        return twin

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
        for slot, layer in data.items():
            layer[:kept] = self.data[slot][:kept]
        self.data, self.capacity = data, capacity
        self.moves += 1

    def _allocate(self, pages: int) -> dict[KvSlot, Tensor]:
        shapes = {slot: (pages, PAGE, slot.heads, slot.key_size + slot.value_size) for slot in self._slots}
        dtype, place = self._device.dtype, self._device.place
        return {slot: torch.zeros(shape, dtype=dtype, device=place) for slot, shape in shapes.items()}


class DeviceAllocator:
    """The memory of a program's sequences. A recurrent state is one vector, with the slots one after another."""

    page_size = PAGE

    def __init__(self, device: Device, layout: StateLayout) -> None:
        self.device, self.layout = device, layout
        token_bytes = layout.values_per_token() * device.dtype.itemsize
        least_pages = max(2, device.sizes.cache_bytes // max(PAGE * token_bytes, 1))
        self.pools = [PagePool(device, slots, least_pages) for slots in layout.groups]
        widths = [slot.heads * (slot.key_size + slot.value_size) for slots in layout.groups for slot in slots]
        self.widest_entry_bytes = max(widths, default=0) * device.dtype.itemsize  # of one position in one layer
        ends = list(accumulate((math.prod(slot.shape) for slot in layout.recurrent), initial=0))
        self._places = dict(zip(layout.recurrent, map(slice, ends, ends[1:]), strict=True))
        self._blank = torch.zeros(ends[-1], dtype=torch.float32, device=device.place)

    @property
    def moves(self) -> int:
        return sum(pool.moves for pool in self.pools)

    def new_pages(self, group: int, count: int) -> list[DevicePage]:
        with self.device.in_use():
            return self.pools[group].take(count)

    def copy_page(self, group: int, page: DevicePage) -> DevicePage:
        with self.device.in_use():
            return self.pools[group].copy(page)

    def blank_recurrent(self) -> Tensor:
        return self._blank

    def part_of(self, states: Tensor, slot: RecurrentSlot) -> Tensor:
        """A view [spans, *slot.shape] of recurrent states [spans, values]."""
        return states[:, self._places[slot]].view(len(states), *slot.shape)
