"""What a back end implements. Everything else is declined, so that it never runs a near miss of an op."""

from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from visum.ops.program import Value
from visum.ops.tensor import Tensor

_PLAIN = frozenset((Value, int, float, bool, type(None)))


class Capabilities:
    def __init__(self, attributes: Mapping[str, str], choices: str, weight_types: Collection[str]) -> None:
        """`attributes` lists, between spaces, those of each op and of each class that ops hold. `choices` lists the
        strings that an attribute may be, such as the activations.
        """
        self._attributes = {name: frozenset(("out", *listed.split())) for name, listed in attributes.items()}
        self._choices, self._weight_types = frozenset(choices.split()), frozenset(weight_types)
        self._unlisted: dict[type, dict[str, Any]] = {}

    def lack(self, entry: Any) -> str | None:
        """What an op needs that is not listed. An attribute that is not listed must be at its default."""
        kind = type(entry)
        if kind is Tensor:
            return None if entry.type.name in self._weight_types else f"the weight type {entry.type.name}"
        if kind is str:
            return None if entry in self._choices else repr(entry)
        if kind is not tuple:
            if not is_dataclass(entry) or kind.__name__ not in self._attributes:
                return f"the op {kind.__name__}"
            if kind not in self._unlisted:
                listed = self._attributes[kind.__name__]
                self._unlisted[kind] = {
                    field.name: field.default for field in fields(entry) if field.name not in listed
                }
            for name, default in self._unlisted[kind].items():
                if getattr(entry, name) != default:
                    return f"{kind.__name__} with {name}"
            entry = vars(entry).values()
        for part in entry:
            if type(part) not in _PLAIN and (lack := self.lack(part)):
                return lack
        return None
