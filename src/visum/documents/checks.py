"""Judging a page before it is read, and what was read afterwards."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from visum.documents.blocks import Block
from visum.media.pixels import Pixels

_COARSE_SIDE = 800  # pixels: averaged down to about this, a scanner's noise and dust fade, and small print does not
_LEAST_CONTRAST, _MOST_SPECKS = 20, 3

_RUN = 4  # letters: runs of them compare scripts with and without spaces, in any order of columns
_FEWEST_RUNS = 40  # a page number or a stamp is too little to judge by
_LONGEST_LABEL = 30  # letters on a line of a figure, which the model is right to leave unread
_MOST_COPIES, _COPIES_IN_A_LOOP = 2, 10


def is_blank(pixels: Pixels) -> bool:
    """Whether the page is of one colour, whichever that is."""
    factor = max(2, round(max(pixels.shape[:2]) / _COARSE_SIDE))
    coarse = np.asarray(Image.fromarray(pixels).reduce(factor), np.int16).reshape(-1, 3)
    paper = np.median(coarse[::7], axis=0).astype(np.int16)
    return int((np.abs(coarse - paper).max(axis=1) > _LEAST_CONTRAST).sum()) <= min(_MOST_SPECKS, len(coarse) // 1000)


def missing_share(text_layer: str, blocks: Sequence[Block]) -> float:
    """How much of the text that a PDF page holds is not in the blocks, from 0 to 1."""
    shortest = _LONGEST_LABEL + 1 if any(block.kind == "picture" for block in blocks) else 0
    lines = (line for line in map(_letters, text_layer.splitlines()) if len(line) >= shortest)
    expected = Counter(run for line in lines for run in _runs(line))
    if expected.total() < _FEWEST_RUNS:
        return 0.0
    found = Counter(_runs("".join(_letters(block.text) for block in blocks)))
    return (expected - found).total() / expected.total()


def without_repeats(blocks: Sequence[Block], *, unfinished: bool) -> list[Block]:
    """No page has one text in one place many times. An `unfinished` answer may also have looped down the page."""
    totals = Counter(block.text for block in blocks)
    copies: Counter[object] = Counter()
    kept = []
    for block in blocks:
        anywhere = unfinished and totals[block.text] >= _COPIES_IN_A_LOOP
        key = (block.kind, block.text, None if anywhere else block.box)
        copies[key] += 1
        if copies[key] <= _MOST_COPIES or not (anywhere or block.box):
            kept.append(block)
    return kept


def _letters(text: str) -> str:
    """Without case, accents and ligatures, which a PDF and a model spell in their own ways."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def _runs(letters: str) -> Iterator[str]:
    return (letters[start : start + _RUN] for start in range(len(letters) - _RUN + 1))
