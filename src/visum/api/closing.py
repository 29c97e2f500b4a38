"""Freeing a model while other objects still point into it.

Nothing is ever freed by force: references are dropped, so a thread that is in native code keeps what it is using.
"""

import weakref
from typing import Any, NoReturn

from visum.errors import ModelError


def closed_error(name: str) -> ModelError:
    return ModelError(f"{name} has been closed. Finish with a model inside its `with` block, or load it again.")


def stand_in(name: str) -> Any:
    """An object that holds nothing, and whose every attribute raises the `closed_error`."""
    return _closed_type(object, name)()


def _closed_type(base: type, name: str) -> type:
    def refuse(_: object, attribute: str) -> NoReturn:
        raise AttributeError(attribute) if attribute.startswith("__") else closed_error(name)

    return type("Closed", (base,), {"__getattr__": refuse})


class Holders:
    """The objects through which a model's memory is reached: its family, its runners and every cache.

    Streams, conversations and tracebacks point at them, and may outlive the model by far. So they are emptied in place.
    """

    def __init__(self, *holders: object) -> None:
        self._references: set[weakref.ref[object]] = set()  # not a WeakSet, which cannot be copied while it grows
        for holder in holders:
            self.add(holder)

    def add(self, holder: object) -> None:
        self._references.add(weakref.ref(holder, self._references.discard))

    def empty(self, name: str) -> None:
        """What each one held raises the `closed_error` from now on."""
        for reference in self._references.copy():
            self._references.discard(reference)
            if (holder := reference()) is not None:
                holder.__class__ = _closed_type(type(holder), name)
                vars(holder).clear()
