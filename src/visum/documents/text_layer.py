"""The lines, paragraphs and table cells that a text layer's words seem to form. These are guesses, for drafts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from statistics import median

from visum.media.words import BROKEN, TextLayer, Word

# Marks in the text that this module writes. Each model has its own way to spell them.
LINE_END, PARAGRAPH_END, BULLET = "\u2028", "\u2029", "\N{BULLET}"

_BULLET = re.compile(r"[^\w\s\"'(\[$<#\u2018\u201c]")  # as a word of its own
_NUMBERED = re.compile(r"\(?(\d{1,2}|[a-z])[.)]|\[\d{1,3}\]")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
# Distances, in heights of the font.
_COLUMN_GAP, _CELL_GAP, _INDENT, _SPACE = 2.0, 0.7, 0.6, 0.3


class Line:
    """Words side by side."""

    def __init__(self, words: Sequence[Word]) -> None:
        self.words = words
        self.left, self.top, self.right, self.bottom = box_of(words)
        longest = max(words, key=lambda word: len(word.text))
        self.baseline, self.height, self.font = longest.baseline, longest.height, longest.font
        self.has_bullet = len(words) > 1 and bool(_BULLET.fullmatch(words[0].text))
        self.is_numbered = len(words) > 1 and bool(_NUMBERED.fullmatch(words[0].text))

    @cached_property
    def text(self) -> str:
        texts = [word.text for word in self.words]
        text = BULLET + " ".join(texts[1:]) if self.has_bullet else " ".join(texts)
        return _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)

    def is_beside(self, other: "Line | Word") -> bool:
        return abs(self.baseline - other.baseline) < 0.6 * max(self.height, other.height)

    def is_over(self, other: "Line") -> bool:
        return self.baseline < other.baseline and self.left < other.right and other.left < self.right


def box_of(parts: Sequence[Word] | Sequence[Line]) -> tuple[float, float, float, float]:
    lefts, tops, rights, bottoms = zip(*((part.left, part.top, part.right, part.bottom) for part in parts), strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def is_within(word: Word, box: Sequence[float]) -> bool:
    return box[0] <= (word.left + word.right) / 2 <= box[2] and box[1] <= (word.top + word.bottom) / 2 <= box[3]


def part_of(layer: TextLayer, shares: Sequence[float]) -> TextLayer:
    """The layer of a part of the page, whose box is given in shares of the page's sides."""
    x, y, right, bottom = box = [
        share * side for share, side in zip(shares, (layer.width, layer.height) * 2, strict=True)
    ]
    words = [
        Word(w.text, w.left - x, w.top - y, w.right - x, w.bottom - y, w.baseline - y, w.height, w.font)
        for w in layer.words
        if is_within(w, box)
    ]
    return TextLayer(words, right - x, bottom - y)


def lines_of(words: Iterable[Word], widest_gap: float = _COLUMN_GAP) -> list[Line]:
    runs: list[list[Word]] = []
    for word in words:
        last = runs[-1][-1] if runs else word
        height = max(word.height, last.height)
        beside = abs(word.baseline - last.baseline) < 0.6 * height and -height < word.left - last.right
        reach = _COLUMN_GAP if _BULLET.fullmatch(last.text) else widest_gap
        if runs and beside and word.left - last.right < reach * height:
            runs[-1].append(word)
        else:
            runs.append([word])
    return list(map(Line, runs))


def joined(lines: Iterable[Line]) -> str:
    return LINE_END.join(line.text for line in lines).replace(BROKEN + LINE_END, BROKEN)


class Typesetting:
    """What is usual on a page: the body's font, and the distance between its lines."""

    def __init__(self, lines: Sequence[Line]) -> None:
        styles: Counter[tuple[str, float]] = Counter()
        for line in lines:
            styles[line.font, round(line.height, 1)] += len(line.words)
        self.font, self.height = max(styles, key=styles.__getitem__, default=("", 1.0))
        steps = [(b.baseline - a.baseline) / a.height for a, b in pairwise(lines) if a.is_over(b) and a.height > 0]
        self._leading = sorted(steps)[len(steps) // 4] if len(steps) > 3 else 1.3

    def paragraph(self, lines: Iterable[Line]) -> list[Line]:
        """The first of the lines, and those that go on from it."""
        rest = iter(lines)
        paragraph = [last := next(rest)]
        right = last.right
        for line in rest:
            right, height = max(right, line.right), last.height
            hangs = last is paragraph[0] and (last.has_bullet or last.is_numbered)
            first_word = line.words[0].right - line.left
            if (
                not last.is_over(line)
                or line.baseline - last.baseline > 1.15 * self._leading * height
                or line.has_bullet
                or (line.is_numbered and paragraph[0].is_numbered)
                or {word.font for word in last.words}.isdisjoint(word.font for word in line.words)
                or (line.left > last.left + _INDENT * height and not hangs)
                or last.right + first_word + 3 * _SPACE * height < right  # the word would have fitted
            ):
                break
            paragraph.append(last := line)
        return paragraph


def running_text(layer: TextLayer) -> str:
    lines = lines_of(layer.words)
    typesetting, paragraphs, start = Typesetting(lines), [], 0
    while start < len(lines):
        paragraph = typesetting.paragraph(lines[index] for index in range(start, len(lines)))
        paragraphs.append(joined(paragraph))
        start += len(paragraph)
    return PARAGRAPH_END.join(paragraphs)


def has_cells(line: Line) -> bool:
    return len(lines_of(line.words, _CELL_GAP)) > 2


def table_rows(words: Sequence[Word]) -> Iterator[list[str]]:
    """Each row's cells, with an empty text where a column has none."""
    rows: list[list[list[Line]]] = []
    for piece in lines_of(words, _CELL_GAP):
        last = rows[-1][-1][-1] if rows else None
        if last and last.is_over(piece) and piece.baseline - last.baseline < 1.5 * last.height:
            rows[-1][-1].append(piece)
        elif last and piece.left > last.left and not last.is_over(piece):
            rows[-1].append([piece])
        else:
            rows.append([[piece]])
    count = max(map(len, rows), default=0)
    full = ([box_of(cell) for cell in row] for row in rows if len(row) == count)
    columns = [(median(b[0] for b in boxes), median(b[2] for b in boxes)) for boxes in zip(*full, strict=True)]
    for row in rows:
        cells: list[str] = []
        for index, cell in enumerate(row):
            left = box_of(cell)[0]
            while len(cells) + len(row) - index < count and columns[len(cells)][1] < left:
                cells.append("")
            cells.append(joined(cell))
        yield cells + [""] * (count - len(cells))
