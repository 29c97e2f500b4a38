"""Blocks as GitHub's Markdown, and the blocks of a Markdown answer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote

from visum.documents.blocks import FURNITURE, Block, Cell, grid, table_block
from visum.documents.html import block_html

if TYPE_CHECKING:
    from markdown_it.rules_inline import StateInline
    from markdown_it.tree import SyntaxTreeNode

NO_FIGURE = "<!-- image -->"  # as Docling marks a figure that has no file

# Only what a renderer would act on is escaped, so that snake_case, 2 * 3, [12] and p < 0.05 stay readable.
_TAG_OR_LINK = r"<(?=[A-Za-z/!?])|(?<=\])\("
_IN_TEXT = re.compile(
    rf"{_TAG_OR_LINK}|`|&(?=#?\w+;)|\\(?![\w ])|\\(?=_)|\*(?! )|(?<! )\*|(?<![^\W_])_|_(?![^\W_])|~(?=~)"
)
_AT_LINE_START = re.compile(r"^(?:[0-9]{1,9}(?=[.)](?: |$))|(?=>|(?:#{1,6}|[-+]|[-= |:]+)(?: |$)|\[.*\]:))", re.M)
_INLINE_MATH = re.compile(r"(\$[^\s$](?:[^$\n]{0,500}[^\s$])?\$(?![0-9]))")
_CHECKBOXES = {"checkbox_selected": "- [x] ", "checkbox_unselected": "- [ ] "}


def write_markdown(blocks: Sequence[Block], figures: Mapping[int, str] = {}, *, spans_as_html: bool = False) -> str:
    """`figures` holds the path of a picture's file under the index of its block."""
    parts: list[str] = []
    in_list = False
    for index, block in enumerate(blocks):
        if block.kind in FURNITURE or not (block.text or block.kind == "picture"):
            continue
        is_item = block.kind in ("list_item", *_CHECKBOXES)
        as_html = spans_as_html and any(cell.rows * cell.columns > 1 for cell in block.cells)
        text = block_html(block) if as_html else _block(block, figures.get(index))
        parts += ["\n" if in_list and is_item else "\n\n", text]
        in_list = is_item
    return "".join(parts[1:])


def link_figures(markdown: str, blocks: Sequence[Block], figures: Mapping[int, str]) -> str:
    """Puts each picture's link in the place of its NO_FIGURE line."""
    links = (_block(block, figures.get(index)) for index, block in enumerate(blocks) if block.kind == "picture")
    return re.sub(rf"(^```.*?^```)|^{NO_FIGURE}$", lambda m: m[1] or next(links, m[0]), markdown, flags=re.S | re.M)


def _block(block: Block, figure: str | None) -> str:
    match block.kind:
        case "picture":
            return f"![Figure]({quote(figure, errors='surrogateescape')})" if figure else NO_FIGURE
        case "heading":
            return f"{'#' * block.level} {_inline(' '.join(block.text.split()))}"
        case "table":
            return _table(block.cells)
        case "formula":
            return f"$${_math(' '.join(block.text.split()))}$$"
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
            return f"{fence}\n{block.text}\n{fence}"
    lead = _CHECKBOXES.get(block.kind) or (block.marker and f"{'    ' * block.level}{block.marker} ")
    lines = (_AT_LINE_START.sub(r"\g<0>\\", _inline(line.strip())) for line in block.text.splitlines() if line.strip())
    return lead + "  \n".join(lines)


def _inline(text: str) -> str:
    parts = _INLINE_MATH.split(text)
    return "".join(_math(part) if odd % 2 else _IN_TEXT.sub(r"\\\g<0>", part) for odd, part in enumerate(parts))


def _math(latex: str) -> str:
    """A space means nothing to LaTeX, and keeps a renderer that knows no formulas from seeing a tag or a link."""
    return re.sub(r"<(?=[A-Za-z/!?])|\](?=\()", r"\g<0> ", latex)


def _table(cells: tuple[Cell, ...]) -> str:
    """Markdown has no merged cells, and takes the first row for the header."""
    rows = [[_inline(text).replace("|", r"\|") for text in row] for row in grid(cells, repeat_merged=True)]
    widths = [min(max(3, *map(len, column)), 40) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def unfence(answer: str) -> str:
    """Chat models like to put a whole page in a code fence."""
    fenced = re.fullmatch(r"```(?:markdown|md)\n(.*?)(?:\n```)?", answer.strip(), re.S)
    return (fenced[1] if fenced else answer).strip()


def read_markdown(markdown: str) -> list[Block]:
    """HTML in it is text like any other."""
    from markdown_it import MarkdownIt
    from markdown_it.tree import SyntaxTreeNode

    parser = MarkdownIt("commonmark", {"html": False}).enable("table")
    parser.inline.ruler.before("escape", "formula", _take_formula)
    return list(_blocks_under(SyntaxTreeNode(parser.parse(markdown))))


def _take_formula(state: "StateInline", silent: bool) -> bool:
    """Its backslashes, stars and underscores are LaTeX's, not Markdown's."""
    if formula := _INLINE_MATH.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else formula[0]
        state.pos = formula.end()
    return bool(formula)


def _blocks_under(parent: "SyntaxTreeNode", lists: int = 0) -> Iterator[Block]:
    for node in parent.children:
        if node.type == "heading":
            yield Block("heading", _plain(node), level=int(node.tag[1]))
        elif node.type in ("fence", "code_block"):
            yield Block("code", node.content.removesuffix("\n"))
        elif node.type == "table":
            rows = enumerate(row for section in node.children for row in section.children)
            yield table_block(tuple(Cell(_plain(c), y, x) for y, row in rows for x, c in enumerate(row.children)))
        elif node.type != "paragraph":
            yield from _blocks_under(node, lists + (node.type == "list_item"))
        elif formula := re.fullmatch(r"\$\$([^$]+)\$\$", node.children[0].content):
            yield Block("formula", formula[1].strip())
        elif parent.type == "list_item" and node is parent.children[0]:
            yield Block("list_item", _plain(node), level=lists - 1, marker=f"{parent.info}." if parent.info else "-")
        else:
            yield Block("text", _plain(node))


def _plain(node: "SyntaxTreeNode") -> str:
    leaves = (leaf for leaf in node.walk() if not leaf.children)
    return "".join("\n" if leaf.type.endswith("break") else leaf.content if leaf.token else "" for leaf in leaves)
