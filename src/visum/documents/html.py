"""Blocks as HTML. It is made from their plain text, so nothing that a model writes can become markup."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import groupby
from urllib.parse import quote

from visum.documents.blocks import FURNITURE, Block, Cell

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2024; background: #fff; max-width: 50rem; margin: 2rem auto; }
table { border-collapse: collapse; margin: 1em 0; }
td, th { border: 1px solid #c9ced6; padding: .2em .7em; text-align: left; }
p, li, pre { white-space: pre-wrap; overflow-wrap: anywhere; }
pre { background: #f3f4f6; padding: .6em; }
img { max-width: 100%; }
.caption, .footnote { font-size: .875em; }
.problem { background: #fdecec; border-left: 4px solid #c62828; padding: .5em .8em; }
"""
CHECKBOXES = {"checkbox_selected": "\N{BALLOT BOX WITH CHECK} ", "checkbox_unselected": "\N{BALLOT BOX} "}
GENERATOR = '<meta name="generator" content="visum">'
END = "</body>\n</html>\n"


def start_html(title: str, style: str = STYLE) -> str:
    return (
        f'<!DOCTYPE html>\n<html>\n<head>\n<meta charset="utf-8">\n{GENERATOR}\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{style}</style>\n</head>\n<body>\n"
    )


def write_html(blocks: Sequence[Block], figures: Mapping[int, str] = {}) -> str:
    """`figures` holds the path of a picture's file under the index of its block."""
    shown = [(block, figures.get(index)) for index, block in enumerate(blocks) if block.kind not in FURNITURE]
    parts = []
    for tag, group in groupby(shown, lambda pair: pair[0].marker and ("ul" if pair[0].marker == "-" else "ol")):
        inner = "\n".join(block_html(block, figure) for block, figure in group)
        parts.append(f"<{tag}>\n{inner}\n</{tag}>" if tag else inner)
    return "\n".join(parts)


def block_html(block: Block, figure: str | None = None) -> str:
    text = escape(block.text, quote=False)
    match block.kind:
        case "picture":
            return f'<img src="{quote(figure, errors="surrogateescape")}" alt="Figure">' if figure else "<!-- image -->"
        case "heading":
            return f"<h{block.level}>{text}</h{block.level}>"
        case "table":
            return _table(block.cells)
        case "code" | "formula":
            return f'<pre class="{block.kind}">{text}</pre>'
        case "list_item":
            number = "" if block.marker == "-" else f' value="{escape(block.marker.removesuffix("."))}"'
            indent = f' style="margin-left: {2 * block.level}em"' if block.level else ""
            return f"<li{number}{indent}>{text}</li>"
        case "text":
            return f"<p>{text}</p>"
    return f'<p class="{escape(block.kind)}">{CHECKBOXES.get(block.kind, "")}{text}</p>'


def _table(cells: tuple[Cell, ...]) -> str:
    rows = [""] * max((cell.row + cell.rows for cell in cells), default=0)
    for cell in cells:
        tag = "td" if cell.row else "th"
        spans = "".join(f' {name}="{n}"' for name, n in (("rowspan", cell.rows), ("colspan", cell.columns)) if n > 1)
        text = "<br>".join(escape(cell.text, quote=False).splitlines())  # in Markdown, an empty line would end the HTML
        rows[cell.row] += f"<{tag}{spans}>{text}</{tag}>"
    return "\n".join(["<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"])
