"""Writing quantised blocks in ggml's byte layouts: the reverse of weight_types.py's dequantisers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visum.ops.tensor import Bytes, Floats
from visum.ops.weight_types import WeightType

_NONE: NDArray[Any] = np.empty((0, 0), np.int8)


class Blocks(NamedTuple):
    """value = scale * sub_scale * level - minimum * sub_minimum. Each array has a row for each block."""

    levels: Bytes  # numbered from the type's lowest
    scale: Floats
    minimum: Floats = _NONE
    sub_scales: NDArray[np.int8] = _NONE
    sub_minimums: NDArray[np.int8] = _NONE

    def pack(self, kind: WeightType) -> Bytes:
        """[blocks, block_bytes]"""
        return np.hstack([part.view(np.uint8) for part in _LAYOUTS[kind.name](self)])


_Parts = list[NDArray[Any]]


def _half(values: Floats) -> NDArray[np.float16]:
    return values.astype(np.float16)


def _join(numbers: NDArray[Any], bits: int, run: int, place: int = 0) -> Bytes:
    """Pack each number's `bits` bits from `place` up, in the order that `bit_fields` reads."""
    fields = (numbers.view(np.uint8) >> place & (1 << bits) - 1).reshape(len(numbers), -1, 8 // bits, run)
    packed: NDArray[Any] = fields[:, :, 0].copy()
    for part in range(1, 8 // bits):
        packed |= fields[:, :, part] << part * bits
    return packed.reshape(len(numbers), -1)


def _four_bits(b: Blocks) -> _Parts:
    return [_join(b.levels, 4, 16)]


def _five_bits(b: Blocks) -> _Parts:
    return [_join(b.levels, 1, 1, 4), *_four_bits(b)]


def _six_bit_scales(b: Blocks) -> _Parts:
    scales, minimums = b.sub_scales.view(np.uint8), b.sub_minimums.view(np.uint8)
    first, second = (numbers[:, :4] | numbers[:, 4:] >> 4 << 6 for numbers in (scales, minimums))
    return [_half(b.scale), _half(b.minimum), first, second, scales[:, 4:] & 15 | minimums[:, 4:] << 4]


def _q2_k(b: Blocks) -> _Parts:
    scales = _join(np.hstack([b.sub_scales, b.sub_minimums]), 4, 16)
    return [scales, _join(b.levels, 2, 32), _half(b.scale), _half(b.minimum)]


def _q3_k(b: Blocks) -> _Parts:
    scales = b.sub_scales + 32
    levels = [_join(b.levels, 1, 32, 2), _join(b.levels, 2, 32)]
    return [*levels, _join(scales, 4, 8), _join(scales, 2, 4, 4), _half(b.scale)]


def _iq4_xs(b: Blocks) -> _Parts:
    scales = b.sub_scales + 32
    return [_half(b.scale), _join(scales, 2, 1, 4), _join(scales, 4, 1), *_four_bits(b)]


_LAYOUTS: dict[str, Callable[[Blocks], _Parts]] = {
    "Q4_0": lambda b: [_half(b.scale), *_four_bits(b)],
    "Q4_1": lambda b: [_half(b.scale), _half(-b.minimum), *_four_bits(b)],
    "Q5_0": lambda b: [_half(b.scale), *_five_bits(b)],
    "Q5_1": lambda b: [_half(b.scale), _half(-b.minimum), *_five_bits(b)],
    "IQ4_NL": lambda b: [_half(b.scale), *_four_bits(b)],
    "IQ4_XS": _iq4_xs,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda b: [*_six_bit_scales(b), _join(b.levels, 4, 32)],
    "Q5_K": lambda b: [*_six_bit_scales(b), _join(b.levels, 1, 32, 4), _join(b.levels, 4, 32)],
    "Q6_K": lambda b: [_join(b.levels, 4, 64), _join(b.levels, 2, 32, 4), b.sub_scales, _half(b.scale)],
    "Q8_WIDE": lambda b: [_half(b.scale), b.sub_scales, b.levels ^ 128],
}
