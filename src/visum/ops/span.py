"""One sequence's rows in a decoder step."""

from collections.abc import Sequence
from dataclasses import dataclass

from visum.ops.state import SequenceState
from visum.ops.tensor import Floats, Ints

IMAGE_ROW = -1  # in `Span.ids`: take the next of `Span.image_rows`
AXES = 3  # of a position: time, row and column. Text has the same number on each


@dataclass(slots=True)
class Span:
    """Consecutive rows that continue one sequence. They fill its cache from `state.length` on.

    A back end reads only `state` and `rows`. The rest becomes the program's inputs.
    """

    state: SequenceState
    ids: Sequence[int]
    wanted: int = 1  # logits are computed for this many last rows
    image_rows: Sequence[Floats] = ()
    positions: Ints | int | None = None  # [rows, AXES]; or the first of a run of text; or, by default, `state.length`
    visible: Ints | None = None  # [rows, 3], as CachedAttention takes it; by default each row sees up to itself

    @property
    def rows(self) -> int:
        return len(self.ids)
