"""Where a model's files disagree with the checkpoint that they are checked against."""

import dataclasses
import math
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from visum.families.base import Family
from visum.verify.tolerances import stage_of, storage_error

# Harmless by themselves: a longer context, and a head that is stored as a copy of the embedding table.
_IGNORED = ("context", "tied")
_VALUES_AT_ONCE = 1 << 22


def differing_settings(family: Family, source: Family) -> Iterator[str]:
    for part in ("preprocessing", "tower", "projector", "decoder"):
        yield from _differences(part, getattr(family, part), getattr(source, part))


def _differences(name: str, value: Any, expected: Any) -> Iterator[str]:
    if dataclasses.is_dataclass(value) and dataclasses.is_dataclass(expected):
        for entry in dataclasses.fields(value):
            if entry.repr and entry.name not in _IGNORED:
                own, theirs = getattr(value, entry.name), getattr(expected, entry.name, None)
                yield from _differences(f"{name}.{entry.name}", own, theirs)
    elif not _same(value, expected):
        yield f"{name} is {_shown(value)}, and in the checkpoint {_shown(expected)}"


def _same(value: Any, expected: Any) -> bool:
    """GGUF stores numbers as float32."""
    if isinstance(value, tuple) and isinstance(expected, tuple):
        return len(value) == len(expected) and all(map(_same, value, expected))
    if isinstance(value, float) and isinstance(expected, float):
        return abs(value - expected) <= 1e-6 * abs(expected)
    return bool(value == expected)


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def damaged_tensor(family: Family, source: Family, stages: Container[str]) -> str | None:
    """The first of some stages' tensors that is further from the checkpoint's than its type explains."""
    for name, tensor in family.record().weights.used.items():
        original = source.files.tensors.get(name)
        if stage_of(name) not in stages or original is None or original.shape[1:] != tensor.shape[1:]:
            continue
        rows, step = min(tensor.shape[0], original.shape[0]), max(1, _VALUES_AT_ONCE // math.prod(tensor.shape[1:]))
        squares = np.zeros(2)
        for start in range(0, rows, step):
            band = slice(start, min(start + step, rows))
            expected = original.to_float(band).astype(np.float64)
            squares += np.sum((tensor.to_float(band) - expected) ** 2), np.sum(expected**2)
        error = np.sqrt(squares[0] / (squares[1] or 1))
        if not np.isfinite(error):
            return f"the tensor {name} holds values that are not numbers"
        if error > 2 * storage_error(tensor.type):
            return f"the tensor {name} is {error:.2g} from the checkpoint's, more than {tensor.type.name} explains"
    return None
