"""Whether importing PyTorch, which takes a second or more, could turn up a CUDA or ROCm card."""

import importlib.util
import os
import re
import sys
from pathlib import Path

# NVIDIA's driver, AMD's ROCm driver, and the GPU bridge of Windows' Linux subsystem.
_LINUX_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def gpu_likely() -> bool:
    drivers = ("C:/Windows/System32/nvcuda.dll",) if sys.platform == "win32" else _LINUX_DEVICES
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path(driver).exists() for driver in drivers) and _torch_has_gpu_code()


def _torch_has_gpu_code() -> bool:
    """torch/version.py names the CUDA or ROCm release of a build, and has None for both in a CPU-only one."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    try:
        facts = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    except OSError:
        return True  # packaged in some other way, so only importing it can tell
    return re.search(r"""^(cuda|hip)\b.*= *['"]\d""", facts, re.MULTILINE) is not None
