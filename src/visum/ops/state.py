"""What a sequence remembers between decoder steps: a paged KV cache and recurrent arrays, shared by reference."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeAlias

from visum.ops.program import KvSlot, Program, RecurrentSlot

MOST_SNAPSHOTS = 4  # of one sequence

Mark: TypeAlias = tuple[int, Any]  # a length, and the recurrent state there


@dataclass(frozen=True)
class StateLayout:
    """A program's slots. KV slots with the same window form a group, and a page holds all of a group's slots."""

    groups: tuple[tuple[KvSlot, ...], ...]
    recurrent: tuple[RecurrentSlot, ...]

    @classmethod
    def of(cls, program: Program) -> Self:
        slots = dict.fromkeys(getattr(op, "slot", None) for op in program.ops)
        groups: dict[int | None, list[KvSlot]] = {}
        for slot in slots:
            if isinstance(slot, KvSlot):
                groups.setdefault(slot.window, []).append(slot)
        return cls(tuple(map(tuple, groups.values())), tuple(s for s in slots if isinstance(s, RecurrentSlot)))

    @property
    def windows(self) -> list[int | None]:
        return [group[0].window for group in self.groups]

    @property
    def forgets(self) -> bool:
        """Whether a state can go back only to the lengths at which it took a snapshot."""
        return bool(self.recurrent) or any(self.windows)

    def group_of(self, slot: KvSlot) -> int:
        return self.windows.index(slot.window)

    def values_per_token(self) -> int:
        """Of keys and values, while no window has been passed."""
        return sum(slot.heads * (slot.key_size + slot.value_size) for group in self.groups for slot in group)


class Page(Protocol):
    """A back end's memory, which goes back to it when the last state that holds it lets go."""

    @property
    def address(self) -> int:
        """What the back end finds it by. Never 0."""

    @property
    def nbytes(self) -> int: ...


class PageAllocator(Protocol):
    layout: StateLayout
    page_size: int  # positions in a page

    def new_pages(self, group: int, count: int) -> Sequence[Page]: ...

    def copy_page(self, group: int, page: Any) -> Page: ...

    def blank_recurrent(self) -> Any:
        """Zeros for every recurrent slot, as one object with `nbytes`."""


@dataclass(frozen=True)
class _Snapshot:
    recurrent: Any
    lasting: bool


class SequenceState:
    """A step writes only the positions from `length` on, and replaces `recurrent` when it completes. So a snapshot
    is just references, a fork shares its pages, and an abandoned step can be run again.
    """

    def __init__(self, allocator: PageAllocator) -> None:
        self._allocator = allocator
        self.layout = allocator.layout
        self._windows, self._page_size = self.layout.windows, allocator.page_size
        self.length = 0
        self.recurrent: Any = allocator.blank_recurrent() if self.layout.recurrent else None
        self.pages: list[list[Page | None]] = [[] for _ in self._windows]  # by group; None once a window has passed
        self.page_tables = [array("q") for _ in self._windows]  # their addresses, and 0 for None
        self._snapshots = {0: _Snapshot(self.recurrent, True)}
        self._shared = 0  # other states may read the positions below this
        self._trimmed = 0  # pages, when the windows were last trimmed

    def reserve(self, rows: int) -> None:
        """Make the next `rows` positions writable."""
        whole, begun = divmod(self.length, self._page_size)
        if self.length < self._shared:  # copy on write: at most the one page that is partly filled
            for group, pages in enumerate(self.pages):
                own = [self._allocator.copy_page(group, pages[whole])] if begun else []
                self._replace(group, whole, own)
            self._shared = whole * self._page_size
        needed = -(-(self.length + rows) // self._page_size)
        for group, pages in enumerate(self.pages):
            if needed > len(pages):
                self._replace(group, len(pages), self._allocator.new_pages(group, needed - len(pages)))

    def snapshot(self, *, lasting: bool = True) -> None:
        """Keep the present length reachable. Past the bound, the oldest goes: one that is not `lasting`, if any is."""
        if not self.layout.forgets or not self.length:
            return
        snapshots = self._snapshots | {self.length: _Snapshot(self.recurrent, lasting)}
        if len(snapshots) > 1 + MOST_SNAPSHOTS:
            del snapshots[min(snapshots.keys() - {0}, key=lambda length: (snapshots[length].lasting, length))]
        self._snapshots = snapshots

    def trim(self) -> None:
        """Free the pages that have left their window, unless a snapshot needs them."""
        if self._trimmed == self.length // self._page_size:
            return
        self._trimmed = self.length // self._page_size
        for window, pages, table in zip(self._windows, self.pages, self.page_tables, strict=True):
            if window:
                needed = {index for length in self._snapshots for index in self._pages_read(length, window)}
                for index in range(self._pages_read(self.length, window).start):
                    if index not in needed:
                        pages[index], table[index] = None, 0

    def reachable(self, length: int) -> int:
        """The greatest length, up to the given one, that `rewind` and `fork` accept."""
        length = min(length, self.length)
        if length == self.length or (not self.layout.recurrent and self._has_windows_at(length)):
            return length
        return max(kept for kept in self._snapshots if kept <= length)

    def rewind(self, length: int) -> None:
        if self.reachable(length) != length:
            raise ValueError(f"a state of length {self.length} has no snapshot at {length}")
        if self.layout.recurrent and length != self.length:
            self.recurrent = self._snapshots[length].recurrent
        self._snapshots = {kept: snapshot for kept, snapshot in self._snapshots.items() if kept <= length}
        self.length = length
        for group, pages in enumerate(self.pages):
            if None in pages[(filled := -(-length // self._page_size)) :]:
                self._replace(group, filled, [])

    def mark(self) -> Mark:
        """Before a step that has draft rows, for `reject`."""
        return self.length, self.recurrent

    def reject(self, length: int, mark: Mark) -> None:
        """Forget that step's rows from `length` on, before any `trim` or `snapshot`.

        A recurrent array cannot be cut, and one for each row would cost more than the rows do. So such a state goes
        back to the mark, and the next step reads the good rows again.
        """
        if self.layout.recurrent:
            self.length, self.recurrent = mark
        else:
            self.rewind(length)

    def fork(self, length: int) -> Self:
        """An independent state of the first `length` positions. Nothing is copied."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        filled = -(-length // self._page_size)
        twin.pages, twin.page_tables = [list(pages) for pages in self.pages], [table[:] for table in self.page_tables]
        twin.rewind(length)
        for group in range(len(twin.pages)):
            twin._replace(group, filled, [])
        self._shared, twin._shared, twin._trimmed = max(self._shared, length), filled * self._page_size, -1
        return twin

    def memory(self) -> dict[int, int]:
        """The bytes of each page and snapshot, by its identity, so that what states share can be counted once."""
        held = [self.recurrent, *(snapshot.recurrent for snapshot in list(self._snapshots.values()))]
        held += [page for pages in self.pages for page in list(pages)]
        return {id(part): part.nbytes for part in held if part is not None}

    @property
    def nbytes(self) -> int:
        return sum(self.memory().values())

    def _replace(self, group: int, start: int, pages: Sequence[Page]) -> None:
        self.pages[group][start:] = pages
        self.page_tables[group][start:] = array("q", [page.address for page in pages])

    def _pages_read(self, length: int, window: int) -> range:
        """The pages that the row at position `length` reads or continues."""
        return range(max(length - window + 1, 0) // self._page_size, -(-length // self._page_size))

    def _has_windows_at(self, length: int) -> bool:
        return all(
            pages[index] is not None
            for window, pages in zip(self._windows, self.pages, strict=True)
            if window
            for index in self._pages_read(length, window)
        )
