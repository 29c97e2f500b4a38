"""Where in a known text an answer has got to, and what would follow."""

import math
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from visum.engine.drafting.drafter import Kind
from visum.engine.drafting.spelling import SURE, Stretch, without

_LETTER = re.compile(r"[^\W_]")
_GAP_AND_LETTER = re.compile(r"([\W_]*)([^\W_]?)")
_MARK = re.compile(r"([^\w\0-\x7f])")  # typography, which a model spells in its own way

# A place is judged in bits: each letter that matches speaks for it, and the length of the jump to it against.
_BITS_PER_LETTER, _BITS_OF_GOING_BACK, _BITS_OF_MISREADING, _TRUSTED = 2.5, 3, 6, 20
_SUFFIXES = (1, 2, 3, 4, 5, 6, 8, 11, 16, 24, 40)  # letters
_KINDS_BY_BITS = {_TRUSTED: Kind(0.95), 10: Kind(0.8), 4: Kind(0.55), 0: Kind(0.3)}
_AFTER_OTHER_SIGNS, _AT_MARK, _AT_KNOWN_MARK = Kind(0.5), Kind(0.7), Kind(0.9)
_LONGEST_GAP = 64  # characters between two letters that are compared


class Marks:
    """How a model spells the characters that stand for typography or layout, such as a quote or the end of a line."""

    def __init__(self, usual: Mapping[str, Stretch] = {}) -> None:
        self._spellings = dict(usual)
        self._seen = Counter((mark, spelling) for mark, (spelling, _) in usual.items())

    def spelt(self, text: str) -> list[Stretch]:
        parts = enumerate(_MARK.split(text))  # plain text and marks, in turns
        return [self._spellings.get(part, (part, _AT_MARK if index % 2 else SURE)) for index, part in parts if part]

    def learn(self, gap: str, written: str) -> None:
        """Where the answer differs from the text in one mark alone, that is a vote for how it is spelt."""
        if gap.isascii() or len(gap) > _LONGEST_GAP or len(parts := _MARK.split(gap)) != 3:
            return
        before, mark, after = parts
        if written.startswith(before) and (rest := written.removeprefix(before)).endswith(after):
            self._seen[mark, (spelling := rest.removesuffix(after))] += 1
            usual, kind = self._spellings.get(mark, (mark, _AT_KNOWN_MARK))
            if self._seen[mark, spelling] >= self._seen[mark, usual]:
                self._spellings[mark] = spelling, kind


class Alignment:
    """Only letters and digits are matched, without case and accents, so markup and typography do not lose the place."""

    def __init__(self, text: str, marks: Marks) -> None:
        self.text, self._marks = text, marks
        self._places = array("i", (letter.start() for letter in _LETTER.finditer(text)))
        self._letters = "".join(_folded(text[place]) for place in self._places)
        self._cursor = self._anchor = 0  # the index of the next letter; the same, when it was last trusted
        self.place = 0  # in the text, just after the last letter that matched
        self._bits = _TRUSTED / 2
        self._recent = self._gap = ""  # the answer's last letters, and what it has after them

    def follow(self, written: str) -> None:
        before = self._recent
        for gap, letter in _GAP_AND_LETTER.findall(written):
            self._gap = (self._gap + gap)[:_LONGEST_GAP]
            if letter:
                self._take(_folded(letter))
        if self._bits < _TRUSTED and self._recent != before:
            self._search()

    def ahead(self, end: int) -> list[Stretch] | None:
        """The text from the answer's end up to this place, as the model would spell it. None if the answer is lost."""
        kind = next((kind for bits, kind in _KINDS_BY_BITS.items() if self._bits >= bits), None)
        if kind is None:
            return None
        stretches = self._marks.spelt(self.text[self.place : end])
        gap, written = _LETTER.split("".join(text for text, _ in stretches), 1)[0], self._gap
        if not gap.startswith(written):
            written, kind = _counterpart(written, gap), min(kind, _AFTER_OTHER_SIGNS, key=lambda kind: kind.prior)
        return [("", kind), *without(stretches, written)]

    def _take(self, letter: str) -> None:
        self._recent = (self._recent + letter)[-_SUFFIXES[-1] :]
        if self._bits < 0 or self._cursor == len(self._letters):
            self._bits = -math.inf
        elif self._letters[self._cursor] == letter:
            if self._bits >= _TRUSTED / 2:
                self._marks.learn(self.text[self.place : self._places[self._cursor]], self._gap)
            self._move(self._cursor + 1, self._bits + _BITS_PER_LETTER)
        else:  # perhaps misread
            self._move(self._cursor + 1, min(self._bits, _TRUSTED / 2) - _BITS_OF_MISREADING)
        self._gap = ""

    def _move(self, cursor: int, bits: float) -> None:
        self._cursor, self.place, self._bits = cursor, self._places[cursor - 1] + 1, bits
        if bits >= _TRUSTED:
            self._anchor = cursor

    def _search(self) -> None:
        letters, anchor = self._letters, self._anchor
        for length in _SUFFIXES:
            suffix = self._recent[-length:]
            later = letters.find(suffix, max(anchor - length + 1, 0))
            earlier = letters.rfind(suffix, 0, anchor)
            for start, against in ((later, 0), (earlier, _BITS_OF_GOING_BACK)):
                bits = _BITS_PER_LETTER * len(suffix) - math.log2(1 + abs(start - anchor)) - against
                if start >= 0 and bits > self._bits:
                    self._move(start + len(suffix), bits)
            if max(later, earlier) < 0 or length >= len(self._recent):
                return


def _counterpart(written: str, gap: str) -> str:
    """The start of the gap that other signs were written for. Each stands for its like, or else for the next sign."""
    rest = gap
    for sign in "".join(written.split()):
        rest = rest.partition(sign)[2] if sign in rest else rest.lstrip()[1:] if rest.strip() else rest
    return gap.removesuffix(rest.lstrip() if written[-1].isspace() else rest)


@lru_cache(4096)
def _folded(letter: str) -> str:
    return unicodedata.normalize("NFKD", letter).casefold()[0]
