"""Reading one page by a recipe: trying, judging and trying again."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from visum.documents.blocks import Content
from visum.documents.checks import is_blank, missing_share, without_repeats
from visum.documents.pages import Page
from visum.documents.recipe import Recipe
from visum.documents.sheet import Ask, Layout, Sheet
from visum.engine.options import Options, speculates
from visum.engine.results import Answer
from visum.media.pages import Document
from visum.media.pixels import Pixels
from visum.media.words import TextLayer

_MOST_MISSING = 0.25  # of the text layer. Good readings of dense pages miss a few per cent


class _Attempt(NamedTuple):
    content: Content
    answers: list[Answer]
    problem: str | None
    badness: tuple[float, ...]


@dataclass(frozen=True)
class PageReader:
    recipe: Recipe
    dpi: float
    options: Options  # the user's, which take the place of the recipe's
    ask: Ask
    drawing: AbstractContextManager[object]  # held while a page's pixels are in memory
    layout: Layout | None = None

    def read(self, open_document: Callable[[], Document], number: int) -> Page:
        """The page is drawn anew for each request, so that no pixels wait in memory for the model."""

        def draw() -> Pixels:
            return open_document().render(number, self.dpi)

        with self.drawing:
            document = open_document()
            name, pixels = document.name, document.render(number, self.dpi)
            size, blank = (pixels.shape[1], pixels.shape[0]), is_blank(pixels)
            text_layer = "" if blank else document.text_layer(number)
            words = document.words(number) if text_layer and speculates(self.options) else TextLayer()
            del document, pixels
        if blank:
            return Page(name, number, size)

        attempts: list[_Attempt] = []
        sound: dict[Hashable, Answer] = {}
        for index, retry in enumerate((Options(), *self.recipe.retries)):
            # With a seed, a resumed job is the uninterrupted one.
            change = retry | Options(seed=(self.options.get("seed") or 0) + index)
            options = self.recipe.options | self.options | change
            sheet = Sheet(size, draw, self.drawing, self.ask, options, change, self.layout, sound, words)
            attempts.append(_judge(self.recipe.read(sheet), list(sheet.answers.values()), text_layer))
            if not attempts[-1].problem:
                break
            # Where some requests did not end by themselves, only those are made again.
            ended = {key: answer for key, answer in sheet.answers.items() if answer.finish_reason == "stop"}
            sound = ended if len(ended) < len(sheet.answers) else {}
        content, answers, problem, _ = min(attempts, key=lambda attempt: attempt.badness)
        return Page(name, number, size, content.blocks, problem, len(attempts), answers, content.markdown)


def _judge(content: Content, answers: list[Answer], text_layer: str) -> _Attempt:
    endings = {answer.finish_reason for answer in answers}
    blocks = without_repeats(content.blocks, unfinished=bool(endings - {"stop"}))
    missing = missing_share(text_layer, blocks)
    problem = None
    if "loop" in endings or len(blocks) < len(content.blocks):
        problem = "the model fell into a loop."
    elif "length" in endings:
        problem = "the answer was cut short by the limit of tokens (-n) or by the context (-c)."
    elif not content.parsed:
        problem = "part of the answer does not parse."
    elif missing > _MOST_MISSING:
        problem = f"the answer misses {missing:.0%} of the PDF's own text layer."
    elif not (blocks or content.markdown):
        problem = "the model found nothing, and the page is not blank."
    # Sampling makes mistakes of its own, so a later attempt must be clearly better than an earlier one.
    badness = (bool(problem), not blocks, round(missing, 1), endings != {"stop"})
    if len(blocks) < len(content.blocks):
        content = Content(blocks, content.parsed)  # the recipe's own Markdown has the repeats
    return _Attempt(content, answers, problem, badness)
