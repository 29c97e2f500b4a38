"""Whether importing PyTorch, which takes a second or more, could turn up a GPU."""

import importlib.util
import platform
import sys
from pathlib import Path

# NVIDIA's driver, AMD's ROCm driver, and the GPU bridge of Windows' Linux subsystem.
_LINUX_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def gpu_likely() -> bool:
    if sys.platform == "darwin":
        has_driver = platform.machine() == "arm64"
    elif sys.platform == "win32":
        has_driver = Path("C:/Windows/System32/nvcuda.dll").exists()
    else:
        has_driver = any(Path(device).exists() for device in _LINUX_DEVICES)
    return has_driver and importlib.util.find_spec("torch") is not None
