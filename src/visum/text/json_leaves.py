"""Where each value stands in a JSON text, which may be cut short."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_LEXEME = re.compile(rb'\s*("(?:[^"\\]|\\.)*+"|\[\s*\]|\{\s*\}|true|false|null|-?[0-9][0-9.eE+-]*|[][{}:,])')


class Leaf(NamedTuple):
    """A string with its quotes, a number, a literal, or an empty array or object."""

    path: str  # as in `items[0].price`, and empty for a text that is one value
    start: int
    end: int


def leaves(text: bytes) -> Iterator[Leaf]:
    """Up to where the text stops being JSON."""
    steps: list[str | int | None] = []  # for each open container: its present index or key, or None before a key
    position = 0
    while match := _LEXEME.match(text, position):
        lexeme, position = match[1], match.end()
        if lexeme in (b"[", b"{"):
            steps.append(0 if lexeme == b"[" else None)
        elif lexeme in (b"]", b"}", b",") and not steps:
            return
        elif lexeme in (b"]", b"}"):
            steps.pop()
        elif lexeme == b",":
            steps[-1] = steps[-1] + 1 if isinstance(steps[-1], int) else None
        elif steps and steps[-1] is None:
            steps[-1] = json.loads(lexeme, strict=False)
        elif lexeme != b":":
            path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
            yield Leaf(path.removeprefix("."), *match.span(1))
        if not steps:
            return
