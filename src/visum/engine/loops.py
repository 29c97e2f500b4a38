"""Noticing that an answer has fallen into an exact cycle."""

import numpy as np

_LONGEST_CYCLE = 512
_FEWEST_REPEATS = 4
# A dotted line or a table's empty rows repeat for some hundreds of tokens and then go on.
_LEAST_PATIENCE, _MOST_PATIENCE = 256, 1024


class LoopGuard:
    def __init__(self, room: int) -> None:
        """`room` is how many tokens the answer may have. With little, the guard speaks up before it runs out."""
        cycles = np.arange(1, _LONGEST_CYCLE + 1)
        patience = min(max(room // 2, _LEAST_PATIENCE), _MOST_PATIENCE)
        self._needed = np.maximum(patience, cycles * _FEWEST_REPEATS) - cycles
        self._recent = np.full(_LONGEST_CYCLE, -1)  # the latest token first
        self._matches = np.zeros(_LONGEST_CYCLE, np.int64)  # per cycle length: tokens in a row that repeated

    def trips(self, token: int) -> bool:
        self._matches += 1
        self._matches *= self._recent == token
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._matches >= self._needed).any())
