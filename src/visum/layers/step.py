"""A decoder step as data: each row's id, position and visible keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from visum.ops.span import AXES, IMAGE_ROW, Span
from visum.ops.tensor import Floats, Ints


@dataclass(frozen=True)
class Mask:
    """Causal, with two options."""

    window: int | None = None  # how far back a row looks, its own position included
    whole_pictures: bool = False  # the rows of one picture all see each other


CAUSAL = Mask()


class Step:
    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self.image_rows = [rows for span in spans for rows in span.image_rows]

    def ids(self) -> Ints:
        """Image rows count down from -1, as Embed takes them."""
        ids = _column([token for span in self.spans for token in span.ids])
        if self.image_rows:
            pictured = ids == IMAGE_ROW
            ids[pictured] = -1 - np.arange(np.count_nonzero(pictured))
        return ids

    def joined_image_rows(self, width: int) -> Floats:
        return np.concatenate(self.image_rows) if self.image_rows else np.empty((0, width), np.float32)

    def wanted(self) -> Ints:
        rows: list[int] = []
        end = 0
        for span in self.spans:
            end += span.rows
            rows += range(end - span.wanted, end)
        return _column(rows)

    def positions(self) -> Ints:
        """[rows, AXES], or one column if no row needs more."""
        parts = []
        for span in self.spans:
            given = span.state.length if span.positions is None else span.positions
            parts.append(
                np.arange(given, given + span.rows, dtype=np.int32)[:, None] if isinstance(given, int) else given
            )
        if any(part.shape[1] > 1 for part in parts):
            parts = [np.broadcast_to(part, (len(part), AXES)) for part in parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def visible(self, mask: Mask) -> Ints:
        parts = [_visible(span, mask) for span in self.spans]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def causal_rows(span: Span) -> Ints:
    """What `Span.visible` is by default."""
    start = span.state.length
    return np.array([(0, end, -1) for end in range(start + 1, start + span.rows + 1)], np.int32)


def _visible(span: Span, mask: Mask) -> Ints:
    visible, start = causal_rows(span) if span.visible is None else span.visible.copy(), span.state.length
    if mask.window:
        np.maximum(visible[:, 0], np.arange(span.rows) + (start + 1 - mask.window), out=visible[:, 0], casting="unsafe")
    if mask.whole_pictures and span.image_rows:
        edges = np.flatnonzero(np.diff(np.equal(span.ids, IMAGE_ROW), prepend=False, append=False))
        for first, end in edges.reshape(-1, 2).tolist():
            visible[first:end, 1] = start + end
    return visible


def _column(values: Sequence[int]) -> Ints:
    return np.array(values, np.int32).reshape(-1, 1)
