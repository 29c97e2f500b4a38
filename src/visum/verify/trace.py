"""What both sides are asked, and what each leaves behind once its model is gone."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from visum.ops.tensor import Bytes, Floats

ANSWER_TOKENS = 16
_SKETCH_WIDTH = 32


@dataclass(frozen=True)
class Question:
    """One picture, and the text on each side of it."""

    name: str
    pixels: Bytes
    before: str
    after: str
    system: str | None = None
    raw: bool = False
    swept: bool = False  # made by the sweep, not given

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]


@dataclass
class Trace:
    """All from `positions` to `deepstack` are sketches. A tower's rows go view by view, and row by row in a view."""

    ids: list[int]  # IMAGE_ROW for an image row
    views: list[Floats]  # normalised [height, width, 3], as far as whole patches reach
    positions: Floats | None  # if a table's rows are added to the patches
    states: list[Floats]  # state k is the output of the first k blocks; none without a tower
    features: tuple[int, ...] | None  # the states that the projector reads, where a setting chooses them
    rows: Floats  # as the decoder gets them
    deepstack: Floats | None  # the rows that later layers add, side by side
    logits: Floats  # [answer tokens, vocabulary]
    answer: list[int]
    normalised: bool = True  # if not, `views` run from 0 to 1, and the model normalises them
    file_ids: list[int] = field(default_factory=list)  # what tokenizer.json alone makes of the same text


def sketch(rows: Floats) -> Floats:
    """Every row along the same few random directions. Distances survive, and no value is left out."""
    with np.errstate(invalid="ignore", over="ignore"):
        return rows @ _directions(rows.shape[1])


@lru_cache(maxsize=4)
def _directions(width: int) -> Floats:
    return np.random.default_rng(width).standard_normal((width, _SKETCH_WIDTH), np.float32)


def row_errors(found: Floats, expected: Floats) -> Floats:
    """Each row's distance from the expected one, over that one's length."""
    with np.errstate(invalid="ignore"):
        distances = np.linalg.norm(found.astype(np.float64) - expected, axis=1)
        lengths = np.linalg.norm(expected.astype(np.float64), axis=1)
        errors: Floats = distances / np.maximum(lengths, np.finfo(np.float32).tiny)
    return errors


def relative_error(found: Floats, expected: Floats) -> float:
    """Rows count alike, so that a tower's few huge ones cannot hide the rest."""
    return float(np.sqrt(np.mean(row_errors(found, expected) ** 2)))
