"""Which element of a page a DocTags model will read next, judged from the text layer."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

from visum.documents.doctags import GRID
from visum.documents.text_layer import Line, Typesetting, box_of, has_cells, is_within, lines_of
from visum.media.words import TextLayer, Word

_NEAR = 4  # steps
_DESCENT = 0.2  # of a font's height
_HEAD, _FOOT = 0.13, 0.87  # of the page's height: running heads lie outside these
_CAPTION = re.compile(r"(Tab|Fig)\w*\.? ?\d", re.I)
_MOST_SKIPPED = 15  # words that the model has passed over, and is not expected to go back for
_MOST_LINES, _LONGEST_PARAGRAPH, _MOST_CANDIDATES = 3000, 100, 100  # these bound the work for one draft


class UnreadPage:
    """The lines that no box of the answer has covered yet, in the order in which they are expected."""

    def __init__(self, layer: TextLayer) -> None:
        self._scales = (GRID / max(layer.width, 1), GRID / max(layer.height, 1)) * 2
        lines = lines_of(layer.words)[:_MOST_LINES]
        self._typesetting = Typesetting(lines)
        self._furniture = self._find_furniture(lines, layer.height)
        ranks = {"page_header": 0, None: 1, "page_footer": 2}
        self._lines = sorted(lines, key=lambda line: ranks[self._furniture.get(line)])
        self._indexes = {line: index for index, line in enumerate(self._lines)}
        self._unread = set(lines)
        self._next = 0  # the index after the last line that was read
        self._tags: dict[object, str] = {}  # what the model has called each style of line

    def in_steps(self, lines: Sequence[Line] | Sequence[Word]) -> list[float]:
        """Their box. A model leaves room for descenders, even under a line that has none."""
        *box, bottom = box_of(lines)
        box.append(max(bottom, *(line.baseline + _DESCENT * line.height for line in lines)))
        return [edge * scale for edge, scale in zip(box, self._scales, strict=True)]

    def words_in(self, box: Sequence[int]) -> list[Word]:
        points = self._in_points(box)
        near = (line for line in self._lines if line.top <= points[3] and line.bottom >= points[1])
        return [word for line in near for word in line.words if is_within(word, points)]

    def remaining(self) -> list[Line]:
        return [line for line in self._in_turn() if line in self._unread]

    def mark_read(self, tag: str, box: Sequence[int]) -> None:
        words = set(self.words_in(box))
        if covered := [index for index, line in enumerate(self._lines) if line.words[-1] in words]:
            self._unread -= {self._lines[index] for index in covered}
            self._next = covered[-1] + 1
            if tag.startswith(("section_header", "title", "text", "footnote", "code")):
                self._tags[self._style(self._lines[covered[0]])] = tag

    def next_tag(self) -> str | None:
        """None if the page is finished."""
        lines = self.remaining()
        if self._unread.isdisjoint(self._lines[self._next :]) and sum(len(x.words) for x in lines) <= _MOST_SKIPPED:
            return None
        line, usual = lines[0], self._typesetting
        if line in self._furniture:
            return self._furniture[line]
        if caption := _CAPTION.match(line.text):  # it comes after its table or figure, wherever it stands
            return "otsl" if caption[1].lower() == "tab" else "picture"
        if has_cells(line) or (lines[1:] and line.is_beside(lines[1])):
            return "otsl"
        stands_out = all(word.font != usual.font for word in line.words) or line.height > 1.1 * usual.height
        if stands_out and line.height > 0.95 * usual.height and len(self._paragraph(line)) <= 2:
            return self._tags.get(self._style(line), "section_header_level_1")
        return "list_item" if line.has_bullet or line.is_numbered else self._tags.get(self._style(line), "text")

    def caption_follows(self, box: Sequence[int]) -> bool:
        """Whether an unread caption touches this table or figure."""
        firsts = [line for line in self.remaining() if _CAPTION.match(line.text)]
        captions = (self.in_steps(self._paragraph(first)) for first in firsts[:_MOST_CANDIDATES])
        return any(top < box[3] + 5 * _NEAR and bottom > box[1] - 5 * _NEAR for _, top, _, bottom in captions)

    def expected(self, tag: str, numbers: Sequence[int]) -> list[Line]:
        """The lines of an element whose box begins with these numbers."""
        lines = self.remaining()
        if tag == "caption":
            lines.sort(key=lambda line: not _CAPTION.match(line.text))
        across, down = self._scales[:2]
        if len(numbers) > 1:
            lines = [line for line in lines if abs(line.top * down - numbers[1]) < _NEAR]
            lines.sort(key=lambda line: abs(line.left * across - numbers[0]))
        for first in lines[:_MOST_CANDIDATES]:
            if not numbers or abs(first.left * across - numbers[0]) < _NEAR:
                return self._paragraph(first)
            if numbers[0] < first.left * across < numbers[0] + 5 * _NEAR:  # an indent, or a bullet that is drawn
                paragraph = self._paragraph(first)
                if tag == "list_item" or abs(self.in_steps(paragraph)[0] - numbers[0]) < _NEAR:
                    return paragraph
        return []

    def _paragraph(self, first: Line) -> list[Line]:
        start = self._indexes[first]
        return self._typesetting.paragraph(self._lines[start : start + _LONGEST_PARAGRAPH])

    def _in_turn(self) -> Iterator[Line]:
        return chain(self._lines[self._next :], self._lines[: self._next])

    def _in_points(self, box: Sequence[int]) -> list[float]:
        return [steps / scale for steps, scale in zip(box, self._scales, strict=True)]

    def _style(self, line: Line) -> object:
        return line.font, round(line.height), line.has_bullet

    def _find_furniture(self, lines: Sequence[Line], height: float) -> dict[Line, str]:
        """The top and the bottom row, if they are near the edge, stand apart, and are no larger than the body."""
        found: dict[Line, str] = {}
        usual = self._typesetting.height
        for tag, outermost in (("page_header", min), ("page_footer", max)) if lines else ():
            edge = outermost(lines, key=lambda line: line.baseline)
            near = [line for line in lines if abs(line.baseline - edge.baseline) < 1.8 * usual]
            outside = edge.top < _HEAD * height if outermost is min else edge.bottom > _FOOT * height
            if outside and all(edge.is_beside(line) and line.height < 1.1 * usual for line in near):
                found |= dict.fromkeys(near, tag)
        return found
