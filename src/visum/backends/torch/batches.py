"""A step's spans as rectangular batches, in which everything that differs between steps is the content of a tensor."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from visum.backends.torch.pages import PAGE, SCRATCH_PAGE, PagedState, PagePool, pages_for
from visum.ops.state import Span

SHORT_SPAN = 16  # rows; enough for a token, a box's guesses and the window after them
_LEAST_PAGES = 4  # of a padded context
_GATHERED_BYTES = 512 << 20  # of one layer's keys and values, for a batch of several spans


class Batch(NamedTuple):
    """Spans side by side. Their rows arrive one span after another, and `spread` lays them out as [spans, depth]."""

    slots: Tensor  # [rows]: where in the pool each row's key and value go
    pages: Tensor  # [spans, pages]
    limits: Tensor  # [spans, depth], and
    hidden: Tensor  # [spans, depth], as `Span.visibility` gives them
    sources: Tensor  # [spans, depth]: the row in each cell
    cells: Tensor  # [rows]: the cell of each row
    tails: Tensor  # [spans, remembered]: the rows that stay, counted through every span's remembered and new rows
    conv: Tensor  # [spans, layers, remembered, width]

    def spread(self, rows: Tensor) -> Tensor:
        return rows.reshape(*self.sources.shape, *rows.shape[1:]) if self._in_order else rows[self.sources]

    def collect(self, cells: Tensor) -> Tensor:
        rows = cells.flatten(0, 1)
        return rows if self._in_order else rows[self.cells]

    @property
    def _in_order(self) -> bool:
        return 1 in self.sources.shape


def group_spans(spans: Sequence[Span], pool: PagePool) -> list[list[Span]]:
    """Neighbouring short spans share a batch, unless one long context would make the padding of the rest costly."""
    groups: list[list[Span]] = []
    for span in spans:
        joined = [*groups[-1], span] if groups else []
        if joined and are_short(joined) and len(joined) * _context(joined) * pool.slot_bytes <= _GATHERED_BYTES:
            groups[-1] = joined
        else:
            groups.append([span])
    return groups


def are_short(spans: Sequence[Span]) -> bool:
    return all(span.rows <= SHORT_SPAN for span in spans)


def power_of_two(count: int) -> int:
    """The least one that is no smaller."""
    return 1 << max(count - 1, 0).bit_length()


def make_batch(spans: Sequence[Span], pool: PagePool, *, padded: bool) -> Batch:
    """`conv` is on the device and the rest on the host. A padded batch has one of a few shapes."""
    count, depth, page_count = len(spans), max(span.rows for span in spans), pages_for(_context(spans))
    rows = sum(span.rows for span in spans)
    if padded:
        count, depth, page_count = power_of_two(count), power_of_two(depth), _page_bucket(page_count)
        rows = count * depth

    slots = SCRATCH_PAGE * PAGE + np.arange(rows) % PAGE
    pages = np.full((count, page_count), SCRATCH_PAGE)
    limits = np.ones((count, depth), np.int64)  # padding sees one slot, since a softmax over none is not a number
    hidden = np.full((count, depth), -1)
    sources, cells = np.zeros((count, depth), np.int64), np.zeros(rows, np.int64)
    remembered = pool.shape.conv[1]
    tails = np.arange(count)[:, None] * (remembered + depth) + np.arange(remembered)
    first = 0
    for index, span in enumerate(spans):
        own = np.array(cast(PagedState, span.state).pages[:page_count])
        pages[index] = own[np.minimum(np.arange(page_count), len(own) - 1)]  # never a page that others write
        offsets = np.arange(span.rows)
        positions = span.state.length + offsets
        slots[first + offsets] = own[positions // PAGE] * PAGE + positions % PAGE
        limits[index, offsets], hidden[index, offsets] = span.visibility()
        sources[index, offsets], cells[first + offsets] = first + offsets, index * depth + offsets
        tails[index] += span.rows
        first += span.rows
    conv = torch.stack([span.state.conv for span in spans] + [pool.blank_conv] * (count - len(spans)))
    return Batch._make([*map(torch.from_numpy, (slots, pages, limits, hidden, sources, cells, tails)), conv])


def _context(spans: Sequence[Span]) -> int:
    return max(span.state.length + span.rows for span in spans)


def _page_bucket(pages: int) -> int:
    """4, 6, 8, 12, 16, 24..."""
    ceiling = power_of_two(max(pages, _LEAST_PAGES))
    return ceiling * 3 // 4 if _LEAST_PAGES < pages <= ceiling * 3 // 4 else ceiling
