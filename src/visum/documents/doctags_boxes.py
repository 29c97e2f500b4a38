"""Guessing the four numbers of a DocTags box from the text layer's geometry, and from the answer's earlier boxes."""

from collections.abc import Sequence
from typing import NamedTuple

from visum.engine.drafting.drafter import Kind

LEFT, TOP, RIGHT, BOTTOM = range(4)

# In steps of the grid, for each side. A model's box is a little larger than the text, and it keeps to its own margins.
_USUAL_MARGINS = (-0.8, -0.3, 0.2, 0.5)
_FARTHEST_MARGIN, _SAME_EDGE = 2.0, 0.3
_AS_BEFORE = Kind(0.85), Kind(0.8), Kind(0.75), Kind(0.7)
_MEASURED = Kind(0.6), Kind(0.65), Kind(0.65), Kind(0.65)
_UNMEASURED = Kind(0.5), Kind(0.15), Kind(0.3), Kind(0.15)


class _Seen(NamedTuple):
    tag: str
    measured: Sequence[float] | None
    written: Sequence[int]


class BoxGuesser:
    def __init__(self) -> None:
        self._seen: list[_Seen] = []

    def learn(self, tag: str, measured: Sequence[float] | None, written: Sequence[int]) -> None:
        self._seen = [*self._seen[-63:], _Seen(tag, measured, written)]

    def guess(self, tag: str, measured: Sequence[float] | None, before: Sequence[int]) -> tuple[int, Kind]:
        """The number after `before`. `measured` is the box of the text that the element is expected to hold."""
        side = len(before)
        if measured is None:
            return max(self._by_habit(tag, before), 0), _UNMEASURED[side]
        edge, usual = measured[side], _USUAL_MARGINS[side]
        margins = [usual]
        for other in reversed(self._seen):
            if (
                other.measured
                and abs((margin := other.written[side] - other.measured[side]) - usual) < _FARTHEST_MARGIN
            ):
                if abs(other.measured[side] - edge) < _SAME_EDGE and other.tag == tag:
                    return other.written[side], _AS_BEFORE[side]
                margins.append(margin)
        return max(round(edge + sum(margins) / len(margins)), 0), _MEASURED[side]

    def _by_habit(self, tag: str, before: Sequence[int]) -> int:
        """As wide and as high as the last of its kind, and as far below the last element as that was."""
        boxes = [other.written for other in self._seen] or [(0, 0, 0, 0)]
        like = next((index for index in reversed(range(len(self._seen))) if self._seen[index].tag == tag), -1)
        if len(before) == TOP:
            return boxes[-1][BOTTOM] + boxes[like][TOP] - boxes[like - 1 if len(boxes) > 1 else 0][BOTTOM]
        if len(before) == BOTTOM:
            return before[TOP] + boxes[like][BOTTOM] - boxes[like][TOP]
        return boxes[like][len(before)]
