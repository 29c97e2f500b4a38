"""The PyTorch back end: every op on CUDA, on Apple's MPS or on PyTorch's CPU device."""

import torch

from visum.backends.torch.device import Device, find_gpu
from visum.backends.torch.executable import TorchExecutable
from visum.backends.torch.functions import resize
from visum.ops.backend import Backend, Precision
from visum.ops.program import Interpolate, Op, Program

__all__ = ["TorchBackend", "find_gpu"]


class TorchBackend(Backend):
    def __init__(self, precision: Precision, threads: int | None, device: str) -> None:
        self.device = Device(device, precision, threads)
        self.name = f"torch/{self.device.place}"
        self.patches_per_call = self.device.sizes.patches_per_call
        self.rows_per_step = self.device.sizes.rows_per_step

    def declines(self, op: Op) -> str | None:
        if isinstance(op, Interpolate) and not self._interpolates(op):
            return f"{'antialiased ' if op.antialias else ''}{op.mode} interpolation"
        return None

    def compile(self, program: Program) -> TorchExecutable:
        with self.device.in_use(loading=True):
            return TorchExecutable(self.device, program)

    def _interpolates(self, op: Interpolate) -> bool:
        """Which filters a device has depends on PyTorch's version, so this one is tried against the CPU's."""
        with self.device.in_use(loading=True):
            table = torch.arange(9 * 5 * 2, dtype=torch.float32, device="cpu").sin().view(9, 5, 2)
            grid = 4, 11  # one axis shrinks and the other grows
            try:
                resized = resize(op, table.to(self.device.place), grid).cpu()
            except NotImplementedError:
                return False
            return torch.allclose(resized, resize(op, table, grid), atol=1e-4)
