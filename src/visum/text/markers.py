"""Keeps a user's text from spelling a marker, such as a control token.

A guard, which is two Unicode noncharacters, goes inside each marker. The tokenizer looks for control tokens first and
deletes the guards afterwards, so the text gets the ids that it would have if there were no control tokens.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby

from visum.errors import RequestError

GUARD = "\ufdd0\ufdd1"
SPELT_GUARD = ascii(GUARD)[1:-1]
_SURROGATE = re.compile("[\ud800-\udfff]")
_SHORT_TEXT = 4096  # characters


class Markers:
    def __init__(self, markers: Iterable[str]) -> None:
        # A typed guard is broken up like any marker, and so survives. A single character has no inside.
        self._markers = sorted({marker for marker in markers if len(marker) > 1} | {GUARD})
        self._longest = max(map(len, self._markers))
        self._listing = "\0" + "\0".join(self._markers) + "\0"

    def escape(self, text: str) -> str:
        """The text with no marker in it, and none that its neighbours could complete."""
        check_unicode(text)
        # Compiling thousands of markers would slow start-up, and looking for each in turn would slow a long text.
        search = (_compile([m for m in self._markers if m in text]) if len(text) < _SHORT_TEXT else self._any).search
        parts, done = [], 0
        while match := search(text, done):
            parts.append(text[done : match.start() + 1])
            done = match.start() + 1
        text = GUARD.join([*parts, text[done:]])

        # The guards at the ends go inside the white space, which a template may trim.
        core = text.strip()
        if not core:
            return text
        lengths = range(1, min(len(core) + 1, self._longest))
        may_end_one = core in self._listing or any(core[:n] + "\0" in self._listing for n in lengths)
        may_start_one = any("\0" + core[-n:] in self._listing for n in lengths)
        start = len(text) - len(text.lstrip())
        return text[:start] + GUARD * may_end_one + core + GUARD * may_start_one + text[start + len(core) :]

    @cached_property
    def _any(self) -> re.Pattern[str]:
        return _compile(self._markers)


def _compile(markers: Sequence[str]) -> re.Pattern[str]:
    return re.compile(_trie(markers) if markers else "(?!)")


def _trie(markers: Sequence[str]) -> str:
    """A pattern for the start of any of the sorted strings, which reads each character of a text once."""
    shared = ""
    while markers[0] and markers[0][0] == markers[-1][0]:
        shared += markers[0][0]
        markers = [marker[1:] for marker in markers]
    if not markers[0]:
        return re.escape(shared)
    branches = (_trie(list(group)) for _, group in groupby(markers, lambda marker: marker[0]))
    return f"{re.escape(shared)}(?:{'|'.join(branches)})"


def unescape(text: str) -> str:
    return text.replace(GUARD, "")


def check_unicode(text: str) -> None:
    if not text.isascii() and (match := _SURROGATE.search(text)):
        raise RequestError(
            f"the prompt is not valid Unicode: it holds the lone surrogate U+{ord(match[0]):04X}. Send it as UTF-8."
        )
