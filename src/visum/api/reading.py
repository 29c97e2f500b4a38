"""Reading documents with a model."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from visum.api.runner import READERS, Runner
from visum.documents.inputs import Inputs, Item, choose_pages
from visum.documents.pages import Document, Page
from visum.documents.reader import LazyPrompt, PageReader
from visum.documents.recipes import choose_recipe, named_recipe
from visum.engine.options import Options, check_options
from visum.engine.results import Answer
from visum.errors import ContextError, Error, RequestError
from visum.media import pages as media
from visum.media.files import FileSource, display_name
from visum.media.resolution import PreferredDpi, check_dpi

if TYPE_CHECKING:
    from visum.api.model import Model

_NOT_FOR_PAGES = ("schema", "grammar", "special")


@dataclass(frozen=True)
class Reading:
    """How pages are to be read. What is None is left to the model's recipe."""

    recipe: str | None = None
    dpi: float | None = None
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        if self.recipe is not None:
            named_recipe(self.recipe).check()
        if self.dpi is not None:
            check_dpi(self.dpi)
        for name in _NOT_FOR_PAGES:
            if self.options.get(name) not in (None, False):
                raise RequestError(f"a recipe sets the form of a page's answer, so reading takes no {name} option.")

    def check(self, model: "Model") -> None:
        """Raise, once, what would otherwise fail every page."""
        recipe = choose_recipe(model, self.recipe)
        recipe.check()
        with suppress(ContextError):  # a page of another shape may need fewer tokens
            model.stream([np.zeros((64, 64, 3), np.uint8)], **(recipe.options | self.options)).close()

    def reader(self, model: "Model", runner: Runner) -> PageReader:
        def ask(prompt: LazyPrompt, system: str | None, options: Options) -> Answer:
            return runner.answer(lambda: model.stream(prompt(), system=system, **options))

        recipe = choose_recipe(model, self.recipe)
        return PageReader(recipe, self.dpi or PreferredDpi(recipe.dpi), self.options, ask, runner.reading)


def read(
    model: "Model",
    source: FileSource,
    pages: str | None,
    dpi: float | None,
    recipe: str | None,
    progress: Callable[[Page], None] | None,
    options: Mapping[str, Any],
) -> Document:
    reading = Reading(recipe, dpi, check_options(options))
    name, items = display_name(source, None), _items(source, pages)
    reading.check(model)
    runner = Runner()
    reader = reading.reader(model, runner)
    in_memory = not isinstance(source, str | os.PathLike)
    open_document = lru_cache(READERS)(lambda item_path, file: media.Document(source if in_memory else item_path, file))

    def read_page(place: int) -> tuple[int, Page]:
        file, path, number, error = items[place][:4]
        try:
            if number is not None:
                return place, reader.read(lambda: open_document(path, file), number)
        except Error as fault:
            error = str(fault)
        except MemoryError:
            error = "it does not fit in memory. Use a smaller picture or a lower dpi."
        return place, Page(file, number or 1, problem=error)

    finished = {}
    with closing(runner.map(read_page, range(len(items)))) as results:
        for place, page in results:
            finished[place] = page
            if page.problem:
                warnings.warn(f"page {page.number} of {page.file} was not read well: {page.problem}", stacklevel=3)
            if progress:
                progress(page)
    return Document(name, [finished[place] for place in range(len(items))])


def _items(source: FileSource, pages: str | None) -> list[Item]:
    """A file that cannot be opened is an error, unless it is one of a folder's."""
    inputs = Inputs(pages)
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112 (Path's can raise)
        inputs.add(source)
        if items := list(inputs):
            return items
        raise RequestError(f"the folder {source} holds no picture or PDF that is not hidden. Check the path.")
    name = display_name(source, None)
    file = name if isinstance(source, os.PathLike) else source
    return [Item(name, name, page) for page in choose_pages(file, None if pages is None else media.parse_pages(pages))]
