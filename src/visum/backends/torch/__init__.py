"""The PyTorch back end: every op on CUDA, on Apple's MPS or on PyTorch's CPU device."""

import time

import torch

from visum.backends.torch.batches import SHORT_SPAN
from visum.backends.torch.cards import find_gpu
from visum.backends.torch.device import Device
from visum.backends.torch.executable import TorchExecutable
from visum.backends.torch.interpreter import ACTIVATIONS, resize
from visum.ops.backend import Backend, Precision
from visum.ops.capabilities import Capabilities
from visum.ops.fusion import fuse
from visum.ops.program import Interpolate, Op, Program
from visum.ops.weight_types import WEIGHT_TYPES

__all__ = ["TorchBackend", "find_gpu"]

_ATTRIBUTES = {
    "Constant": "vector",
    "Embed": "ids table given scale given_scale",
    "Slice": "x start",
    "Concat": "parts",
    "Add": "x y",
    "Multiply": "x y",
    "Scale": "x factor",
    "Clamp": "x lowest highest",
    "Activate": "x activation",
    "Norm": "x norm residual",
    "Linear": "x weights biases norm activation gated scale residual",
    "HeadLinear": "x weight",
    "Route": "x weight scoring choice_bias expert_scales",
    "Experts": "x routes gate up down activation",
    "Attention": "queries keys values segments heads scale rotation pairing",
    "CachedAttention": "queries keys values visible slot scale rotation pairing query_norm key_norm",
    "CausalConv": "x kernel slot input_gate activation output_gate",
    "DeltaNet": "queries keys values betas steps decay_rate step_bias slot",
    "Gather": "x indexes mean",
    "Interpolate": "table mode antialias align_corners",
    "Argmax": "logits",
    "Normalisation": "size eps weight bias centred",
    "KvSlot": "heads key_size value_size window",
    "RecurrentSlot": "shape",
}
_CHOICES = " ".join(filter(None, ACTIVATIONS)) + " halves adjacent bilinear bicubic softmax"


class TorchBackend(Backend):
    # Weights are expanded as they load, so every type that NumPy can read will do.
    capabilities = Capabilities(_ATTRIBUTES, _CHOICES, [weight_type.name for weight_type in WEIGHT_TYPES.values()])

    def __init__(self, precision: Precision, threads: int | None, device: str) -> None:
        self.device = Device(device, precision, threads)
        self.name = f"torch/{self.device.place}"
        self.patches_per_call = self.device.sizes.patches_per_call
        self.rows_per_step = self.device.sizes.rows_per_step
        self.draft_rows = SHORT_SPAN
        if self.device.place.type != "cpu":
            self.row_cost = 0.02
        self._rate: float | None = None

    def declines(self, op: Op) -> str | None:
        if lack := super().declines(op):
            return lack
        if isinstance(op, Interpolate) and not self._interpolates(op):
            return f"{'antialiased ' if op.antialias else ''}{op.mode} interpolation"
        return None

    @staticmethod
    def release_memory() -> None:
        """PyTorch's allocator keeps freed blocks from other programs."""
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()

    def operations_per_second(self) -> float:
        self._rate = self._rate or self._time_gemm()
        return self._rate

    def compile(self, program: Program) -> TorchExecutable:
        with self.device.in_use(loading=True):
            return TorchExecutable(self.device, fuse(program))

    def _time_gemm(self) -> float:
        """Devices differ a thousandfold, so a few milliseconds go on measuring this one."""
        size, seconds = 256 if self.device.place.type == "cpu" else 2048, []
        with self.device.in_use():
            matrix = torch.ones((size, size), dtype=self.device.dtype, device=self.device.place)
            for _ in range(4):
                started = time.perf_counter()
                torch.mm(matrix, matrix.T)
                self.device.wait()
                seconds.append(time.perf_counter() - started)
        return 2 * size**3 / min(seconds)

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
