"""Which items of a job are still to do, and what becomes of earlier answers whose files have moved or changed."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from visum.batch.job import Line
from visum.batch.results import Results
from visum.documents.disk_set import DiskMap, DiskSet
from visum.documents.inputs import Inputs, Item

_CLOCK_SLACK = 2  # seconds, the step of FAT's file times


class Listing:
    """The inputs' items, each with its file's digest. They wait on disk, and can be read many times."""

    def __init__(self, inputs: Inputs) -> None:
        self.visited = inputs.visited
        self.files = DiskMap()  # for each path: its name, and its SHA-256 if it can be read
        self._items = DiskSet()
        for item in inputs:
            if item.path not in self.files:
                sha256 = _sha256(item.path)
                self.files.add(item.path, (item.file, sha256))
            self._items.add(item._replace(sha256=sha256))

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        return (Item(*fields) for fields in self._items)


class Remaining:
    """The listed items that have no current answer in the results."""

    def __init__(self, listing: Listing, results: Results) -> None:
        self._listing, self._results = listing, results
        self._written = _modified(results.path)
        self._answered_as = DiskMap()  # for a listed path, the path under which the results have its answers
        self._moved = DiskMap()  # the other way round, where the two differ
        self._stale = DiskSet()  # paths in the results
        self._undigested = DiskSet()  # paths and digests that the results lack
        self._match_files()

        self._items, self._keys = DiskSet(), DiskSet()
        for item in listing:
            if (self._answered_as.get(item.path), item.page) not in results.answered:
                self._items.add(item)
                self._keys.add((item.path, item.page))
        self.done = len(listing) - len(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        return (Item(*fields) for fields in self._items)

    def begin(self, settings: Mapping[str, Any]) -> None:
        """Bring the results up to date, and open them for new lines."""
        self._results.begin(settings, self._revise)
        if self._undigested:
            self._results.record_contents(self._undigested)

    def _match_files(self) -> None:
        listed, known = self._listing.files, self._results.files
        names, unanswered = DiskSet(), DiskMap()  # the second has each path under several keys
        for path, (file, sha256) in listed.items():
            names.add(file)
            earlier = known.get(path)
            # A file that cannot be read just now keeps its answers.
            if earlier and (sha256 in (None, earlier[1]) or (earlier[1] is None and self._predates_results(path))):
                self._answered_as.add(path, path)
                if sha256 and not earlier[1]:
                    self._undigested.add((path, sha256))
            elif sha256:
                for key in ((file, sha256), (None, sha256), *([(file, None)] if self._predates_results(path) else ())):
                    unanswered.add(key, path)

        for by_name in (True, False):  # among copies of one picture, each keeps its own answer
            for path, (file, sha256) in known.items():
                if self._answered_as.get(path) == path or path in self._moved:
                    continue
                vacated = path in listed or not os.path.lexists(path)
                if (sha256 and by_name) or (vacated and (sha256 or by_name)):
                    self._move(path, unanswered, (file if by_name else None, sha256))
                if not by_name and path not in self._moved and (path in listed or (vacated and file in names)):
                    self._stale.add(path)

    def _move(self, path: str, unanswered: DiskMap, key: object) -> None:
        while new_path := unanswered.pop(key):
            if new_path not in self._answered_as:
                self._answered_as.add(new_path, path)
                self._moved.add(path, new_path)
                return

    def _predates_results(self, path: str) -> bool:
        """All that can be told of a file whose answer has no digest."""
        return _modified(path) <= self._written + _CLOCK_SLACK

    def _revise(self, line: Line) -> Line | None:
        path, page = line["path"], line["page"]
        if "error" in line:  # one that this run takes the place of is dropped. Those about other inputs stay
            retried = (path, page) in self._keys or (path, None) in self._keys
            overwritten = path in self._stale or self._answered_as.get(path) not in (None, path)
            replaced = overwritten or path in self._moved or not os.path.lexists(path)
            whole_file = page is None or "start" in line  # a video may now be cut into other stretches
            return None if retried or replaced or (whole_file and path in self._listing.visited) else line
        if new_path := self._moved.get(path):
            file, sha256 = self._listing.files.get(new_path)
            return line | {"file": file, "path": new_path, "sha256": sha256}
        return None if path in self._stale else line


def _sha256(path: str) -> str | None:
    try:
        if Path(path).is_file():  # reading a pipe would never end
            with Path(path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        pass
    return None


def _modified(path: str | Path) -> float:
    try:
        return Path(path).stat().st_mtime
    except OSError:
        return math.inf
