"""Rotary positions (RoPE): from each row's position to the cosines and sines that attention takes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from visum.errors import ModelError
from visum.ops.program import Pairing
from visum.ops.tensor import Floats, Ints


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    amplitude: float = 1.0  # multiplies the cosines and sines

    def scaled(self, frequencies: Floats, base: float) -> Floats:
        """Fast frequencies are kept, slow ones are divided by the factor, and a ramp joins the two."""
        size = 2 * len(frequencies)
        low, high = (
            size * math.log(self.original_context / (turns * 2 * math.pi)) / (2 * math.log(base))
            for turns in (self.beta_fast, self.beta_slow)
        )
        low, high = max(math.floor(low), 0), min(math.ceil(high), size - 1)
        ramp = np.clip((np.arange(len(frequencies)) - low) / (high - low or 0.001), 0, 1)
        scaled: Floats = (frequencies * (1 - ramp + ramp / self.factor)).astype(np.float32)
        return scaled


@dataclass(frozen=True)
class Rope:
    """A decoder's. It turns the first `size` dimensions of each head."""

    size: int
    base: float
    pairing: Pairing = "halves"
    linear_factor: float = 1.0
    divisors: tuple[float, ...] = ()  # one for each frequency, which is how GGUF files hold Llama 3's scaling
    yarn: Yarn | None = None
    sections: tuple[int, ...] = ()  # how many frequencies follow time, the row and the column (M-RoPE)
    interleaved: bool = False  # whether the three axes take turns, or come in blocks

    def __post_init__(self) -> None:
        usable = self.size >= 2 and not self.size % 2 and self.base > 1 and self.linear_factor > 0
        usable &= len(self.divisors) in (0, self.size // 2) and all(divisor > 0 for divisor in self.divisors)
        usable &= not self.yarn or min(self.yarn.factor, self.yarn.beta_fast, self.yarn.beta_slow) > 0
        if self.sections:
            usable &= len(self.sections) == 3 and min(self.sections) >= 0
            usable &= self.interleaved or sum(self.sections) == self.size // 2
        if not usable:
            raise ModelError(f"the model's rotary positions cannot be {self}. Download or convert the model again.")

    @cached_property
    def frequencies(self) -> Floats:
        # Rounded to float32 at each step, as transformers does: at long contexts the rounding shows in the angles.
        exponents = np.arange(0, self.size, 2, dtype=np.float32) / np.float32(self.size)
        plain: Floats = np.reciprocal((self.base ** exponents.astype(np.float64)).astype(np.float32))
        scaled: Floats = plain / np.float32(self.linear_factor) / np.array(self.divisors or 1, np.float32)
        scaled[scaled < 1e-20] = 0  # a huge divisor stands for a pair that does not turn
        return self.yarn.scaled(scaled, self.base) if self.yarn else scaled

    @cached_property
    def axes(self) -> NDArray[np.intp]:
        """The axis of the position that each frequency reads."""
        if not self.interleaved:
            return np.repeat(np.arange(3), self.sections or (self.size // 2, 0, 0))
        index = np.arange(self.size // 2)
        return np.where(index < 3 * np.take(self.sections, index % 3), index % 3, 0)

    def rotation(self, positions: Ints) -> Floats:
        """`positions` has a column for each axis, or one for all."""
        chosen = positions if positions.shape[1] == 1 else positions[:, self.axes]
        rotation = _rotation(chosen.astype(np.float32, order="C") * self.frequencies)
        return rotation * self.yarn.amplitude if self.yarn else rotation


@dataclass(frozen=True)
class GridRope:
    """A tower's. The first half of the angles follows one axis of the patch grid, and the second half the other."""

    size: int
    base: float
    pairing: Pairing
    first_axis: Literal["row", "column"]
    alternating: bool = False  # the axes take turns, and do not have a half each
    staggered: bool = False  # the second axis's frequencies lie between the first's

    def __post_init__(self) -> None:
        if self.size % 4:
            raise ModelError(f"a vision head of size {self.size} cannot be turned along two axes. Check the files.")

    def rotation(self, cells: Ints) -> Floats:
        """`cells` is [patches, 2]: each one's row and column."""
        steps = np.arange(0, self.size, 4) + np.array([[0], [2 * self.staggered]])
        ordered = cells if self.first_axis == "row" else cells[:, ::-1]
        angles = ordered.astype(np.float32)[:, :, None] * (self.base ** (-steps / self.size)).astype(np.float32)
        return _rotation((angles.swapaxes(1, 2) if self.alternating else angles).reshape(len(cells), -1))


def llama3_divisors(rope: Rope, factor: float, low: float, high: float, original_context: int) -> tuple[float, ...]:
    """Waves that fit the original context `high` times are kept, and those that fit under `low` times are slowed."""
    turns = original_context * rope.frequencies.astype(np.float64) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low or 1e-9), 0, 1)
    return tuple((1 / ((1 - kept) / factor + kept)).astype(np.float32).tolist())


def _rotation(angles: Floats) -> Floats:
    return np.ascontiguousarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))
