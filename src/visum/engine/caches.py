"""What is kept between requests: each picture's rows, and the decoder state of recent conversations."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from visum.ops.state import SequenceState
from visum.ops.tensor import Floats

_MOST_PREFIXES = 64  # each lookup compares with them all


class ImageCache:
    """Any thread may `get`, and only the engine's may `put`. The least recently used rows go first."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._rows: OrderedDict[bytes, Floats] = OrderedDict()
        self.nbytes = 0

    @property
    def borrows(self) -> bool:
        return self.nbytes > self._budget

    def get(self, key: bytes) -> Floats | None:
        with suppress(KeyError):
            self._rows.move_to_end(key)
        return self._rows.get(key)

    def put(self, key: bytes, rows: Floats, borrowed: float = 0) -> None:
        """`borrowed` bytes add to the budget."""
        if key in self._rows or rows.nbytes > self._budget + borrowed:
            return
        self._rows[key] = rows
        self.nbytes += rows.nbytes
        self.trim(borrowed)

    def trim(self, borrowed: float) -> None:
        while self.nbytes > self._budget + borrowed:
            self.nbytes -= self._rows.popitem(last=False)[1].nbytes


@dataclass(frozen=True, eq=False)
class _Prefix:
    keys: NDArray[np.int64]
    prompt_length: int
    state: SequenceState

    def shared(self, keys: NDArray[np.int64]) -> int:
        length = min(len(keys), len(self.keys))
        differing = np.flatnonzero(keys[:length] != self.keys[:length])
        return int(differing[0]) if len(differing) else length


class PrefixCache:
    """For the scheduler's use only. The oldest state goes first."""

    def __init__(self, budget: float, most: int = _MOST_PREFIXES) -> None:
        self.budget, self._most = budget, most
        self._prefixes: list[_Prefix] = []

    @property
    def nbytes(self) -> int:
        """Pages and snapshots that several states share count once."""
        return sum({part: size for prefix in self._prefixes for part, size in prefix.state.memory().items()}.values())

    def find(
        self, keys: NDArray[np.int64], longer_than: int = 0, boundary: Callable[[int], int] = int
    ) -> SequenceState | None:
        """A fork of the longest state that `keys` starts with. `boundary` cuts a length back to where one may end."""
        lengths = {prefix: prefix.state.reachable(boundary(prefix.shared(keys))) for prefix in self._prefixes}
        best = max(lengths, key=lengths.__getitem__, default=None)
        return best.state.fork(lengths[best]) if best and lengths[best] > longer_than else None

    def put(self, keys: NDArray[np.int64], prompt_length: int, state: SequenceState) -> None:
        """Keep a state that has read `keys`, and may go on reading. It replaces those whose prompt it continues."""
        if state.nbytes > self.budget:
            self._prefixes = [prefix for prefix in self._prefixes if prefix.state is not state]
            return
        kept = [prefix for prefix in self._prefixes if prefix.shared(keys) < prefix.prompt_length]
        self._prefixes = [*kept, _Prefix(keys, min(prompt_length, len(keys)), state)][-self._most :]
        while self.nbytes > self.budget:
            self._prefixes = self._prefixes[1:]  # never changed in place: other threads read `nbytes`


class Caches:
    def __init__(self, budget: float, most_prefixes: int = _MOST_PREFIXES) -> None:
        """A picture's rows are small beside its keys and values, and cost the most to compute again."""
        self.images = ImageCache(budget / 4)
        self.prefixes = PrefixCache(budget * 3 / 4, most_prefixes)

    def put_frames(self, key: bytes, rows: Floats) -> None:
        """A long video's state outgrows the prefixes' budget, so its rows may borrow what they leave unused."""
        self.images.put(key, rows, self._unused)

    def put_prefix(self, keys: NDArray[np.int64], prompt_length: int, state: SequenceState) -> None:
        self.prefixes.put(keys, prompt_length, state)
        if self.images.borrows:
            self.images.trim(self._unused)

    @property
    def _unused(self) -> float:
        return max(self.prefixes.budget - self.prefixes.nbytes, 0)
