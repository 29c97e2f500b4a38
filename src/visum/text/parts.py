"""The typed parts of a message, and of a rendered prompt. Another medium, or a tool call, is another class here."""

from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Text:
    text: str

    def for_template(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text}


@dataclass(frozen=True, eq=False)
class Image:
    source: Any  # as the caller gave it: a path, bytes, a PIL image or an array

    def for_template(self) -> dict[str, Any]:
        return {"type": "image"}


Part: TypeAlias = Text | Image
