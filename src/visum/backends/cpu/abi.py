"""Loading the kernels, and the structures of native/api.h."""

import ctypes
import functools
import os
from ctypes import c_char_p, c_double, c_float, c_int32, c_int64, c_void_p
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar

from visum.errors import BackendError

ABI_VERSION = 5
DONE, PAUSED, OUT_OF_MEMORY, BAD_INDEX, UNSUPPORTED = range(5)
ACTIVATIONS = (None, "gelu", "gelu_tanh", "quick_gelu", "sigmoid", "silu", "tanh")
ADD, MULTIPLY, SCALE, CLAMP, ACTIVATE = range(5)  # of Elementwise
CEILINGS = ("float32", "int16", "int8", "memory")  # operations, or bytes read
PANEL = 32  # outputs in a packed panel, and positions in a page of the KV cache
MOST_PHASES = 4  # of an op
MOST_MATRICES = 4


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Value(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int64, "rows width stride"))


class Operand(ctypes.Structure):
    _fields_ = _fields(c_int32, "value column width")


class Matrix(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "data bias"), *_fields(c_int32, "type rows"))


class Normalisation(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), *_fields(c_int32, "size centred"), ("eps", c_float))


class Rope(ctypes.Structure):
    _fields_ = (("rotation", Operand), ("adjacent", c_int32))


class Op(ctypes.Structure):
    _fields_: ClassVar[Any] = (("kind", c_int32), ("out", Operand))


class Embed(Op):
    _fields_ = (*_fields(Operand, "ids given"), ("table", Matrix), *_fields(c_float, "scale given_scale"))


class Elementwise(Op):
    _fields_ = (
        ("function", c_int32),
        *_fields(Operand, "x y"),
        *_fields(c_float, "factor lowest highest"),
        ("activation", c_int32),
    )


class Norm(Op):
    _fields_ = (*_fields(Operand, "x residual"), ("norm", Normalisation))


class Linear(Op):
    _fields_ = (
        *_fields(Operand, "x residual"),
        ("norm", Normalisation),
        ("matrices", Matrix * MOST_MATRICES),
        *_fields(c_int32, "matrix_count gated activation"),
        ("scale", c_float),
    )


class HeadLinear(Op):
    _fields_ = (("x", Operand), ("matrix", Matrix), ("heads", c_int32))


class Route(Op):
    _fields_ = (
        ("x", Operand),
        *_fields(c_void_p, "weight choice_bias expert_scales"),
        *_fields(c_int32, "experts sigmoid"),
    )


class Experts(Op):
    _fields_ = (*_fields(Operand, "x routes"), ("matrices", Matrix * 3), *_fields(c_int32, "experts activation"))


class Attention(Op):
    _fields_ = (
        *_fields(Operand, "queries keys values segments"),
        ("rope", Rope),
        ("heads", c_int32),
        ("scale", c_float),
    )


class CachedAttention(Op):
    _fields_ = (
        *_fields(Operand, "queries keys values visible"),
        ("rope", Rope),
        *_fields(Normalisation, "query_norm key_norm"),
        ("page_offset", c_int64),
        *_fields(c_int32, "group kv_heads key_size value_size"),
        ("scale", c_float),
    )


class CausalConv(Op):
    _fields_ = (
        *_fields(Operand, "x input_gate output_gate"),
        ("kernel", c_void_p),
        ("state_offset", c_int64),
        *_fields(c_int32, "taps activation"),
    )


class DeltaNet(Op):
    _fields_ = (
        *_fields(Operand, "queries keys values betas steps"),
        *_fields(c_void_p, "decay_rate step_bias"),
        ("state_offset", c_int64),
        *_fields(c_int32, "key_size value_size"),
    )


class Gather(Op):
    _fields_ = (*_fields(Operand, "x indexes"), ("mean", c_int32))


class Interpolate(Op):
    _fields_ = (("table", c_void_p), *_fields(c_int32, "rows columns bicubic antialias align_corners"))


class Argmax(Op):
    _fields_ = (("logits", Operand),)


# In the order of Op::Kind.
KINDS = (
    Embed,
    Elementwise,
    Norm,
    Linear,
    HeadLinear,
    Route,
    Experts,
    Attention,
    CachedAttention,
    CausalConv,
    DeltaNet,
    Gather,
    Interpolate,
    Argmax,
)


class Span(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "page_tables recurrent_before recurrent_after"),
        *_fields(c_int64, "page_count length rows"),
    )


class Phase(ctypes.Structure):
    _fields_ = (("seconds", c_double), ("tasks", c_int64))


class Call(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "ops values spans seconds phases"),
        *_fields(c_int32, "op_count span_count grid_rows grid_columns planned_threads"),
    )


class Cursor(ctypes.Structure):
    _fields_ = _fields(c_int32, "op phase task tasks")


class PackJob(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "source packed"), *_fields(c_int32, "type rows columns"))


class QuantiseJob(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "values reaches table levels factors sub_factors"),
        *_fields(c_int32, "blocks block sub_block tries lowest highest lowest_sub highest_sub has_minimum"),
        ("emphasis", c_float),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "visum_instruction_sets": (c_char_p,),
    "visum_has_weight_type": (c_int32, c_int32),
    "visum_engine_open": (c_void_p, c_int32, c_int32, c_int32),
    "visum_engine_close": (None, c_void_p),
    "visum_workspace_open": (c_void_p,),
    "visum_workspace_close": (None, c_void_p),
    "visum_packed_bytes": (c_int64, c_void_p, c_int32, c_int32, c_int32),
    "visum_pack": (c_int32, c_void_p, c_void_p, c_int32),
    "visum_quantise": (c_int32, c_void_p, c_void_p),
    "visum_kv_slot_bytes": (c_int64, c_void_p, c_int32, c_int32, c_int32),
    "visum_run": (c_int32, c_void_p, c_void_p, c_void_p, c_void_p, c_double),
    "visum_resample": (c_int32, c_void_p, c_void_p, *[c_int32] * 3, c_void_p, c_void_p, *[c_int32] * 3, c_void_p),
    "visum_measure_ceiling": (c_double, c_void_p, c_int32),
}
_STAMPS: dict[str, tuple[int, int]] = {}


def build_stamp(instruction_set: str) -> tuple[int, int]:
    """It tells one build of a loaded library from another."""
    return _STAMPS[instruction_set]


@functools.cache
def open_library(instruction_set: str) -> ctypes.CDLL:
    folder = os.environ.get("VISUM_KERNELS")
    path = Path(str((Path(folder) if folder else files(__package__)) / f"visum_{instruction_set}.so"))
    try:
        library, status = ctypes.CDLL(str(path)), path.stat()
    except OSError as error:
        raise BackendError(f"cannot load the kernels: {error}. Install visum again, or use --backend numpy.") from error
    version = library.visum_abi_version() if hasattr(library, "visum_abi_version") else 1
    if version != ABI_VERSION:
        raise BackendError(
            f"{path} has version {version} of the kernels' interface, and this visum needs {ABI_VERSION}. "
            "Install visum again."
        )
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    _STAMPS[instruction_set] = status.st_size, status.st_mtime_ns
    return library


def instruction_sets() -> list[str]:
    """The builds that this CPU can run, slowest first."""
    names: str = open_library("portable").visum_instruction_sets().decode()
    return names.split()


def chosen_instruction_set() -> str:
    available = instruction_sets()
    chosen = os.environ.get("VISUM_ISA", "").lower() or available[-1]
    if chosen not in available:
        raise BackendError(
            f"VISUM_ISA is {chosen!r}, and this CPU runs {', '.join(available)}. Choose one, or unset it."
        )
    return chosen


def check(status: int) -> None:
    if status == OUT_OF_MEMORY:
        raise MemoryError
    if status > OUT_OF_MEMORY:
        causes = {BAD_INDEX: "an index out of range", UNSUPPORTED: "an op or a weight type that they lack"}
        raise BackendError(f"the kernels met {causes.get(status, 'a system error')}.")
