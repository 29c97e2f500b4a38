"""The most that more cores could gain, from how a stage's work is cut into tasks."""

import math
from collections.abc import Sequence
from typing import Any

CORES = (8, 16, 64)


def project(phases: Sequence[tuple[float, int]], seconds: float, threads: int) -> dict[str, Any]:
    """`phases` has the seconds and the task count of each, in a stage that took `seconds` on `threads`.

    A phase's tasks are taken to be equal. Memory bandwidth and the barriers' own time are left out.
    """
    shared = [(spent, tasks) for spent, tasks in phases if tasks > 1]
    serial = max(0, seconds - sum(spent for spent, _ in shared))

    def seconds_on(cores: int) -> float:
        return serial + sum(spent * math.ceil(tasks / cores) / math.ceil(tasks / threads) for spent, tasks in shared)

    return {
        "tasks": sum(tasks for _, tasks in shared),
        "barriers": len(shared),
        "serial_share": serial / seconds_on(1),
        "speed_up": {str(cores): seconds_on(1) / seconds_on(cores) for cores in CORES},
    }
