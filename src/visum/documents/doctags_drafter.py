"""Drafts of a DocTags answer: its tags, its boxes, and the text that the page has in each box."""

import re
from collections.abc import Iterable, Iterator, Sequence

from visum.documents.doctags_boxes import BoxGuesser
from visum.documents.doctags_page import UnreadPage
from visum.documents.text_layer import BULLET, LINE_END, joined, lines_of, table_rows
from visum.engine.drafting.alignment import Alignment, Marks
from visum.engine.drafting.drafter import Drafter, Guess, Kind
from visum.engine.drafting.spelling import SURE, Speller, Stretch, without
from visum.engine.drafting.text import LOOKAHEAD
from visum.media.words import BROKEN, TextLayer, Word
from visum.text.tokenizer import Tokenizer

_ELEMENT = re.compile(
    r"text|title|paragraph|section_header_level_\d|list_item|caption|footnote|formula|code|page_header|page_footer"
    r"|checkbox_\w+|otsl|picture|chart"
)
_LISTS, _FLOATS = ("unordered_list", "ordered_list"), ("otsl", "picture", "chart")  # these hold other elements
_EVENT = re.compile(r"<loc_(?P<number>\d{1,3})>|<(?P<closes>/?)(?P<tag>\w{1,30})>|<?[^<]*")
_UNFINISHED = re.compile(r"<[\w/]{0,30}\Z")

# In a table's text each tag is one private character, so that its letters are not matched with the page's.
_CELL_TAGS = {name: chr(0xE000 + n) for n, name in enumerate(("fcel", "ched", "rhed", "ecel", "lcel", "ucel", "xcel"))}
_CELL_TAGS |= {"srow": "\ue007", "nl": "\ue008"}
_AS_TAGS = {ord(character): f"<{name}>" for name, character in _CELL_TAGS.items()}
_MARKS = {
    LINE_END: (" ", Kind(0.97)),
    BROKEN: ("", Kind(0.9)),
    BULLET: ("\N{MIDDLE DOT} ", Kind(0.6)),
    **dict.fromkeys("\u2013\u2014", ("-", Kind(0.8))),
    **dict.fromkeys("\u2018\u2019", ("'", Kind(0.9))),
    **dict.fromkeys("\u201c\u201d", ('"', Kind(0.8))),
    _CELL_TAGS["fcel"]: (_CELL_TAGS["fcel"], Kind(0.9)),
    _CELL_TAGS["ched"]: (_CELL_TAGS["fcel"], Kind(0.7)),  # a first row is more often not called a header
    _CELL_TAGS["nl"]: (_CELL_TAGS["nl"], Kind(0.9)),
    _CELL_TAGS["ecel"]: (_CELL_TAGS["ecel"], Kind(0.6)),
}
_TAG, _TAG_BY_HABIT, _LIST_END, _PAGE_END = Kind(0.8), Kind(0.5), Kind(0.85), Kind(0.8)
_TEXT, _TEXT_END, _FLOAT_END = Kind(0.9), Kind(0.93), Kind(0.7)


class DocTagsDrafter(Drafter):
    """Once a box is written it says which words come next, whatever the order of the columns or of the file."""

    name = "page"

    def __init__(self, tokenizer: Tokenizer, layer: TextLayer) -> None:
        self._speller, self._page, self._boxes = Speller(tokenizer), UnreadPage(layer), BoxGuesser()
        self._is_scan = not layer.words
        self._marks = Marks(_MARKS)
        self._unfinished = ""  # the start of a tag
        self._between = ""  # what has been written since the last tag, outside any element
        self._opening = "<doctag>"  # what comes before the next element
        self._container: str | None = None
        self._tag: str | None = None  # of the open element
        self._numbers: list[int] = []
        self._content: Alignment | None = None  # once the box is whole

    def follow(self, tokens: Sequence[int]) -> None:
        text = self._unfinished + self._speller.read(tokens)
        cut = found.start() if (found := _UNFINISHED.search(text)) else len(text)
        self._unfinished = text[cut:]
        for event in _EVENT.finditer(text, 0, cut):
            if event["number"] and self._tag and not self._content:
                self._numbers.append(int(event["number"]))
                if len(self._numbers) == 4:
                    self._begin_content(self._tag)
            elif (tag := event["tag"]) and (_ELEMENT.fullmatch(tag) or tag in (*_LISTS, "doctag")):
                self._close(tag) if event["closes"] else self._open(tag)
            elif event[0] and self._tag:
                self._content = self._content or Alignment(joined(self._page.remaining()), self._marks)  # it has no box
                self._content.follow(_CELL_TAGS.get(tag, event[0]))
            else:
                self._between += event[0]

    def propose(self) -> Iterable[Guess]:
        written = self._unfinished
        if self._tag is None:
            stretches, written = list(self._next_element(self._opening)), self._between + written
        elif self._content:
            stretches = list(self._rest_of_content(self._tag, self._content))
        else:
            stretches = list(self._element(self._tag, self._numbers))
            if (digits := written.removeprefix("<loc_")).isdecimal() and not stretches[1][0].startswith(digits):
                stretches, written = [(">", SURE), *self._element(self._tag, [*self._numbers, int(digits)])], ""
        if not stretches or not "".join(text for text, _ in stretches).startswith(written):
            return ()
        return self._speller.guesses([(text.translate(_AS_TAGS), kind) for text, kind in without(stretches, written)])

    def _open(self, tag: str) -> None:
        self._opening = self._between = ""
        self._tag, self._numbers, self._content = tag if _ELEMENT.fullmatch(tag) else None, [], None
        if tag in _LISTS + _FLOATS:
            self._container = tag
        elif tag not in ("list_item", "caption"):
            self._container = None

    def _close(self, tag: str) -> None:
        self._opening, self._between, self._tag = "\n", "", None
        if tag == self._container:
            self._container = None

    def _begin_content(self, tag: str) -> None:
        words = self._page.words_in(self._numbers)
        self._boxes.learn(tag, self._page.in_steps(words) if words and tag not in _FLOATS else None, self._numbers)
        self._page.mark_read(tag, self._numbers)
        text = self._text_of(tag, words) if words or tag in _FLOATS else joined(self._page.remaining())
        self._content = Alignment(text, self._marks)

    def _text_of(self, tag: str, words: Sequence[Word]) -> str:
        if tag != "otsl":
            return "" if tag in _FLOATS else joined(lines_of(words))
        return "".join(
            "".join(_CELL_TAGS["ecel" if not cell else "fcel" if index else "ched"] + cell for cell in row)
            + _CELL_TAGS["nl"]
            for index, row in enumerate(table_rows(words))
        )

    def _next_element(self, opening: str) -> Iterator[Stretch]:
        container = self._container
        if container in _FLOATS:
            yield f"</{container}>", SURE
            container = None
        yield opening, SURE
        if self._is_scan:
            tag, kind = "list_item" if container else "text", _TAG_BY_HABIT
        else:
            tag, kind = self._page.next_tag() or "", _TAG
        if container and not opening:
            tag, kind = "list_item", SURE
        if container and tag != "list_item":
            yield f"</{container}>\n", _LIST_END
        elif tag == "list_item" and not container:
            yield "<unordered_list>", kind
            kind = SURE
        if not tag:
            yield "</doctag>", _PAGE_END
            return
        yield f"<{tag}>", kind
        yield from self._element(tag, [])

    def _element(self, tag: str, written: Sequence[int]) -> Iterator[Stretch]:
        """The rest of its box, and its text."""
        numbers = list(written)
        lines = self._page.expected(tag, numbers) if tag not in _FLOATS and len(numbers) < 4 else []
        measured = self._page.in_steps(lines) if lines else None
        while len(numbers) < 4:
            number, kind = self._boxes.guess(tag, measured, numbers)
            numbers.append(number)
            yield from (("<loc_", SURE), (str(number), kind), (">", SURE))
        if text := self._text_of(tag, self._page.words_in(numbers)):
            yield "", _TEXT
            yield from self._marks.spelt(text[:LOOKAHEAD])
            if len(text) <= LOOKAHEAD and tag not in _FLOATS:
                yield f"</{tag}>" + "\n" * (tag != "caption"), _TEXT_END

    def _rest_of_content(self, tag: str, content: Alignment) -> Iterator[Stretch]:
        stretches = content.ahead(end := content.place + LOOKAHEAD)
        if stretches is None or (self._is_scan and tag not in ("picture", "chart")):
            return
        yield from stretches
        if end < len(content.text):
            return
        if tag not in _FLOATS:
            yield f"</{tag}>", _TEXT_END
        elif len(self._numbers) == 4 and self._page.caption_follows(self._numbers):
            yield "<caption>", _FLOAT_END
            yield from self._element("caption", [])
            return
        else:
            yield "", _FLOAT_END
        yield from self._next_element("\n")
