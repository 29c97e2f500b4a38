"""Drafts from the prompt and the answer so far: prompt lookup, or n-gram speculation."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from visum.engine.drafting.drafter import Drafter, Guess, Kind

_LONGEST_MATCH = 32
_KINDS_FROM = {1: Kind(0.1), 2: Kind(0.25), 3: Kind(0.4), 4: Kind(0.55), 6: Kind(0.7), 10: Kind(0.8), 16: Kind(0.9)}
_KINDS_FROM[_LONGEST_MATCH] = Kind(0.95)
_KINDS = {length: kind for least, kind in _KINDS_FROM.items() for length in range(least, _LONGEST_MATCH + 1)}


class RepeatDrafter(Drafter):
    """Continues the latest of the longest earlier occurrences of the answer's end."""

    name = "repeats"

    def __init__(self, prompt: Iterable[int]) -> None:
        self._seen = "".join(map(chr, prompt))  # a character for each token, so that `rfind` searches with no index
        self._next = self._matched = 0  # where the occurrence goes on, and its length

    def follow(self, tokens: Sequence[int]) -> None:
        written = "".join(map(chr, tokens))
        self._seen += written
        if self._matched and self._seen.startswith(written, self._next):
            self._next += len(written)
            self._matched += len(written)
            return
        seen, end = self._seen, len(self._seen) - 1
        self._matched = 0
        while self._matched < _LONGEST_MATCH and (start := seen.rfind(seen[-self._matched - 1 :], 0, end)) >= 0:
            self._matched += 1
            self._next = end = start + self._matched

    def propose(self) -> Iterator[Guess]:
        period = len(self._seen) - self._next  # an occurrence that reaches the end goes on with its own draft
        for ahead in count() if self._matched else ():
            yield ord(self._seen[self._next + ahead % period]), _KINDS[min(self._matched + ahead, _LONGEST_MATCH)]
