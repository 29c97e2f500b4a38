"""How each model reads a page. To add one, define its recipe and list it in RECIPES."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from visum.documents.blocks import Block
from visum.documents.doctags import read_doctags
from visum.documents.markdown import read_markdown, unfence
from visum.engine.options import Options
from visum.engine.results import Answer
from visum.errors import RequestError
from visum.media.pixels import Pixels


class Traits(Protocol):
    """What a model is, which its name may not say."""

    family: str

    def has_token(self, text: str) -> bool: ...


class Sheet(Protocol):
    """One attempt at one page, as a recipe sees it."""

    size: tuple[int, int]  # width and height

    def draw(self) -> Pixels: ...

    def ask(self, prompt: Callable[[], Sequence[str | Pixels]], system: str | None = None) -> Answer:
        """Any number of times, from any thread. `prompt` is called when there is room in memory for its pictures."""


class Content(NamedTuple):
    blocks: list[Block]
    parsed: bool = True  # whether the blocks hold all that the model wrote
    markdown: str | None = None  # if the model writes that itself; otherwise it is made from the blocks


def from_markdown(answer: str, size: tuple[int, int]) -> Content:
    markdown = unfence(answer)
    return Content(read_markdown(markdown), markdown=markdown)


def from_doctags(answer: str, size: tuple[int, int]) -> Content:
    return Content(*read_doctags(answer, size))


@dataclass(frozen=True)
class Recipe:
    """Reads a whole page in one request. One that reads region by region overrides `read`."""

    name: str
    prompt: Sequence[str | None]  # texts, with None in the page's place
    suits: Callable[[Traits], bool]
    parse: Callable[[str, tuple[int, int]], Content] = from_markdown
    system: str | None = None
    dpi: float = 144
    long_side: int | None = None  # a larger page is scaled down to this many pixels
    options: Options = field(default_factory=Options)
    retries: Sequence[Options] = ({"temperature": 0.3}, {"temperature": 0.6})  # what each further attempt changes
    needs: str | None = None  # a module of the `documents` extra

    def read(self, sheet: Sheet) -> Content:
        answer = sheet.ask(lambda: [self._picture(sheet) if p is None else p for p in self.prompt], self.system)
        return self.parse(answer.text, sheet.size)

    def check(self) -> None:
        try:
            if self.needs:
                import_module(self.needs)
        except ImportError as error:
            raise RequestError(
                f"the {self.name} recipe cannot be used ({error}). "
                "Install visum with its documents extra: pip install '.[documents]'"
            ) from error

    def _picture(self, sheet: Sheet) -> Pixels:
        if self.long_side is None or max(sheet.size) <= self.long_side:
            return sheet.draw()
        picture = Image.fromarray(sheet.draw())
        picture.thumbnail((self.long_side, self.long_side), Image.Resampling.LANCZOS, reducing_gap=None)
        return np.asarray(picture)


DOCLING = Recipe(
    "granite-docling",
    (None, "Convert this page to docling."),
    suits=lambda model: model.has_token("<doctag>"),
    parse=from_doctags,
    options={"temperature": 0, "stop": "</doctag>"},
    needs="docling_core.types.doc",
)
PLAIN = Recipe(
    "plain",
    (None, "Transcribe all the text on this page as Markdown, in reading order. Write nothing else."),
    suits=lambda model: True,
)
RECIPES = {recipe.name: recipe for recipe in (DOCLING, PLAIN)}  # a model gets the first that suits it


def named_recipe(name: str) -> Recipe:
    if not isinstance(name, str) or name.lower() not in RECIPES:
        raise RequestError(f"there is no recipe {name!r}. Choose from {', '.join(RECIPES)}.")
    return RECIPES[name.lower()]


def choose_recipe(model: Traits, name: str | None) -> Recipe:
    return next(recipe for recipe in RECIPES.values() if recipe.suits(model)) if name is None else named_recipe(name)
