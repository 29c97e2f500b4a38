"""The native back end: visum's own vectorised, threaded kernels."""

import numpy as np

from visum.backends.cpu import abi
from visum.backends.cpu.engine import Engine
from visum.backends.cpu.executable import CpuExecutable
from visum.backends.cpu.threads import usable_cpus
from visum.ops.backend import HostBackend, Precision, Taps
from visum.ops.program import Attention, CachedAttention, Gather, Linear, Op, Program
from visum.ops.tensor import Bytes


class CpuBackend(HostBackend):
    def __init__(self, precision: Precision, threads: int | None = None, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or abi.chosen_instruction_set()
        self.name = f"cpu/{instruction_set}"
        self.engine = Engine(instruction_set, threads or usable_cpus(), precision == "exact")

    def declines(self, op: Op) -> str | None:
        if isinstance(op, Attention | CachedAttention) and op.head_size > abi.LARGEST_HEAD:
            return f"attention with head size {op.head_size}"
        if isinstance(op, Linear) and len(op.weights) > 3:
            return "a linear layer of more than three matrices"
        if isinstance(op, Gather) and len({source.width for source in op.sources}) > 1:
            return "gathering from sources of different widths"
        return None

    def compile(self, program: Program) -> CpuExecutable:
        return CpuExecutable(self.engine, program)

    def resample(self, pixels: Bytes, taps: Taps, axis: int) -> Bytes:
        pixels = np.ascontiguousarray(pixels)
        height, width, _ = pixels.shape
        out = np.empty((height, len(taps.starts), 3) if axis else (len(taps.starts), width, 3), np.uint8)
        source = pixels.ctypes.data, height, width, axis
        filter_ = taps.starts.ctypes.data, taps.weights.ctypes.data, *taps.weights.shape, taps.shift
        abi.check(self.engine.library.visum_resample(*source, *filter_, out.ctypes.data))
        return out
