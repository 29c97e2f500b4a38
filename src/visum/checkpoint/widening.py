"""The rarer GGUF types. Each is rewritten, as it is read, in a type that back ends have and that holds its values."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visum.errors import ModelError
from visum.ops.block_layouts import Blocks
from visum.ops.tensor import Bytes, Floats, Ints, Tensor
from visum.ops.weight_types import BF16, Q8_WIDE, TYPE_NAMED, WEIGHT_TYPES, WeightType, bit_fields, half_at

_SLICE_VALUES = 1 << 18
_Rewrite = Callable[[Bytes, Floats], Blocks | Bytes]  # from the file's blocks and their values


def _from_package(name: str, code: int, block: int, block_bytes: int) -> WeightType:
    """The gguf package has the lattices' tables. It is slow to import, so only a file that needs it does."""

    def unpack(blocks: Bytes) -> Floats:
        import gguf

        values: Floats = gguf.dequantize(blocks, gguf.GGMLQuantizationType(code))
        return values

    return WeightType(name, code, block, block_bytes, unpack)


@functools.cache
def _e4m3_values() -> Floats:
    """Four exponent bits with a bias of 7 and three of mantissa. There is no infinity, and all ones is NaN."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    magnitudes[127] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


F8_E4M3 = WeightType("F8_E4M3", 43, 1, 1, lambda b: _e4m3_values()[b])


def _levels(values: Floats, steps: NDArray[Any], lowest: int) -> Bytes:
    """`steps` is [blocks, sub-blocks]."""
    inverse = np.divide(1, steps, out=np.zeros(steps.shape, np.float32), where=steps != 0)
    levels = values.reshape(*steps.shape, -1) * inverse[..., None]
    with np.errstate(invalid="ignore"):  # a scale that is not finite stays so, whatever the levels
        return np.asarray(np.rint(levels) - lowest, np.uint8).reshape(len(steps), -1)


def _odd(fields: NDArray[Any]) -> NDArray[np.int8]:
    return np.asarray(2 * fields + 1, np.int8)


def _in_eighths(values: Floats, scale: Floats, sub_scales: NDArray[np.int8]) -> Blocks:
    sub_scales = np.repeat(sub_scales, 16 // sub_scales.shape[1], axis=1)
    return Blocks(_levels(values, scale * sub_scales / 8, -128), scale, sub_scales=sub_scales)


def _lattice(sub_scales: Callable[[Bytes], NDArray[np.int8]]) -> _Rewrite:
    return lambda blocks, values: _in_eighths(values, half_at(blocks, 0), sub_scales(blocks))


def _last_nibbles(blocks: Bytes) -> NDArray[np.int8]:
    return _odd(bit_fields(blocks[:, -8:], 4, 1))


def _iq1_m(blocks: Bytes, values: Floats) -> Blocks:
    """Each of the last four words has four sub-scales, and above them a quarter of the scale's bits."""
    words = blocks[:, -8:].view(np.uint16)
    scale = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1, keepdims=True)
    sub_scales = _odd(words[..., None] >> np.arange(0, 12, 3) & 7).reshape(-1, 16)
    return _in_eighths(values, scale.view(np.float16).astype(np.float32), sub_scales)


def _iq3_s(blocks: Bytes, values: Floats) -> Blocks:
    """Its levels are the odd numbers up to 15, of either sign."""
    scale, sub_scales = half_at(blocks, 0), _odd(bit_fields(blocks[:, -4:], 4, 1))
    return Blocks(_levels(values, scale * sub_scales, -16), scale, 16 * scale, sub_scales, sub_scales)


def _ternary(blocks: Bytes, values: Floats) -> Blocks:
    scale, ones = half_at(blocks, blocks.shape[1] - 2), np.ones((len(blocks), 16), np.int8)
    return Blocks(_levels(values, scale, -1), scale, scale, ones, ones)


def _few_levels(blocks: Bytes, values: Floats) -> Blocks:
    scale = np.repeat(half_at(blocks, 0), values.shape[1] // 32, axis=0)
    return Blocks(_levels(values, scale, -8), scale)


def _mxfp4(blocks: Bytes, values: Floats) -> Blocks:
    """The scale is a power of two. Below a half's least, 2^-24, values are rounded to multiples of that."""
    exponents = blocks[:, :1].astype(np.int32) - 128
    if exponents.max() > 15:
        raise ModelError("an MXFP4 tensor has a scale above 2^15, as no working model has. Download the file again.")
    scale = np.ldexp(np.float32(1), np.maximum(exponents, -24))
    return Blocks(_levels(values, scale, -16), scale)


def _upper_halves(blocks: Bytes, values: Floats) -> Bytes:
    """BF16, for values of at most eight significant bits."""
    return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)


_Q1_0 = WeightType("Q1_0", 41, 128, 18, lambda b: half_at(b, 0) * (2 * bit_fields(b[:, 2:], 1, 1) - np.float32(1)))
_Q2_0 = WeightType("Q2_0", 42, 64, 18, lambda b: half_at(b, 0) * (bit_fields(b[:, 2:], 2, 1) - np.float32(1)))

_WIDENINGS: dict[WeightType, tuple[WeightType, _Rewrite]] = {
    _from_package("IQ1_S", 19, 256, 50): (Q8_WIDE, _lattice(lambda b: _odd(b[:, 35::2] >> 4 & 7))),
    _from_package("IQ1_M", 29, 256, 56): (Q8_WIDE, _iq1_m),
    _from_package("IQ2_XXS", 16, 256, 66): (Q8_WIDE, _lattice(lambda b: _odd(b[:, 9::8] >> 4))),
    _from_package("IQ2_XS", 17, 256, 74): (Q8_WIDE, _lattice(_last_nibbles)),
    _from_package("IQ2_S", 22, 256, 82): (Q8_WIDE, _lattice(_last_nibbles)),
    _from_package("IQ3_XXS", 18, 256, 98): (Q8_WIDE, _lattice(lambda b: 2 * _odd(b[:, 69::4] >> 4))),
    _from_package("IQ3_S", 21, 256, 110): (TYPE_NAMED["Q5_K"], _iq3_s),
    _from_package("TQ1_0", 34, 256, 54): (TYPE_NAMED["Q2_K"], _ternary),
    _from_package("TQ2_0", 35, 256, 66): (TYPE_NAMED["Q2_K"], _ternary),
    _from_package("MXFP4", 39, 32, 17): (TYPE_NAMED["Q5_0"], _mxfp4),
    _from_package("NVFP4", 40, 64, 36): (BF16, _upper_halves),
    _Q1_0: (TYPE_NAMED["Q4_0"], _few_levels),
    _Q2_0: (TYPE_NAMED["Q4_0"], _few_levels),
    F8_E4M3: (BF16, _upper_halves),
}
FILE_TYPES = {kind.code: kind for kind in (*WEIGHT_TYPES.values(), *_WIDENINGS) if kind != Q8_WIDE}


def widen(tensor: Tensor) -> Tensor:
    """The tensor itself, if back ends have its type. A matrix is not read yet."""
    if tensor.type not in _WIDENINGS:
        return tensor
    narrow, (wide, rewrite) = tensor.type, _WIDENINGS[tensor.type]
    shape = tensor.shape if len(tensor.shape) > 1 else (1, *tensor.shape)
    row_values = math.prod(shape[1:])
    rows_at_once, table = max(1, _SLICE_VALUES // row_values), tensor.reshape(*shape)

    def read(rows: Ints) -> Bytes:
        out = np.empty((len(rows), wide.size(row_values)), np.uint8)
        for first in range(0, len(rows), rows_at_once):
            part = slice(first, first + rows_at_once)
            blocks = table.stored(rows[part]).reshape(-1, narrow.block_bytes)
            rewritten = rewrite(blocks, narrow.unpack(blocks))
            packed = rewritten.pack(wide) if isinstance(rewritten, Blocks) else rewritten
            out[part] = packed.reshape(-1, out.shape[1])
        return out

    widened = Tensor.derived(replace(wide, widened_from=narrow), shape, read, [tensor])
    return widened if shape == tensor.shape else widened.reshape(*tensor.shape)
