"""A PDF page's text layer, word by word. Places are in points, from the top left of the page as it is drawn."""

from collections.abc import Sequence
from typing import NamedTuple

BROKEN = "\N{SOFT HYPHEN}"  # ends a word that is hyphenated at the end of its line


class Word(NamedTuple):
    text: str
    left: float
    top: float  # of the ink, as `bottom` is
    right: float
    bottom: float
    baseline: float
    height: float  # of the font's line
    font: str


class TextLayer(NamedTuple):
    words: Sequence[Word] = ()  # in the file's own order
    width: float = 1
    height: float = 1
