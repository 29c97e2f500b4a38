"""One attempt at one page, as a recipe sees it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from visum.documents.blocks import Block, Box
from visum.documents.drafts import PageDraft
from visum.engine.options import Options, with_draft
from visum.engine.results import Answer
from visum.media.pixels import Pixels
from visum.media.words import TextLayer

LazyPrompt: TypeAlias = Callable[[], Sequence[str | Pixels]]  # called when there is room in memory for its pictures
Ask: TypeAlias = Callable[[LazyPrompt, str | None, Options], Answer]  # with a system message

_TOGETHER = 8  # requests of one page


class Question(NamedTuple):
    key: Hashable  # the same in every attempt that asks the same
    prompt: LazyPrompt
    system: str | None = None
    draft: PageDraft | None = None


@dataclass
class Sheet:
    size: tuple[int, int]  # width and height
    draw: Callable[[], Pixels]
    drawing: AbstractContextManager[object]  # held while a page's pixels are in memory
    asking: Ask
    options: Options  # the recipe's, the user's and this attempt's
    change: Options  # this attempt's alone
    layout: "Layout | None" = None
    sound: dict[Hashable, Answer] = field(default_factory=dict)  # from an attempt that failed elsewhere on the page
    words: TextLayer = field(default_factory=TextLayer)  # only for drafts
    answers: dict[Hashable, Answer] = field(default_factory=dict)

    def ask(self, question: Question, asking: Ask | None = None, options: Options | None = None) -> Answer:
        """`asking` and `options` are for a model other than the reader."""
        self.answers[question.key] = self._answer(question, asking or self.asking, options or self.options)
        return self.answers[question.key]

    def ask_together(self, questions: Sequence[Question]) -> list[Answer]:
        """They share decoder steps."""
        with ThreadPoolExecutor(_TOGETHER, "visum-batch") as pool:
            answers = list(pool.map(lambda question: self._answer(question, self.asking, self.options), questions))
        self.answers.update(zip((question.key for question in questions), answers, strict=True))
        return answers

    def crop(self, boxes: Iterable[Box]) -> list[Pixels]:
        with self.drawing:
            pixels = self.draw()
            return [pixels[max(top, 0) : bottom, max(left, 0) : right].copy() for left, top, right, bottom in boxes]

    def _answer(self, question: Question, asking: Ask, options: Options) -> Answer:
        return self.sound.get(question.key) or asking(
            question.prompt, question.system, with_draft(options, question.draft)
        )


# A page's blocks in reading order, and whether that is all of them. Their kinds and boxes count; texts are optional.
Layout: TypeAlias = Callable[[Sheet], tuple[list[Block], bool]]


def fit(pixels: Pixels, long_side: int | None) -> Pixels:
    """Scaled down, and never up."""
    if long_side is None or max(pixels.shape[:2]) <= long_side:
        return pixels
    picture = Image.fromarray(pixels)
    picture.thumbnail((long_side, long_side), Image.Resampling.LANCZOS, reducing_gap=None)
    return np.asarray(picture)
