"""The native thread pool, and memory that the kernels can use."""

import os
import weakref
from collections.abc import Callable

import numpy as np

from visum.backends.cpu import abi
from visum.errors import BackendError
from visum.ops.tensor import Bytes


def aligned(size: int, make: Callable[..., Bytes] = np.empty) -> Bytes:
    """Bytes that start on a cache line. NumPy asks for huge pages when there are many."""
    memory = make(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size]


class Engine:
    def __init__(self, instruction_set: str, threads: int, exact: bool, byte_cache: bool = False) -> None:
        self.library = abi.open_library(instruction_set)
        self.instruction_set, self.threads = instruction_set, threads
        self.exact, self.byte_cache = exact, byte_cache
        self._open()

    def _open(self) -> None:
        self._handle: int = self.library.visum_engine_open(self.threads, self.exact, self.byte_cache)
        if not self._handle:
            raise BackendError(f"the system would not start {self.threads} threads. Ask for fewer with -t.")
        self._owner = os.getpid()
        weakref.finalize(self, _close, self.library.visum_engine_close, self._handle, self._owner).atexit = False

    @property
    def handle(self) -> int:
        if self._owner != os.getpid():  # a forked child has the pool's locks, in any state, and none of its threads
            self._open()
        return self._handle

    def measure_ceiling(self, name: str) -> float:
        """The best rate per second of one of `abi.CEILINGS`."""
        rate = float(self.library.visum_measure_ceiling(self.handle, abi.CEILINGS.index(name)))
        if not rate:
            raise MemoryError
        return rate


def _close(close: Callable[[int], None], handle: int, owner: int) -> None:
    if os.getpid() == owner:
        close(handle)
