"""How much memory this process may really use."""

import contextlib
import mmap
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from visum.errors import RequestError

OVERRIDE = "VISUM_MEMORY_MB"


@dataclass(frozen=True)
class Limit:
    name: str
    total: int  # bytes
    used: int  # by this process, so far
    counts_maps: bool = False  # a mapped file takes address space, but its pages can be dropped and read again

    @property
    def room(self) -> int:
        return self.total - self.used


def memory_limits(root: Path = Path("/")) -> list[Limit]:
    """Those that can be found. What other programs use is left out: they may end, or be swapped out."""
    pages = _read(root / "proc/self/statm").split() or ["0"] * 3
    addresses, resident, file_backed = (int(count) * mmap.PAGESIZE for count in pages[:3])
    if given := os.environ.get(OVERRIDE):
        if not given.isdecimal():
            raise RequestError(f"{OVERRIDE} must be a whole number of MiB, not {given!r}. Correct or unset it.")
        limits = [Limit(OVERRIDE, int(given) << 20, 0)]
    else:
        totals = [("the control group's memory limit", total) for total in _group_limits(root)]
        if sys.platform != "win32":
            totals.append(("this machine's memory", os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE))
        limits = [Limit(name, total, resident - file_backed) for name, total in totals]
    if sys.platform == "linux":  # macOS does not enforce it
        import resource

        if (total := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(Limit("the address-space limit (ulimit -v)", total, addresses, counts_maps=True))
    return limits


def _group_limits(root: Path) -> Iterator[int]:
    """Those of the process's control group and of the groups above it, in both versions of the interface."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        for level in (Path(group), *Path(group).parents):
            if (text := _read(root / "sys/fs/cgroup" / mount / level.relative_to("/") / name).strip()).isdigit():
                yield int(text)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
