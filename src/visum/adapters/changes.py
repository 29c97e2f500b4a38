"""What an adapter does to a model's tensors. Nothing is computed until a tensor is read."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from visum.errors import ModelError
from visum.ops.tensor import Bytes, Floats, Ints, Tensor
from visum.ops.weight_types import F32

WRONG_BASE = "Use the model that the adapter was trained on."


@dataclass
class Adapter:
    path: Path
    files: list[Path]  # all that decide what it does
    strength: float  # its deltas have been multiplied by this
    architecture: str | None = None  # of a GGUF adapter, whose tensors have GGUF's names and layout already
    replacements: dict[str, Tensor] = field(default_factory=dict)  # weights that were trained whole
    deltas: dict[str, Tensor] = field(default_factory=dict)

    def identity(self) -> str:
        """A digest of its whole content, whatever its files are called. Batch results record it."""
        digest = hashlib.sha256(repr(self.strength).encode())
        for path in self.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def _computed(shape: tuple[int, ...], values: Callable[[Ints], Floats], *sources: Tensor) -> Tensor:
    def read(rows: Ints) -> Bytes:
        return np.ascontiguousarray(values(rows), np.float32).reshape(len(rows), math.prod(shape[1:])).view(np.uint8)

    return Tensor.derived(F32, shape, read, sources)


def low_rank(up: Tensor, down: Tensor, scale: float, origin: str) -> Tensor:
    """scale * up @ down, of [outputs, rank] and [rank, inputs...]. A convolution's `up` has further axes of size 1."""
    if (
        min(len(up.shape), len(down.shape)) < 2
        or math.prod(up.shape[1:]) != down.shape[0]
        or 0 in up.shape + down.shape
    ):
        raise _misfit(origin, up, down)
    rank = down.shape[0]

    def values(rows: Ints) -> Floats:
        return up.to_float(rows).reshape(-1, rank) * np.float32(scale) @ down.to_float().reshape(rank, -1)

    delta = _computed((up.shape[0], *down.shape[1:]), values, up, down)
    return delta if len(delta.shape) == 2 else delta.reshape(*delta.shape)


def stacked_low_rank(up: Tensor, down: Tensor, scale: float, origin: str) -> Tensor:
    """The same for each expert."""
    if len(up.shape) != 3 or len(down.shape) != 3 or (up.shape[0], up.shape[2]) != down.shape[:2]:
        raise _misfit(origin, up, down)
    shape = *up.shape[:2], down.shape[2]
    return _computed(shape, lambda rows: up.to_float(rows) * np.float32(scale) @ down.to_float(rows), up, down)


def added(base: Tensor, delta: Tensor) -> Tensor:
    """In float32, whatever the base is: rounding to its type would lose much of a small change."""
    total = _computed(base.shape, lambda rows: base.to_float(rows) + delta.to_float(rows), base, delta)
    return total if len(base.shape) in (2, 3) else total.reshape(*base.shape)


def in_float32(matrix: Tensor) -> Tensor:
    return _computed(matrix.shape, matrix.to_float, matrix)


def _misfit(origin: str, up: Tensor, down: Tensor) -> ModelError:
    return ModelError(f"{origin} has factors of {up.shape} and {down.shape}, which do not fit. Save the adapter again.")
