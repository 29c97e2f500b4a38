"""Choosing back ends, and the one among them that runs each stage."""

import importlib.util
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from visum.backends.turns import Turns
from visum.errors import BackendError
from visum.ops.backend import Backend, HostBackend, Precision
from visum.ops.program import Program

BACKEND_NAMES = ("auto", "cpu", "numpy", "torch")


@dataclass(frozen=True)
class Backends:
    """Back ends in order of preference. Several models may share them, and so their threads."""

    chain: Sequence[Backend]
    turns: Turns = field(default_factory=Turns)

    @property
    def host(self) -> HostBackend:
        return next(backend for backend in self.chain if isinstance(backend, HostBackend))

    def choose(self, program: Program) -> Backend:
        """The first back end that runs every op of the program as it is."""
        reasons: list[str] = []
        for backend in self.chain:
            lack = next(filter(None, map(backend.declines, program.ops)), None)
            if lack is None:
                if reasons and backend.name == "numpy":
                    cause = "; ".join(reasons)
                    warnings.warn(f"{cause}. That part of the model runs on NumPy, many times slower.", stacklevel=2)
                return backend
            reasons.append(f"{backend.name} lacks {lack}")
        raise BackendError(f"no back end can run this model: {'; '.join(reasons)}.")


def open_backends(
    name: str, precision: Precision, threads: int | None, device: str | None, kv_cache: str | None = None
) -> Backends:
    from visum.backends.numpy import NumpyBackend

    if name not in BACKEND_NAMES:
        raise BackendError(f"there is no back end {name!r}. Choose from {', '.join(BACKEND_NAMES)}.")
    if device is not None:
        device = _device_name(device)
    if device not in (None, "cpu") and name in ("cpu", "numpy"):
        raise BackendError(f"the {name} back end cannot run on device {device!r}. Use the torch back end.")
    if kv_cache not in (None, "int8"):
        raise BackendError(f"kv_cache must be 'int8' or None, not {kv_cache!r}.")
    if kv_cache and (precision == "exact" or name in ("numpy", "torch") or device not in (None, "cpu")):
        raise BackendError("the int8 KV cache is for the cpu back end in fast precision. Leave out one of the options.")
    if name == "numpy":
        return Backends([NumpyBackend()])

    from visum.backends.cpu import CpuBackend
    from visum.backends.gpu_probe import gpu_likely

    chain: list[Backend] = [CpuBackend(precision, threads, byte_cache=bool(kv_cache))]
    if kv_cache:
        return Backends(chain)
    chain.append(NumpyBackend())
    required = name == "torch" or device not in (None, "cpu")
    if required and importlib.util.find_spec("torch") is None:
        raise BackendError("the torch back end needs PyTorch. Install visum with its gpu extra: pip install '.[gpu]'")
    if required or (name == "auto" and device is None and gpu_likely()):
        try:
            from visum.backends.torch import TorchBackend, find_gpu
        except (ImportError, OSError) as fault:
            remedy = "Install visum's gpu extra again, or use --backend cpu."
            raise BackendError(f"PyTorch is installed but cannot be loaded: {fault}. {remedy}") from fault

        device = device or find_gpu()
        if required or device:
            chain.insert(0, TorchBackend(precision, threads, device or "cpu"))
    return Backends(chain)


def _device_name(device: object) -> str:
    name = str(device).lower()  # a torch.device prints as its name
    if not re.fullmatch(r"cpu|mps|cuda(:[0-9]+)?", name):
        raise BackendError(f"there is no device {device!r}. Choose cpu, cuda, cuda:N (the GPU numbered N) or mps.")
    return name
