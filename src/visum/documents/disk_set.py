"""A set of names that takes the same memory however many files a job has."""

import json
import sqlite3
import weakref
from collections.abc import Iterator
from typing import Any

from visum.errors import RequestError

_CACHE_KIB = 256


class DiskSet:
    """Holds what JSON can spell. SQLite moves it to a nameless temporary file once it outgrows a small cache."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        self._execute("CREATE TABLE members (member TEXT UNIQUE)")
        self._count = 0

    def add(self, member: object) -> bool:
        """Whether it is new."""
        added = self._execute("INSERT OR IGNORE INTO members VALUES (?)", json.dumps(member)).rowcount
        self._count += added
        return bool(added)

    def __contains__(self, member: object) -> bool:
        return bool(self._execute("SELECT 1 FROM members WHERE member = ?", json.dumps(member)).fetchone())

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        """In the order of adding."""
        return self._members("rowid")

    def sorted(self) -> Iterator[Any]:
        return self._members("member")

    def _members(self, order: str) -> Iterator[Any]:
        for (member,) in self._execute(f"SELECT member FROM members ORDER BY {order}"):
            yield json.loads(member)

    def _execute(self, statement: str, *values: str) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise RequestError(
                f"the list of files cannot be kept in the temporary folder ({error}). "
                "Free some space there, or set TMPDIR to another folder."
            ) from error
