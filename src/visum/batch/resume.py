"""Which items of a job are still to do."""

import os
from collections.abc import Iterator

from visum.batch.job import Line
from visum.batch.results import Results
from visum.documents.disk_set import DiskSet
from visum.documents.inputs import Inputs, Item


class Remaining:
    """The inputs' items that have no answer in the results yet."""

    def __init__(self, inputs: Inputs, results: Results) -> None:
        self._visited = inputs.visited
        self._items, self._keys = DiskSet(), DiskSet()
        self.done = 0
        for item in inputs:
            if (item.path, item.page) in results.answered:
                self.done += 1
            else:
                self._items.add(item)
                self._keys.add((item.path, item.page))

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        return (Item(*fields) for fields in self._items)

    def supersedes(self, error: Line) -> bool:
        """Whether this run takes the place of an earlier error line. Errors about other inputs stay on record."""
        path, page = error["path"], error["page"]
        if (path, page) in self._keys or (path, None) in self._keys or not os.path.lexists(path):
            return True
        return page is None and path in self._visited
