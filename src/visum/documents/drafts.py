"""A page's text layer as a draft of the answer. A wrong or hidden layer changes nothing but the time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from visum.engine.options import DraftSource, Options, speculates
from visum.media.words import BROKEN, TextLayer

if TYPE_CHECKING:
    from visum.engine.drafting.drafter import Drafter
    from visum.families.base import Family

ReadLayers: TypeAlias = Callable[[], Sequence[TextLayer]]


@dataclass(frozen=True)
class PageDraft(DraftSource):
    layers: Sequence[TextLayer]  # of the prompt's pages; a scan's has no words
    opening: str = ""  # what a recipe's answers usually begin with

    def drafter(self, family: "Family") -> "Drafter":
        if len(self.layers) == 1 and family.tokenizer.id_of("<doctag>") is not None:
            from visum.documents.doctags_drafter import DocTagsDrafter

            return DocTagsDrafter(family.tokenizer, self.layers[0])

        from visum.documents.text_layer import BULLET, LINE_END, PARAGRAPH_END, running_text
        from visum.engine.drafting.drafter import Kind
        from visum.engine.drafting.text import TextDrafter

        marks = {LINE_END: (" ", Kind(0.9)), PARAGRAPH_END: ("\n\n", Kind(0.6))}
        marks |= {BROKEN: ("", Kind(0.85)), BULLET: ("- ", Kind(0.7))}
        text = self.opening + PARAGRAPH_END.join(filter(None, map(running_text, self.layers)))
        return TextDrafter(family.tokenizer, text, "page", marks)


def page_draft(options: Options, read: ReadLayers) -> PageDraft | None:
    """The layers are read only if an answer with these options would use them."""
    return PageDraft(layers) if speculates(options) and (layers := read()) else None
