"""Finds marker strings in text, and hides them so that a user's text stays text.

A hidden character is its decimal code between two Unicode noncharacters. With no code between them the pair stands
for nothing, and only keeps its neighbours apart.
"""

import re
from collections.abc import Iterable, Iterator

from visum.errors import RequestError

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_HIDDEN = re.compile(f"{_OPEN}([0-9]{{0,6}}){_CLOSE}")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Markers:
    """A set of strings to search for. Compiling a thousand of them into one regular expression would slow start-up."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = frozenset(markers) - {""}
        self._lengths = sorted(set(map(len, self._markers)), reverse=True)
        width = min(2, min(self._lengths, default=1))
        heads = sorted({marker[:width] for marker in self._markers})
        self._starts = re.compile("(?=" + ("|".join(map(re.escape, heads)) or "(?!)") + ")")
        self._listing = "\0" + "\0".join(self._markers) + "\0"

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """Every position at which a marker starts, overlaps included, with the longest marker there."""
        for match in self._starts.finditer(text):
            start = match.start()
            for length in self._lengths:
                if (candidate := text[start : start + length]) in self._markers:
                    yield start, candidate
                    break

    def may_end_in(self, text: str) -> bool:
        """Whether a marker that starts before the text could run into it."""
        return text in self._listing or any(text[:n] + "\0" in self._listing for n in self._partial_lengths(text))

    def may_start_in(self, text: str) -> bool:
        """Whether a marker that starts in the text could run past its end."""
        return any("\0" + text[-n:] in self._listing for n in self._partial_lengths(text))

    def _partial_lengths(self, text: str) -> range:
        return range(1, min(len(text) + 1, max(self._lengths, default=0)))


def escape(text: str, markers: Markers) -> str:
    """The text with no marker in it, and none that its neighbours could complete."""
    _check_unicode(text)
    text = text.replace(_OPEN, _hide(_OPEN))
    parts, done = [], 0
    for start, marker in markers.find(text):
        parts += [text[done:start], _hide(marker[0])]
        done = start + 1
    text = "".join(parts) + text[done:]

    # The guards go inside the white space, which a template may trim.
    core = text.strip()
    if not core:
        return text
    before, _, after = text.partition(core)
    head = _OPEN + _CLOSE if markers.may_end_in(core) else ""
    tail = _OPEN + _CLOSE if markers.may_start_in(core) else ""
    return before + head + core + tail + after


def unescape(text: str) -> str:
    text = _HIDDEN.sub(lambda match: chr(int(match[1])) if match[1] else "", text)
    _check_unicode(text)
    return text


def _hide(character: str) -> str:
    return f"{_OPEN}{ord(character)}{_CLOSE}"


def _check_unicode(text: str) -> None:
    if match := _SURROGATE.search(text):
        raise RequestError(
            f"the prompt is not valid Unicode: it holds the lone surrogate U+{ord(match[0]):04X}. Send it as UTF-8."
        )
