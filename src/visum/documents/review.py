"""One self-contained web page that shows each page with its boxes, beside what was read. It has no script."""

import base64
import io
from html import escape

from PIL import Image

from visum.documents.blocks import FURNITURE, Block, Box
from visum.documents.html import STYLE, block_html, start_html
from visum.documents.pages import Page, warning

_LONGEST_SIDE, _QUALITY = 1600, 75
_PICTURE_WIDTH = 48  # per cent of a page's row

# A box lies inside its block's element and is placed over the picture, so that pointing at either marks both.
_STYLE = f"""{STYLE}
body {{ max-width: 100rem; margin: 0 auto; padding: 1rem 2rem; background: #eef0f3; }}
header {{ margin: 1.5rem 0 .5rem; color: #505a66; }}
nav a {{ display: block; color: #c62828; }}
section {{ container-type: inline-size; position: relative; background: #fff; box-shadow: 0 1px 4px #0003; }}
.row {{ display: grid; grid-template-columns: {_PICTURE_WIDTH}cqw minmax(0, 1fr); align-items: start; }}
.page {{ width: 100%; display: block; }}
.read {{ padding: 1rem 1.5rem; border-left: 1px solid #dde1e6; align-self: stretch; font-size: 15px; }}
.block {{ --ink: #2563eb; border-left: 3px solid var(--ink); padding: 0 .7em; margin: .6em 0; overflow-x: auto; }}
.block > * {{ margin: .15em 0; }}
.block li {{ list-style-position: inside; }}
.block img {{ max-height: 14rem; }}
.heading {{ --ink: #9333ea; }} .table {{ --ink: #15803d; }} .picture, .block.caption {{ --ink: #ea580c; }}
.block.formula, .block.code {{ --ink: #0e7490; }} .furniture {{ --ink: #9aa3ad; color: #6b7480; font-size: .8em; }}
.block > .box {{ position: absolute; margin: 0; outline: 1.5px solid var(--ink); }}
.block:hover, .block:hover > .box {{ background: color-mix(in srgb, var(--ink) 14%, transparent); }}
summary {{ color: #505a66; cursor: pointer; margin-top: 1em; }}
"""


def start_review(title: str) -> str:
    return start_html(title, _STYLE)


def problem_link(page: Page, index: int) -> str:
    """To the section with this index."""
    label = escape(f"{page.file}, page {page.number}: {page.problem}")
    return f'<nav><a href="#page-{index}">{label}</a></nav>\n'


def review_page(page: Page, picture: Image.Image | None, index: int) -> str:
    """`picture` has the page's size."""
    parts = [f'<p class="problem">{escape(warning(page))}</p>'] if page.problem else []
    parts += [_block(block, picture) for block in page.blocks]
    if page.blocks:
        parts.append(f"<details><summary>Markdown</summary><pre>{escape(page.markdown)}</pre></details>")
    left = f'<img class="page" src="{data_url(picture)}" alt="Page {page.number}">' if picture else "<div></div>"
    right = "\n".join(parts) or "<p>This page is blank.</p>"
    return (
        f'<header id="page-{index}">{escape(page.file)}, page {page.number}</header>\n'
        f'<section><div class="row">{left}\n<div class="read">\n{right}\n</div></div></section>\n'
    )


def _block(block: Block, picture: Image.Image | None) -> str:
    content, box = block_html(block), ""
    if picture and block.box:
        box = f'<span class="box" style="{_place(block.box, picture.width)}"></span>'
        if block.kind == "picture":
            content = f'<img src="{data_url(cut_out(picture, block.box))}" alt="Figure">'
    style = "furniture" if block.kind in FURNITURE else escape(block.kind)
    return f'<div class="block {style}" title="{escape(block.kind)}">{box}{content}</div>'


def cut_out(picture: Image.Image, box: Box) -> Image.Image:
    left, top, right, bottom = box
    return picture.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def _place(box: Box, page_width: int) -> str:
    left, top, right, bottom = (side * _PICTURE_WIDTH / page_width for side in box)
    return f"left: {left:.2f}cqw; top: {top:.2f}cqw; width: {right - left:.2f}cqw; height: {bottom - top:.2f}cqw"


def data_url(picture: Image.Image) -> str:
    small, data = picture.copy(), io.BytesIO()
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    small.save(data, "JPEG", quality=_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
