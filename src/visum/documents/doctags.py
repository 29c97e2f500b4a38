"""The blocks of a DocTags answer. docling-core parses it; this keeps it from losing text, and takes its items."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from PIL import Image

from visum.documents.blocks import Block, Box, Cell, list_item, table_block

GRID = 500  # a place is given in this many steps across the page, and as many down
_PLACES = re.compile(r"<loc_(\d{1,9})>" * 4)
_NUMBERED_TAG = re.compile(r"</?(?:(?:loc|key|value|link|section_header_level)_\d+|_[^<>]+_)>")
_LESS_THAN = "\ufdd0"  # a noncharacter, which stands in for a "<" of the text while docling-core looks for tags
_CONTAINERS = {"otsl": "<nl>", "ordered_list": "</list_item>", "unordered_list": "</list_item>"}  # and what ends a row


def read_doctags(answer: str, size: tuple[int, int]) -> tuple[list[Block], bool]:
    """The blocks on a page of this width and height, and whether they hold all of the answer's text."""
    from docling_core.types.doc import ContentLayer, DoclingDocument, DocTagsDocument, GroupItem, GroupLabel

    tags = re.sub(r"<[^<>]{0,60}>|<", _hide_unless_tag, answer.partition("</doctag>")[0])
    written = _letters(re.sub(r"<[^<>]*>", "", tags))
    tags = re.sub(r"<(?:fcel|ched|rhed|srow)>\s*(?=<)", "<ecel>", tags)  # or the next tag is taken for the cell's text
    tags = _close_last_container(_PLACES.sub(_proper_box, tags))
    # docling-core gives the places of list items only if it has a picture, and in that picture's pixels.
    pages = DocTagsDocument.from_doctags_and_image_pairs([tags], [Image.new("L", (GRID, GRID))])
    try:
        document = DoclingDocument.load_from_doctags(pages)
    except (ValueError, LookupError):  # such as a table whose merged cells contradict each other
        return [], False
    entries = document.iterate_items(
        with_groups=True, traverse_pictures=True, included_content_layers=set(ContentLayer)
    )
    placed: set[str] = set()
    blocks: list[Block] = []
    for item in _with_captions_in_place((item for item, _ in entries), document):
        if item.label == GroupLabel.INLINE:
            placed.update(child.cref for child in item.children)
            blocks += _paragraph([child.resolve(document) for child in item.children], size)
        elif not (isinstance(item, GroupItem) or item.self_ref in placed):
            placed.add(item.self_ref)
            blocks += _blocks(item, size)
    return blocks, _letters("".join(block.marker + block.text for block in blocks)) >= written


def _hide_unless_tag(match: re.Match[str]) -> str:
    is_tag = match[0] in _known_tags() or _NUMBERED_TAG.fullmatch(match[0])
    return match[0] if is_tag else match[0].replace("<", _LESS_THAN)


@cache
def _known_tags() -> frozenset[str]:
    from docling_core.types.doc.labels import PictureClassificationLabel
    from docling_core.types.doc.tokens import DocumentToken

    classes = (f"<{label.value}>" for label in PictureClassificationLabel)
    return frozenset([*DocumentToken.get_special_tokens(), *classes])


def _letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def _proper_box(match: re.Match[str]) -> str:
    """docling-core fails on a figure whose corners are swapped or equal."""
    x1, y1, x2, y2 = (min(int(step), GRID) for step in match.groups())
    left, top = min(x1, x2, GRID - 1), min(y1, y2, GRID - 1)
    return "".join(f"<loc_{step}>" for step in (left, top, max(x1, x2, left + 1), max(y1, y2, top + 1)))


def _close_last_container(tags: str) -> str:
    """An answer that was cut short keeps the whole rows of the table or list that it was in."""
    for name, row_end in _CONTAINERS.items():
        if tags.rfind(f"</{name}>") < tags.rfind(f"<{name}>") < tags.rfind(row_end):
            return f"{tags.rpartition(row_end)[0]}{row_end}</{name}>"
    return tags


def _with_captions_in_place(items: Iterator[Any], document: Any) -> Iterator[Any]:
    """docling-core puts a caption before its figure or table, wherever it is on the page."""
    owners = {ref.cref: item for item in (*document.pictures, *document.tables) for ref in item.captions}
    for item in items:
        owner = owners.get(item.self_ref)
        if owner and owner.prov and item.prov and item.prov[0].bbox.t > owner.prov[0].bbox.t:
            yield owner
        yield item


def _paragraph(runs: list[Any], size: tuple[int, int]) -> Iterator[Block]:
    """Text with formulas or code in its lines."""
    texts = (f"${run.text}$" if run.label.value == "formula" else run.text for run in runs if run.text)
    if text := _shown(" ".join(texts)):
        yield Block("text", text, _box(runs[0].prov, size))


def _blocks(item: Any, size: tuple[int, int]) -> Iterator[Block]:
    kind, box = item.label.value, _box(item.prov, size)
    if kind in ("picture", "chart"):
        yield Block("picture", "", box)
        chart = item.meta and item.meta.tabular_chart
        if chart and chart.chart_data.table_cells:
            yield _table(chart.chart_data, box)
    elif hasattr(item, "data"):
        if item.data.table_cells:
            yield _table(item.data, box)
    elif hasattr(item, "graph"):
        yield from (Block("text", _shown(cell.text), _box([cell.prov], size)) for cell in item.graph.cells)
    elif not (text := _shown(item.text)):
        return
    elif kind in ("title", "section_header"):
        yield Block("heading", text, box, level=1 if kind == "title" else min(item.level + 1, 6))
    elif kind == "list_item":
        yield list_item(text, box, item.marker)
    else:
        yield Block(kind, text, box)


def _table(table: Any, box: Box | None) -> Block:
    cells = (
        Cell(_shown(cell.text), cell.start_row_offset_idx, cell.start_col_offset_idx, cell.row_span, cell.col_span)
        for cell in table.table_cells
    )
    return table_block(tuple(cells), box)


def _shown(text: str) -> str:
    return text.replace(_LESS_THAN, "<").strip()


def _box(places: list[Any], size: tuple[int, int]) -> Box | None:
    if not any(places):
        return None
    box, across, down = places[0].bbox, size[0] / GRID, size[1] / GRID
    return round(box.l * across), round(box.t * down), round(box.r * across), round(box.b * down)
