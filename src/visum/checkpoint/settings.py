"""A typed, read-only view of a JSON object or of GGUF metadata."""

import json
import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

from visum.errors import ModelError

T = TypeVar("T")
V = TypeVar("V")


class Required(Enum):
    REQUIRED = 0


REQUIRED = Required.REQUIRED


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value == int(value)


def _items(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [value]


class Settings:
    """A null counts as absent. `assumed` records each key whose default was used, and `unread` the rest."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin
        self.assumed: dict[str, Any] = {}
        self._prefix = ""
        self._read: set[str] = set()  # full names, shared with the sections
        self._sections: dict[str, Settings] = {}

    @classmethod
    def from_json(cls, path: Path) -> "Settings":
        try:
            values = json.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ModelError(f"{path}: cannot be read ({error.strerror}). Check the file's permissions.") from error
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path}: not valid JSON ({error}). Correct it or download it again.") from error
        if not isinstance(values, dict):
            raise ModelError(f"{path}: not a JSON object. Correct it or download it again.")
        return cls(values, str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def integer(self, key: str, default: T | Required = REQUIRED, *, minimum: int = 1) -> int | T:
        expected = f"a whole number of at least {minimum}"
        return self._get(key, default, expected, lambda value: _is_whole(value) and value >= minimum, int)

    def number(self, key: str, default: T | Required = REQUIRED) -> float | T:
        return self._get(key, default, "a finite number", _is_number, float)

    def flag(self, key: str, default: T | Required = REQUIRED) -> bool | T:
        return self._get(key, default, "true or false", lambda value: isinstance(value, bool), bool)

    def string(self, key: str, default: T | Required = REQUIRED) -> str | T:
        return self._get(key, default, "a string", lambda value: isinstance(value, str), str)

    def integers(self, key: str, default: T | Required = REQUIRED) -> tuple[int, ...] | T:
        """A lone value counts as a list of one."""
        return self._get_list(key, default, "a list of whole numbers", _is_whole, int)

    def numbers(self, key: str, default: T | Required = REQUIRED) -> tuple[float, ...] | T:
        """A lone value counts as a list of one."""
        return self._get_list(key, default, "a list of finite numbers", _is_number, float)

    def section(self, key: str) -> "Settings":
        """A nested object; empty if it is absent."""
        values = self.values[key] if key in self else {}
        if not isinstance(values, Mapping):
            raise self._wrong(key, "an object")
        self._read.add(self._prefix + key)
        return self._sections.setdefault(key, self._part(values, f"{key}."))

    def under(self, prefix: str) -> "Settings":
        """The keys that start with the prefix, without it: a section of GGUF's flat metadata."""
        return self._part(
            {key[len(prefix) :]: self.values[key] for key in self.values if key.startswith(prefix)}, prefix
        )

    def raw(self, key: str, default: Any = None) -> Any:
        """A value of any type, which the caller checks."""
        self._read.add(self._prefix + key)
        return self.values[key] if key in self else default

    def assume(self, key: str, default: Any) -> None:
        self.assumed[self._prefix + key] = default

    def full_name(self, key: str) -> str:
        return self._prefix + key

    def unread(self) -> list[str]:
        """The keys that are set, and that no getter was asked for."""
        return [key for key in self.values if key in self and self._prefix + key not in self._read]

    def with_opened_sections(self) -> Iterator["Settings"]:
        yield self
        for section in self._sections.values():
            yield from section.with_opened_sections()

    def _part(self, values: Mapping[str, Any], prefix: str) -> "Settings":
        part = Settings(values, self.origin)
        part.assumed, part._read, part._prefix = self.assumed, self._read, self._prefix + prefix
        return part

    def require(self, key: str, *allowed: Any) -> None:
        """Refuse an option that is set to anything but the values that are implemented."""
        if self.raw(key) is not None and self.values[key] not in allowed:
            remedy = f"it is {' or '.join(map(repr, allowed))}" if allowed else "it is not set"
            raise ModelError(
                f"{self.origin}: {self._prefix}{key} = {reprlib.repr(self.values[key])} is unsupported. "
                f"Use a model in which {remedy}."
            )

    def _get(
        self, key: str, default: T | Required, expected: str, valid: Callable[[Any], bool], convert: Callable[[Any], V]
    ) -> V | T:
        if self.raw(key) is not None:
            if not valid(self.values[key]):
                raise self._wrong(key, expected)
            return convert(self.values[key])
        if isinstance(default, Required):
            raise ModelError(
                f"{self.origin}: {self._prefix}{key} is missing. Add it, or download or convert the model again."
            )
        self.assume(key, default)
        return default

    def _get_list(
        self, key: str, default: T | Required, expected: str, valid: Callable[[Any], bool], convert: Callable[[Any], V]
    ) -> tuple[V, ...] | T:
        return self._get(
            key, default, expected, lambda v: all(map(valid, _items(v))), lambda v: tuple(map(convert, _items(v)))
        )

    def _wrong(self, key: str, expected: str) -> ModelError:
        return ModelError(
            f"{self.origin}: {self._prefix}{key} must be {expected}, not {reprlib.repr(self.values[key])}. "
            "Correct it, or download or convert the model again."
        )
