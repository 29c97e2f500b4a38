"""What one more row adds to a decoder step."""

from collections import deque

_SAMPLES = 31
_PRIOR_SAMPLES = 5
_CHEAPEST, _DEAREST = 0.02, 0.6  # at the dearest, sure drafts still run, and so the cost is still measured


class RowCost:
    """A step of n rows takes `1 + share * (n - 1)` single-row steps. One for each model, on the engine's thread."""

    def __init__(self, share: float, *, measured: bool) -> None:
        self.share = share
        self.sharers = 1  # rows of the latest step that were no draft's: one for each answer, and those of prompts
        self._measured = measured
        self._samples = deque([share] * _PRIOR_SAMPLES, _SAMPLES)
        self._last = 0, 0, 0.0

    def record(self, answers: int, rows: int, seconds: float) -> None:
        """Of a step that read no prompt. Only neighbours are compared, as the context and the machine's load drift."""
        last_answers, *last = self._last
        self._last = answers, rows, seconds
        (few, short), (many, long) = sorted([tuple(last), (rows, seconds)])
        if self._measured and answers == last_answers and many >= max(1.4 * few, few + 3):
            row = (long - short) / (many - few)
            single = short - row * (few - 1)
            self._samples.append(row / single if single > 0 else _DEAREST)
            self.share = min(max(sorted(self._samples)[len(self._samples) // 2], _CHEAPEST), _DEAREST)
