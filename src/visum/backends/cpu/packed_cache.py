"""Packed weights on disk, so that a later process maps them and reads only what it uses.

A file is complete before it gets its name, and never changes. Any fault just means that the weights are packed again.
"""

import atexit
import contextlib
import math
import mmap
import os
import shutil
import threading
from pathlib import Path

import numpy as np

from visum.errors import BackendError
from visum.ops.tensor import Bytes

LIMIT_VARIABLE = "VISUM_PACKED_CACHE_GB"
_DEFAULT_GB = 32
_LEAST_BYTES = 16 << 20  # less is packed as soon as it is found
_SPARED_BYTES = 2 << 30  # of the disk
_WRITE_BYTES = 32 << 20  # large writes give the page cache huge pages

_writers: list[threading.Thread] = []


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "visum")  # noqa: PTH111 (never raises)


def limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GB
    with contextlib.suppress(ValueError):
        if 0 <= (gigabytes := float(text)) < math.inf:
            return gigabytes * 1e9
    raise BackendError(f"{LIMIT_VARIABLE} is {text!r}. Give a number of gigabytes, or 0 to keep nothing.")


def takes(size: int) -> bool:
    return _LEAST_BYTES <= size <= limit_bytes()


def find(key: str, size: int) -> Bytes | None:
    path = _path(key)
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    with contextlib.suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8) if len(memory) == size else None


def keep(key: str, packed: Bytes) -> None:
    """In the background. The process waits for it at exit."""
    arguments = _path(key), packed, limit_bytes(), _writers[-1:]
    _writers[:] = [threading.Thread(target=_write, args=arguments, name="visum-packed-cache", daemon=True)]
    with contextlib.suppress(RuntimeError):  # no thread can be started
        _writers[0].start()


@atexit.register
def finish_writing() -> None:
    _wait_for(_writers)


def abandon_writing() -> None:
    _writers.clear()


def _path(key: str) -> Path:
    return cache_home() / "packed" / f"{key}.packed"


def _wait_for(threads: list[threading.Thread]) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def _write(path: Path, packed: Bytes, limit: float, earlier: list[threading.Thread]) -> None:
    _wait_for(earlier)
    partial = path.with_name("partial")
    with contextlib.suppress(OSError):  # which includes the lock's Timeout: another process is writing
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        from filelock import FileLock

        with FileLock(path.with_name("lock"), timeout=0):
            try:
                partial.unlink(missing_ok=True)  # a killed writer's
                if _make_room(path.parent, packed.nbytes, limit):
                    with partial.open("xb") as file:
                        for start in range(0, packed.nbytes, _WRITE_BYTES):
                            file.write(packed[start : start + _WRITE_BYTES].data)
                            file.flush()
                            os.fsync(file.fileno())  # piece by piece, since a process cannot exit during one
                    partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)


def _make_room(folder: Path, size: int, limit: float) -> bool:
    others = sorted(((other.stat(), other) for other in folder.glob("*.packed")), key=lambda x: x[0].st_mtime_ns)
    held = sum(status.st_size for status, _ in others)
    room = min(limit, held + shutil.disk_usage(folder).free - _SPARED_BYTES)
    if size > room:
        return False
    for status, other in others:
        if held + size > room:
            other.unlink(missing_ok=True)
            held -= status.st_size
    return True
