"""Loading the kernels, and the structures of native/api.h."""

import ctypes
import functools
import os
from ctypes import c_char_p, c_double, c_float, c_int32, c_int64, c_void_p
from importlib.resources import files
from pathlib import Path
from typing import Any

from visum.errors import BackendError

DONE, PAUSED, OUT_OF_MEMORY, BAD_INDEX = range(4)
EMBED, NORM, LINEAR, ATTENTION, CACHED_ATTENTION, SHORT_CONV, GATHER, INTERPOLATE, RANK = range(9)
ACTIVATIONS = (None, "gelu", "gelu_tanh", "quick_gelu", "silu")
CEILINGS = ("float32", "int16", "int8", "memory")  # operations, or bytes read
STRIP = 32  # outputs in a packed strip, and slots in a cache block
LARGEST_HEAD = 256


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "data bias"), *_fields(c_int32, "type rows"))


class Normalisation(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), ("eps", c_float))


class Op(ctypes.Structure):
    _fields_ = (
        *_fields(c_int32, "kind out x second"),
        ("scale", c_float),
        *_fields(c_int32, "matrix_count activation gated"),
        ("matrices", Matrix * 3),
        *_fields(Normalisation, "norm key_norm"),
        *_fields(c_int32, "heads kv_heads head_size part parts bicubic antialias table_rows table_columns"),
        ("table", c_void_p),
    )


class Value(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int64, "rows width"))


class Span(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "cache conv_before conv_after"), *_fields(c_int64, "length rows window"))


class Call(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "ops values views spans seconds"),
        *_fields(c_int32, "op_count view_count span_count grid_rows grid_columns"),
    )


class Cursor(ctypes.Structure):
    _fields_ = _fields(c_int32, "op phase task tasks")


class PackJob(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "source packed"), *_fields(c_int32, "type rows columns"))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "visum_instruction_sets": (c_char_p,),
    "visum_engine_open": (c_void_p, c_int32, c_int32),
    "visum_engine_close": (None, c_void_p),
    "visum_workspace_open": (c_void_p,),
    "visum_workspace_close": (None, c_void_p),
    "visum_packed_bytes": (c_int64, c_void_p, c_int32, c_int32, c_int32),
    "visum_pack": (c_int32, c_void_p, c_void_p, c_int32),
    "visum_cache_block_bytes": (c_int64, c_void_p, c_int32, c_int32, c_int32),
    "visum_run": (c_int32, c_void_p, c_void_p, c_void_p, c_void_p, c_double),
    "visum_resample": (c_int32, c_void_p, *[c_int32] * 3, c_void_p, c_void_p, *[c_int32] * 3, c_void_p),
    "visum_measure_ceiling": (c_double, c_void_p, c_int32),
}


@functools.cache
def open_library(instruction_set: str) -> ctypes.CDLL:
    folder = os.environ.get("VISUM_KERNELS")
    path = (Path(folder) if folder else files(__package__)) / f"visum_{instruction_set}.so"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendError(f"cannot load the kernels: {error}. Install visum again, or use --backend numpy.") from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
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
        raise BackendError(f"the kernels met {'an index out of range' if status == BAD_INDEX else 'a system error'}.")
