"""A set and a map that take the same memory however many files a job has."""

import json
import sqlite3
import weakref
from collections.abc import Iterator
from typing import Any

from visum.errors import RequestError

_CACHE_KIB = 256


class _Table:
    """Holds what JSON can spell. SQLite moves it to a nameless temporary file once it outgrows a small cache."""

    def __init__(self, *schema: str) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        for statement in (f"PRAGMA cache_size = -{_CACHE_KIB}", *schema):
            self._execute(statement)

    def _execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, [json.dumps(value) for value in values])
        except sqlite3.OperationalError as error:
            raise RequestError(
                f"the list of files cannot be kept in the temporary folder ({error}). "
                "Free some space there, or set TMPDIR to another folder."
            ) from error


class DiskSet(_Table):
    def __init__(self) -> None:
        super().__init__("CREATE TABLE members (member TEXT UNIQUE)")
        self._count = 0

    def add(self, member: object) -> bool:
        """Whether it is new."""
        added = self._execute("INSERT OR IGNORE INTO members VALUES (?)", member).rowcount
        self._count += added
        return bool(added)

    def __contains__(self, member: object) -> bool:
        return bool(self._execute("SELECT 1 FROM members WHERE member = ?", member).fetchone())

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


class DiskMap(_Table):
    """A key keeps every value that is added under it, and gives the oldest."""

    def __init__(self) -> None:
        super().__init__("CREATE TABLE entries (key TEXT, value TEXT)", "CREATE INDEX keys ON entries (key)")

    def add(self, key: object, value: object) -> None:
        self._execute("INSERT INTO entries VALUES (?, ?)", key, value)

    def __contains__(self, key: object) -> bool:
        return bool(self._execute("SELECT 1 FROM entries WHERE key = ?", key).fetchone())

    def get(self, key: object) -> Any:
        row = self._execute("SELECT value FROM entries WHERE key = ? ORDER BY rowid LIMIT 1", key).fetchone()
        return row and json.loads(row[0])

    def pop(self, key: object) -> Any:
        value = self.get(key)
        self._execute("DELETE FROM entries WHERE rowid = (SELECT min(rowid) FROM entries WHERE key = ?)", key)
        return value

    def items(self) -> Iterator[tuple[Any, Any]]:
        for key, value in self._execute("SELECT key, value FROM entries ORDER BY rowid"):
            yield json.loads(key), json.loads(value)
