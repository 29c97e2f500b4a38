"""Reading a page region by region: a layout gives the blocks, and the model gives the text of each."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from visum.documents.blocks import FURNITURE, Block, Box, Content, list_item, table_block
from visum.documents.checks import is_blank, without_repeats
from visum.documents.dialects import dollar_math
from visum.documents.drafts import PageDraft
from visum.documents.markdown import read_markdown, unfence, write_markdown
from visum.documents.recipe import DOCLING_CORE, Recipe
from visum.documents.sheet import Question, Sheet, fit
from visum.documents.tables import read_table
from visum.documents.text_layer import part_of
from visum.media.pixels import Pixels
from visum.media.words import TextLayer

_MARGIN = 0.004  # of the page's longer side: two steps of the DocTags grid, so that no letter is cut
_UNREAD = ("picture", *FURNITURE)


@dataclass(frozen=True)
class RegionRecipe(Recipe):
    """`prompt` is for text, and for every kind of block that `prompts` lacks."""

    prompts: Mapping[str, str] = field(default_factory=dict)
    prepare: Callable[[Pixels, str], Pixels] = lambda crop, kind: crop
    text_of: Callable[[str], str] = unfence  # of an answer that is not a table
    needs: str | None = DOCLING_CORE

    def read(self, sheet: Sheet) -> Content:
        assert sheet.layout
        found, whole = sheet.layout(sheet)
        layout = without_repeats(found, unfinished=not whole)
        margin = round(_MARGIN * max(sheet.size))
        boxes = {index: b.box for index, b in enumerate(layout) if b.box and b.kind not in _UNREAD}
        crops = dict(zip(boxes, sheet.crop(_widened(box, margin) for box in boxes.values()), strict=True))
        # Given nothing to read, these models invent something.
        inked = [index for index, crop in crops.items() if crop.size and not is_blank(crop)]
        questions = [self._about(layout[index], crops[index], _words(sheet, boxes[index], margin)) for index in inked]
        answers = dict(zip(inked, sheet.ask_together(questions), strict=True))

        blocks = []
        for index, block in enumerate(layout):
            if index in answers:
                read = self._filled(block, answers[index].text)
                whole &= bool(read and (read.cells or block.kind != "table"))
                blocks += [read] if read else []
            elif index not in boxes:
                blocks.append(block)
        return Content(blocks, whole and layout == found, write_markdown(blocks, spans_as_html=True))

    def _about(self, block: Block, crop: Pixels, words: TextLayer) -> Question:
        def prompt() -> list[str | Pixels]:
            picture = self.prepare(fit(crop, self.long_side), block.kind)
            return [picture if part is None else self.prompts.get(block.kind, part) for part in self.prompt]

        return Question((block.kind, block.box), prompt, self.system, PageDraft([words]))

    def _filled(self, block: Block, answer: str) -> Block | None:
        """The layout says what a block is, whatever marks the model puts around its text."""
        if block.kind == "table":
            piped = (found.cells for found in read_markdown(unfence(answer)) if found.cells)
            if cells := read_table(dollar_math(answer)) or next(piped, ()):
                return table_block(cells, block.box)
            block = Block("text", "", block.box)
        text = self.text_of(answer).strip()
        if block.kind == "formula":
            text = re.sub(r"\A(?:\$\$?|\\[\[(])(.*?)(?:\$\$?|\\[\])])\Z", r"\1", text, flags=re.S).strip()
        elif block.kind == "code":
            text = re.sub(r"\A```\w*\n(.*)\n```\Z", r"\1", text, flags=re.S)
        else:
            text = dollar_math(re.sub(r"\A#{1,6} +", "", text) if block.kind == "heading" else text)
        if not text:
            return None
        return list_item(text, block.box, block.marker) if block.kind == "list_item" else replace(block, text=text)


def _widened(box: Box, margin: int) -> Box:
    left, top, right, bottom = box
    return left - margin, top - margin, right + margin, bottom + margin


def _words(sheet: Sheet, box: Box, margin: int) -> TextLayer:
    return part_of(sheet.words, [edge / side for edge, side in zip(_widened(box, margin), sheet.size * 2, strict=True)])


def trim_formula(crop: Pixels, kind: str) -> Pixels:
    """Without the paper around it."""
    if kind != "formula":
        return crop
    grey = crop.mean(axis=2)
    rows, columns = np.nonzero(np.abs(grey - np.median(grey)) > np.ptp(grey) / 4)
    return crop[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1].copy() if rows.size else crop
