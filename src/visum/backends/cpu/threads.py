"""How many threads to run by default."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    """One for each physical core that the process may use, within its quota."""
    return max(1, min([_cores(root), *map(math.floor, _quotas(root))]))


def _cores(root: Path) -> int:
    """A core's second thread adds no multipliers, and a core with less than half the speed holds up every barrier."""
    if sys.platform == "darwin":
        count, size = ctypes.c_int32(), ctypes.c_size_t(4)
        for name in (b"hw.perflevel0.physicalcpu", b"hw.physicalcpu"):
            if not ctypes.CDLL(None).sysctlbyname(
                name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t()
            ):
                return count.value
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    capacities = {}
    for cpu in allowed:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        core = _read(folder / "topology/thread_siblings_list") or cpu
        capacities[core] = int(_read(folder / "cpu_capacity") or 1)
    return sum(2 * capacity >= max(capacities.values()) for capacity in capacities.values())


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quotas of the process's control group and of those above it, in both versions of the interface."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for level in (Path(group), *Path(group).parents):
            # In version 1, "cpu" is the mount or a link to it, in whichever order the kernel lists its controllers.
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level.relative_to("/")
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / name) for name in names).split():
                case [quota, period] if quota.isdigit():
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
