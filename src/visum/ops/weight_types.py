"""The number formats that weights may have, each with a plain NumPy dequantiser.

A quantised format stores blocks of consecutive inputs. Every dequantiser takes [blocks, block_bytes] and returns
[blocks, block]; the byte layouts are ggml's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]

IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)


@dataclass(frozen=True)
class WeightType:
    name: str
    code: int  # the type's number in a GGUF file
    block: int  # values in a block
    block_bytes: int
    unpack: Callable[[_Bytes], _Floats] = field(repr=False, compare=False)
    widened_from: "WeightType | None" = field(default=None, repr=False, compare=False)  # the file's type, if another

    def size(self, values: int) -> int:
        return values // self.block * self.block_bytes

    def dequantise(self, data: _Bytes) -> _Floats:
        """Flat float32 values of whole blocks."""
        return self.unpack(np.ascontiguousarray(data).reshape(-1, self.block_bytes)).reshape(-1)


def half_at(blocks: _Bytes, offset: int) -> _Floats:
    return blocks[:, offset : offset + 2].view(np.float16).astype(np.float32)


def bit_fields(packed: _Bytes, bits: int, run: int) -> _Bytes:
    """Unpack `bits`-wide fields. Each `run` of bytes gives all its lowest fields, then all the next ones."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    count, size = packed.shape
    fields = (packed.reshape(count, size // run, 1, run) >> shifts) & np.uint8((1 << bits) - 1)
    return fields.reshape(count, size * 8 // bits)


def _five_bits(packed: _Bytes) -> _Floats:
    return (bit_fields(packed[:, 4:], 4, 16) | bit_fields(packed[:, :4], 1, 1) << 4).astype(np.float32)


def _scaled(levels: _Floats, scales: _Floats, minimums: _Floats | None = None) -> _Floats:
    """Apply one scale (and minimum) to each sub-block of a 256-value block."""
    values = levels.reshape(*scales.shape, 256 // scales.shape[1]) * scales[..., None]
    return values if minimums is None else values - minimums[..., None]


def _six_bit_scaled(blocks: _Bytes, levels: _Bytes) -> _Floats:
    """Q4_K and Q5_K: eight scales and eight minimums of 6 bits each, in 12 bytes."""
    first, second, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([first & 63, shared & 15 | first >> 6 << 4]).astype(np.float32)
    minimums = np.hstack([second & 63, shared >> 4 | second >> 6 << 4]).astype(np.float32)
    return _scaled(levels.astype(np.float32), half_at(blocks, 0) * scales, half_at(blocks, 2) * minimums)


def _q2_k(blocks: _Bytes) -> _Floats:
    scales, minimums = np.hsplit(bit_fields(blocks[:, :16], 4, 16).astype(np.float32), 2)
    levels = bit_fields(blocks[:, 16:80], 2, 32).astype(np.float32)
    return _scaled(levels, half_at(blocks, 80) * scales, half_at(blocks, 82) * minimums)


def _q3_k(blocks: _Bytes) -> _Floats:
    levels = (bit_fields(blocks[:, 32:96], 2, 32) | bit_fields(blocks[:, :32], 1, 32) << 2).astype(np.float32) - 4
    scales = (bit_fields(blocks[:, 96:104], 4, 8) | bit_fields(blocks[:, 104:108], 2, 4) << 4).astype(np.float32) - 32
    return _scaled(levels, half_at(blocks, 108) * scales)


def _q5_k(blocks: _Bytes) -> _Floats:
    levels = bit_fields(blocks[:, 48:], 4, 32) | bit_fields(blocks[:, 16:48], 1, 32) << 4
    return _six_bit_scaled(blocks, levels.astype(np.uint8))


def _q6_k(blocks: _Bytes) -> _Floats:
    levels = (bit_fields(blocks[:, :128], 4, 64) | bit_fields(blocks[:, 128:192], 2, 32) << 4).astype(np.float32) - 32
    return _scaled(levels, half_at(blocks, 208) * blocks[:, 192:208].view(np.int8).astype(np.float32))


def _iq4_xs(blocks: _Bytes) -> _Floats:
    scales = (bit_fields(blocks[:, 4:8], 4, 1) | bit_fields(blocks[:, 2:4], 2, 1) << 4).astype(np.float32) - 32
    return _scaled(IQ4_LEVELS[bit_fields(blocks[:, 8:], 4, 16)], half_at(blocks, 0) * scales)


def _q8_wide(blocks: _Bytes) -> _Floats:
    numbers = blocks[:, 2:].view(np.int8).astype(np.float32)
    return _scaled(numbers[:, 16:], half_at(blocks, 0) * numbers[:, :16] / 8)


def _four_bits(packed: _Bytes) -> _Floats:
    return bit_fields(packed, 4, 16).astype(np.float32)


F32 = WeightType("F32", 0, 1, 4, lambda b: b.view(np.float32))
F16 = WeightType("F16", 1, 1, 2, lambda b: half_at(b, 0))
BF16 = WeightType("BF16", 30, 1, 2, lambda b: (b.view(np.uint16).astype(np.uint32) << 16).view(np.float32))
Q8_0 = WeightType("Q8_0", 8, 32, 34, lambda b: half_at(b, 0) * b[:, 2:].view(np.int8).astype(np.float32))
# In no file: a half, 16 sub-scales and 256 levels that count eighths. It holds IQ1, IQ2 and IQ3_XXS.
Q8_WIDE = WeightType("Q8_WIDE", 1000, 256, 274, _q8_wide)

WEIGHT_TYPES = {
    weight_type.code: weight_type
    for weight_type in (
        F32,
        F16,
        BF16,
        Q8_0,
        WeightType("Q4_0", 2, 32, 18, lambda b: half_at(b, 0) * (_four_bits(b[:, 2:]) - 8)),
        WeightType("Q4_1", 3, 32, 20, lambda b: half_at(b, 0) * _four_bits(b[:, 4:]) + half_at(b, 2)),
        WeightType("Q5_0", 6, 32, 22, lambda b: half_at(b, 0) * (_five_bits(b[:, 2:]) - 16)),
        WeightType("Q5_1", 7, 32, 24, lambda b: half_at(b, 0) * _five_bits(b[:, 4:]) + half_at(b, 2)),
        WeightType("IQ4_NL", 20, 32, 18, lambda b: half_at(b, 0) * IQ4_LEVELS[bit_fields(b[:, 2:], 4, 16)]),
        WeightType("Q2_K", 10, 256, 84, _q2_k),
        WeightType("Q3_K", 11, 256, 110, _q3_k),
        WeightType("Q4_K", 12, 256, 144, lambda b: _six_bit_scaled(b, bit_fields(b[:, 16:], 4, 32))),
        WeightType("Q5_K", 13, 256, 176, _q5_k),
        WeightType("Q6_K", 14, 256, 210, _q6_k),
        WeightType("IQ4_XS", 23, 256, 136, _iq4_xs),
        Q8_WIDE,
    )
}
TYPE_NAMED = {weight_type.name: weight_type for weight_type in WEIGHT_TYPES.values()}
