"""The native back end: visum's own vectorised, threaded kernels."""

import ctypes
import sys

import numpy as np

from visum.backends.cpu import abi, packed_cache
from visum.backends.cpu.engine import Engine
from visum.backends.cpu.executable import CpuExecutable
from visum.backends.cpu.threads import usable_cpus
from visum.ops.backend import HostBackend, Precision, Taps
from visum.ops.capabilities import Capabilities
from visum.ops.fusion import fuse
from visum.ops.program import Experts, Linear, Op, Program
from visum.ops.tensor import Bytes
from visum.ops.weight_types import WEIGHT_TYPES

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
_CHOICES = " ".join(filter(None, abi.ACTIVATIONS)) + " halves adjacent bilinear bicubic softmax"
_SHARE_OF_CEILING = 0.6  # that a tower reaches


class CpuBackend(HostBackend):
    batch_invariant = True

    def __init__(
        self,
        precision: Precision,
        threads: int | None = None,
        instruction_set: str | None = None,
        byte_cache: bool = False,
    ) -> None:
        instruction_set = instruction_set or abi.chosen_instruction_set()
        self.name = f"cpu/{instruction_set}"
        self.engine = Engine(instruction_set, threads or usable_cpus(), precision == "exact", byte_cache)
        # Larger calls give many threads enough tasks, and take no longer there than the usual ones do on a few.
        self.patches_per_call *= (scale := min(max(1, self.engine.threads // 8), 4))
        self.rows_per_step *= scale
        types = [kind.name for code, kind in WEIGHT_TYPES.items() if self.engine.library.visum_has_weight_type(code)]
        self.capabilities = Capabilities(_ATTRIBUTES, _CHOICES, types)
        self._rate = 0.0

    def declines(self, op: Op) -> str | None:
        if isinstance(op, Linear) and len(op.weights) > abi.MOST_MATRICES:
            return f"a linear layer of more than {abi.MOST_MATRICES} matrices"
        if isinstance(op, Experts) and (op.gate.type.block == 1) != (op.up.type.block == 1):
            return "experts of which only one of gate and up is quantised"
        return super().declines(op)

    @staticmethod
    def release_memory() -> None:
        packed_cache.finish_writing()  # the writer holds the packed weights
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # glibc keeps freed blocks of up to 32 MB, such as KV slabs and arenas

    def operations_per_second(self) -> float:
        self._rate = self._rate or self.engine.measure_ceiling("float32" if self.engine.exact else "int16")
        return _SHARE_OF_CEILING * self._rate

    def compile(self, program: Program) -> CpuExecutable:
        return CpuExecutable(self.engine, fuse(program))

    def resample(self, pixels: Bytes, taps: Taps, axis: int) -> Bytes:
        pixels = np.ascontiguousarray(pixels)
        height, width, _ = pixels.shape
        out = np.empty((height, len(taps.starts), 3) if axis else (len(taps.starts), width, 3), np.uint8)
        source = pixels.ctypes.data, height, width, axis
        filter_ = taps.starts.ctypes.data, taps.weights.ctypes.data, *taps.weights.shape, taps.shift
        abi.check(self.engine.library.visum_resample(self.engine.handle, *source, *filter_, out.ctypes.data))
        return out
