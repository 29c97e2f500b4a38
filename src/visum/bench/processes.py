"""Timing whole processes."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from visum.errors import BackendError, RequestError

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_LOG_LINES = 6


@dataclass(frozen=True, order=True)
class Timed:
    seconds: float
    peak_mb: float
    output: str


def run_timed(command: Sequence[object]) -> Timed:
    if not hasattr(os, "wait4"):
        raise RequestError("timing another process needs Linux or macOS. Leave out --llama.")
    with tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        words = [str(word) for word in command]
        try:
            process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors)
        except OSError as error:
            raise BackendError(f"{words[0]} cannot start ({error.strerror}). Use a build for this machine.") from error
        with process:
            output = process.stdout.read() if process.stdout else b""
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            errors.seek(0)
            said = "\n".join(errors.read().decode(errors="replace").strip().splitlines()[-_LOG_LINES:])
            code = os.waitstatus_to_exitcode(status)
            raise BackendError(f"{words[0]} failed with status {code}. Its log ends with:\n{said}")
    return Timed(seconds, usage.ru_maxrss * _RSS_UNIT / 2**20, output.decode(errors="replace"))


def own_peak_mb() -> float | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT / 2**20


def cpu_name() -> str:
    return _cpu_fact("model name") or platform.processor() or platform.machine()


def unused_matrix_units() -> list[str]:
    """Those that no kernel uses, so that no measured ceiling includes them."""
    features = (_cpu_fact("flags") or _cpu_fact("Features")).split()
    return [unit for feature, unit in (("amx_int8", "AMX"), ("sme", "SME")) if feature in features]


def _cpu_fact(name: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")
