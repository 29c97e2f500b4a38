"""Markdown as OCR models write it, with tables, formulas and figures each in their own way, made into one kind."""

import re

from visum.documents.blocks import FURNITURE, Block, Box, Content, table_block
from visum.documents.markdown import read_markdown, unfence, write_markdown
from visum.documents.tables import html_caption, html_cells, latex_cells

_SCALE = 1000  # of Qwen's boxes
_CODE = r"^```.*?(?:^```|\Z)"
_PART = re.compile(
    rf"(?P<code>{_CODE}|`[^`\n]+`)"
    r"|(?P<html><table\b.*?(?:</table>|\Z))"
    r"|(?P<latex>\\begin\{tabular\}.*?(?:\\end\{tabular\}|\Z))"
    r"|(?P<wrapper>\\(?:begin|end)\{(?:table\*?|center)\}(?:\[\w+!?\])?|^\\centering$)"
    r"|^ *(?:\$\$(?P<dollars>(?:(?!\$\$).)+)\$\$|\\\[(?P<brackets>(?:(?!\\\]).)+)\\\]) *$"
    r"|<!-- *(?P<marked>image|table) *(?:\((?P<box>[0-9]{1,4}(?:, *[0-9]{1,4}){3})\))? *-->"
    r"|!\[(?P<alt>[^\[\]\n]*)\]\([^()\s]*\)"
    r"|<(?P<tag>img|page_number|watermark|signature)>(?P<tagged>.*?)</(?P=tag)>",
    re.S | re.M | re.I,
)
_TAG_KINDS = {"img": "caption", "page_number": "page_footer", "watermark": "watermark", "signature": "text"}
_UNTOLD = ("", "image", "figure")  # alternative texts that say nothing


def from_markdown(answer: str, size: tuple[int, int]) -> Content:
    """Prose stays as the model wrote it. A link to a picture leads nowhere, and becomes a figure."""
    text = unfence(answer)
    if len(re.findall("^```", text, re.M)) % 2:
        text += "\n```"  # or the pages that follow would be shown as code
    blocks: list[Block] = []
    pieces: list[str] = []
    done, box = 0, None  # the box of a table comes before it

    def add_prose(end: int) -> None:
        prose = dollar_math(text[done:end]).strip("\n")
        blocks.extend(read_markdown(prose))
        pieces.append(prose.rstrip())

    for part in _PART.finditer(text):
        in_a_row = (
            text[text.rfind("\n", 0, part.start()) + 1 :][:1] == "|"
        )  # of a Markdown table, which must stay whole
        if part["code"] or in_a_row:
            continue
        add_prose(part.start())
        done = part.end()
        box = _box(part["box"], size) if part["marked"] else box
        if found := _blocks(part, box):
            blocks += found
            pieces.append(write_markdown(found, spans_as_html=True))
            box = None
    add_prose(len(text))
    return Content(blocks, markdown="\n\n".join(filter(None, pieces)))


def dollar_math(markdown: str) -> str:
    """Formulas between `\\(` and `\\)` get dollars, except in code."""
    formula = rf"({_CODE}|`[^`\n]+`)|\\\(\s*([^\n]+?)\s*\\\)"
    return re.sub(formula, lambda found: found[1] or f"${found[2]}$", markdown, flags=re.S | re.M)


def _blocks(part: re.Match[str], box: Box | None) -> list[Block]:
    if table := part["html"] or part["latex"]:
        cells = html_cells(dollar_math(table)) if part["html"] else latex_cells(dollar_math(table))
        return [*(html_caption(table) if part["html"] else ()), *([table_block(cells, box)] if cells else ())]
    if formula := part["dollars"] or part["brackets"]:
        return [Block("formula", formula.strip())]
    if part["marked"]:
        return [Block("picture", "", box)] if part["marked"].lower() == "image" else []
    if part["wrapper"]:
        return []
    kind, told = _TAG_KINDS[(part["tag"] or "img").lower()], (part["alt"] or part["tagged"] or "").strip()
    if kind != "caption":
        return [Block(kind, told)] if told or kind in FURNITURE else []
    return [Block("picture", ""), *([] if told.lower() in _UNTOLD else [Block(kind, told)])]


def _box(numbers: str | None, size: tuple[int, int]) -> Box | None:
    if not numbers:
        return None
    x1, y1, x2, y2 = (round(min(int(n), _SCALE) * size[i % 2] / _SCALE) for i, n in enumerate(numbers.split(",")))
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
