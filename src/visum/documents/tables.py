"""The cells of a table that a model wrote as OTSL, HTML or LaTeX."""

import re
from collections.abc import Iterable
from html.parser import HTMLParser
from typing import NamedTuple

from visum.documents.blocks import Block, Cell
from visum.documents.doctags import read_doctags

_WIDEST_SPAN = 100
_GROUP = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"  # LaTeX's braces, three deep
_RULE = re.compile(r"\\(?:hline|(?:top|mid|bottom)rule|addlinespace|(?:cline|cmidrule)(?:\(\w*\))?\{[^{}]*\})")
_SPAN = re.compile(rf"\\multi(column|row)\{{(\d{{1,4}})\}}{_GROUP}{_GROUP}")
_STYLE = re.compile(rf"\\(?:text(?:bf|it|tt|sc|rm)?|emph|underline|makecell(?:\[\w*\])?|shortstack){_GROUP}")
_TABULAR = re.compile(rf"\\begin\{{tabular\}}(?:\[\w\])?{_GROUP}")


class _Spanning(NamedTuple):
    text: str
    rows: int = 1
    columns: int = 1


def read_table(answer: str) -> tuple[Cell, ...]:
    """In whichever of the three it is. Empty if it is in none."""
    if re.search(r"<(?:[fe]cel|ched)>", answer):
        return otsl_cells(answer)
    return latex_cells(answer) if _TABULAR.search(answer) else html_cells(answer)


def otsl_cells(otsl: str) -> tuple[Cell, ...]:
    rows = re.sub(r"</?(?:doctag|otsl)>", "", otsl).strip().removesuffix("<nl>")
    blocks, _ = read_doctags(f"<otsl>{rows}<nl></otsl>", (1, 1))
    return next((block.cells for block in blocks if block.cells), ())


def html_cells(html: str) -> tuple[Cell, ...]:
    return _place(_HtmlTable(html).rows)


def html_caption(html: str) -> list[Block]:
    """Any text of the table that is in no cell."""
    text = " ".join(_HtmlTable(html).outside.split())
    return [Block("caption", text)] if text else []


class _HtmlTable(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.rows: list[list[_Spanning]] = []
        self.outside = ""
        self._in_cell = False
        self.feed(html.replace("<![", "&lt;!["))  # Python's parser raises on a marked section that it does not know
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr" or (tag in ("td", "th") and not self.rows):
            self.rows.append([])
            self._in_cell = False
        if tag in ("td", "th"):
            spans = (re.match(r"\s*([0-9]{1,4})", dict(attrs).get(name) or "") for name in ("rowspan", "colspan"))
            self.rows[-1].append(_Spanning("", *(int(span[1]) if span else 1 for span in spans)))
            self._in_cell = True
        self.handle_data({"br": "\n", "p": "\n", "li": "\n", "sup": "$^{", "sub": "$_{"}.get(tag, ""))

    def handle_endtag(self, tag: str) -> None:
        self.handle_data("}$" if tag in ("sup", "sub") else "")
        self._in_cell &= tag not in ("td", "th", "tr", "table")

    def handle_data(self, data: str) -> None:
        if self._in_cell:
            self.rows[-1][-1] = self.rows[-1][-1]._replace(text=self.rows[-1][-1].text + data)
        else:
            self.outside += data


def latex_cells(latex: str) -> tuple[Cell, ...]:
    body = _TABULAR.split(latex, maxsplit=1)[-1].rsplit(r"\end{tabular}", 1)[0]
    lines = (re.sub(r"^\[[-.0-9]+[a-z]{2}\]", "", line) for line in _split_outside_braces(_RULE.sub("", body), "\\\\"))
    rows = [[_latex_cell(text) for text in _split_outside_braces(line, "&")] for line in lines if line.strip()]
    return _place(rows, placeholders=True)


def _split_outside_braces(latex: str, separator: str) -> list[str]:
    parts, depth = [""], 0
    for token in re.findall(r"\\.|[{}&]|[^\\{}&]+", latex, re.S):
        depth += (token == "{") - (token == "}")
        if token == separator and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _latex_cell(text: str) -> _Spanning:
    spans = {"row": 1, "column": 1}
    while span := _SPAN.fullmatch(text.strip()):
        spans[span[1]], text = int(span[2]), span[4]
    pieces = re.split(r"((?<!\\)\$(?:\\.|[^$\\])*\$)", text)  # a formula stays LaTeX
    pieces[::2] = [re.sub(r"\\([%&_#$])", r"\1", _STYLE.sub(r"\1", p).replace("\\\\", " ")) for p in pieces[::2]]
    return _Spanning("".join(pieces), spans["row"], spans["column"])


def _place(rows: list[list[_Spanning]], *, placeholders: bool = False) -> tuple[Cell, ...]:
    """HTML leaves out the places that a cell above covers. LaTeX has empty `placeholders` in them."""
    return tuple(_placed(rows, placeholders))


def _placed(rows: list[list[_Spanning]], placeholders: bool) -> Iterable[Cell]:
    covered_until: dict[int, int] = {}  # for a column, the first row that is free again
    for y, row in enumerate(rows):
        x = 0
        for text, down, across in row:
            down, across = min(max(down, 1), len(rows) - y), min(max(across, 1), _WIDEST_SPAN)
            if placeholders and covered_until.get(x, 0) > y and not text.strip():
                x += across
                continue
            while covered_until.get(x, 0) > y:
                x += 1
            yield Cell(text.strip(), y, x, down, across)
            covered_until |= dict.fromkeys(range(x, x + across), y + down)
            x += across
