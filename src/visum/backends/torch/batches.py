"""A step's spans as rectangular batches, in which everything that differs between steps is the content of a tensor."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from visum.backends.torch.pages import PAGE, SCRATCH_PAGE, DeviceAllocator
from visum.errors import BackendError
from visum.ops.program import Value
from visum.ops.span import Span
from visum.ops.tensor import Ints

SHORT_SPAN = 16  # rows; enough for a token and a draft after it
_LEAST_PAGES = 4  # of a padded context
_GATHERED_BYTES = 512 << 20  # of one layer's keys and values, for a batch of several spans

# A group of KV slots and a `visible` input. The layers that have both in common share a PageTable.
TableKey: TypeAlias = tuple[int, Value]


class PageTable(NamedTuple):
    """Where a batch writes and reads in one pool. A location is `page * PAGE + position in the page`."""

    locations: Tensor  # [rows]: where each row's key and value go
    stale: Tensor  # [spans * PAGE]: the rest of each span's last page. A mask hides a stale number, but not a NaN
    pages: Tensor  # [spans, pages]: from the first that the span sees
    visible: Tensor  # [spans, depth, 3]: as CachedAttention takes it, but counted from the first of `pages`


class Batch(NamedTuple):
    """Spans side by side. Their rows arrive one span after another, and `spread` lays them out as [spans, depth]."""

    sources: Tensor  # [spans, depth]: the row in each cell
    cells: Tensor  # [rows]: the cell of each row
    lengths: Tensor  # [spans]: the rows that are not padding
    recurrent: Tensor  # [spans, values]
    tables: Mapping[TableKey, PageTable]

    def spread(self, rows: Tensor) -> Tensor:
        return rows.reshape(*self.sources.shape, *rows.shape[1:]) if self._in_order else rows[self.sources]

    def collect(self, cells: Tensor) -> Tensor:
        rows = cells.flatten(0, 1)
        return rows if self._in_order else rows[self.cells]

    def tensors(self) -> list[Tensor]:
        return [*self[:-1], *(tensor for table in self.tables.values() for tensor in table)]

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Batch":
        tables = {key: PageTable._make(map(convert, table)) for key, table in self.tables.items()}
        return Batch._make([*map(convert, self[:-1]), tables])

    @property
    def _in_order(self) -> bool:
        return 1 in self.sources.shape


def group_spans(spans: Sequence[Span], entry_bytes: int) -> list[list[Span]]:
    """Neighbouring short spans share a batch, unless one long context would make the padding of the rest costly."""
    groups: list[list[Span]] = []
    for span in spans:
        joined = [*groups[-1], span] if groups else []
        context = max((each.state.length + each.rows for each in joined), default=0)
        if joined and are_short(joined) and len(joined) * context * entry_bytes <= _GATHERED_BYTES:
            groups[-1] = joined
        else:
            groups.append([span])
    return groups


def are_short(spans: Sequence[Span]) -> bool:
    return all(span.rows <= SHORT_SPAN for span in spans)


def power_of_two(count: int) -> int:
    """The least one that is no smaller."""
    return 1 << max(count - 1, 0).bit_length()


def make_batch(
    spans: Sequence[Span], masks: Mapping[TableKey, Ints], allocator: DeviceAllocator, *, padded: bool
) -> Batch:
    """`masks` has these spans' rows of each `visible` input. A padded batch has one of a few shapes.

    `recurrent` is on the device and the rest on the host.
    """
    counts = [span.rows for span in spans]
    shape = (power_of_two(len(spans)), power_of_two(max(counts))) if padded else (len(spans), max(counts))
    lengths = np.array(counts + [0] * (shape[0] - len(spans)), np.int64)
    real = np.flatnonzero(np.arange(shape[1]) < lengths[:, None])
    sources, cells = np.zeros(shape, np.int64), np.zeros(shape[0] * shape[1] if padded else len(real), np.int64)
    sources.flat[real], cells[: len(real)] = np.arange(len(real)), real
    states = [span.state.recurrent for span in spans] if allocator.layout.recurrent else []
    recurrent = torch.stack(states + [allocator.blank_recurrent()] * (shape[0] - len(states)))
    tables = {key: _page_table(spans, key[0], mask, shape, padded=padded) for key, mask in masks.items()}
    return Batch._make([*map(torch.from_numpy, (sources, cells, lengths)), recurrent, tables])


def _page_table(spans: Sequence[Span], group: int, mask: Ints, shape: tuple[int, int], *, padded: bool) -> PageTable:
    locations = SCRATCH_PAGE * PAGE + np.arange(shape[0] * shape[1] if padded else len(mask)) % PAGE
    stale = np.tile(SCRATCH_PAGE * PAGE + np.arange(PAGE), (shape[0], 1))
    visible = np.tile([0, 1, -1], (*shape, 1))  # padding sees one position, since a softmax over none is not a number
    seen, row = [], 0
    for index, span in enumerate(spans):
        own, end = mask[row : row + span.rows].astype(np.int64), span.state.length + span.rows
        first_page = min(int(own[:, 0].min()), span.state.length) // PAGE
        addresses = np.array(span.state.page_tables[group][first_page : -(-end // PAGE)], np.int64)
        in_range = ((own[:, 0] >= 0) & (own[:, 0] < own[:, 1]) & (own[:, 1] <= end)).all()
        if not (in_range and (first_page + len(addresses)) * PAGE >= end and addresses.all()):
            raise BackendError("a mask or page table is out of range.")  # on a GPU, a bad index would end its use
        positions = np.arange(span.state.length, end) - first_page * PAGE
        locations[row : row + span.rows] = addresses[positions // PAGE] * PAGE + positions % PAGE
        filled = end % PAGE or PAGE
        stale[index, filled:] = addresses[-1] * PAGE + np.arange(filled, PAGE)
        visible[index, : span.rows] = own - first_page * PAGE
        seen.append(addresses)
        row += span.rows
    most = max(map(len, seen))
    pages = np.full((shape[0], _page_bucket(most) if padded else most), SCRATCH_PAGE)
    for addresses, listed in zip(seen, pages, strict=False):
        listed[:] = np.resize(addresses, len(listed))  # its own again, never a page that others write
    return PageTable._make(map(torch.from_numpy, (locations, stale.ravel(), pages, visible)))


def _page_bucket(pages: int) -> int:
    """4, 6, 8, 12, 16, 24..."""
    ceiling = power_of_two(max(pages, _LEAST_PAGES))
    return ceiling * 3 // 4 if _LEAST_PAGES < pages <= ceiling * 3 // 4 else ceiling
