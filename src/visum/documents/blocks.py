"""The parts of a page, which every recipe gives and every form of output is written from."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self, TypeAlias

Box: TypeAlias = tuple[int, int, int, int]  # left, top, right, bottom

FURNITURE = ("page_header", "page_footer", "watermark")  # in the blocks, and in no form of the text
_ITEM_MARK = re.compile(r"(?:[-*\u00b7\u2022\u2023\u2043\u2219\u25a0-\u25ff\uf0a7\uf0b7]|(?P<number>[0-9]{1,3})\.)\s+")


@dataclass(frozen=True)
class Cell:
    text: str
    row: int
    column: int
    rows: int = 1
    columns: int = 1


@dataclass(frozen=True)
class Block:
    """A heading, paragraph, table, figure or the like. docs/documents.md lists the kinds."""

    kind: str
    text: str  # with no markup; a table's has a line for each row, and tabs between the cells
    box: Box | None = None  # in the page's pixels, if the model gives places
    level: int = 0  # of a heading, from 1; of a list item, how many lists are around its own
    marker: str = ""  # of a list item: "-", or its number and a full stop
    cells: tuple[Cell, ...] = ()  # of a table, in reading order

    def as_json(self) -> dict[str, Any]:
        details = {"level": self.level, "marker": self.marker, "cells": [asdict(cell) for cell in self.cells]}
        always = {"kind": self.kind, "text": self.text, "box": self.box and list(self.box)}
        return always | {name: value for name, value in details.items() if value}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        cells = tuple(Cell(**cell) for cell in fields.get("cells", ()))
        return cls(**{**fields, "box": fields["box"] and tuple(fields["box"]), "cells": cells})


class Content(NamedTuple):
    """What a recipe makes of a page."""

    blocks: list[Block]
    parsed: bool = True  # whether the blocks hold all that the model wrote
    markdown: str | None = None  # with a NO_FIGURE line for each picture; by default it is written from the blocks


def list_item(text: str, box: Box | None, marker: str) -> Block:
    """A model copies the page's own bullet or number, which then takes the place of `marker`."""
    mark = _ITEM_MARK.match(text)
    number = mark and mark["number"]
    return Block("list_item", text[mark.end() if mark else 0 :], box, marker=f"{number}." if number else marker or "-")


def table_block(cells: tuple[Cell, ...], box: Box | None = None) -> Block:
    return Block("table", "\n".join(map("\t".join, grid(cells))), box, cells=cells)


def grid(cells: tuple[Cell, ...], *, repeat_merged: bool = False) -> list[list[str]]:
    """Each place's text, on one line. A merged cell's is in its first place, or in all of them."""
    height = max((cell.row + cell.rows for cell in cells), default=0)
    width = max((cell.column + cell.columns for cell in cells), default=0)
    rows = [[""] * width for _ in range(height)]
    for cell in cells:
        down, across = (cell.rows, cell.columns) if repeat_merged else (1, 1)
        for row in rows[cell.row : cell.row + down]:
            row[cell.column : cell.column + across] = [" ".join(cell.text.split())] * across
    return rows
