"""Reading documents with a model."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from visum.api.layouts import LayoutSource, Turns, function_layout, open_layout
from visum.api.runner import READERS, Runner
from visum.documents.inputs import Inputs, Item, choose_pages
from visum.documents.pages import Document, Page
from visum.documents.reader import PageReader
from visum.documents.recipes import choose_recipe, docling_layout, named_recipe
from visum.documents.regions import RegionRecipe
from visum.documents.sheet import LazyPrompt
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
    layout: "LayoutSource | None" = None
    layout_load: Mapping[str, Any] = field(default_factory=dict)  # arguments of `visum.load` for a layout model

    def __post_init__(self) -> None:
        if self.recipe is not None:
            named_recipe(self.recipe).check()
        if self.dpi is not None:
            check_dpi(self.dpi)
        for name in _NOT_FOR_PAGES:
            if self.options.get(name) not in (None, False):
                raise RequestError(f"a recipe sets the form of a page's answer, so reading takes no {name} option.")

    def begin(self, model: "Model") -> "Callable[[Runner], PageReader]":
        """Raise, once, what would otherwise fail every page, and load the layout model if the recipe needs one."""
        recipe = choose_recipe(model, self.recipe)
        recipe.check()
        with suppress(ContextError):  # a page of another shape may need fewer tokens
            model.stream([np.zeros((64, 64, 3), np.uint8)], **(recipe.options | self.options)).close()
        by_regions = isinstance(recipe, RegionRecipe)
        if self.layout is not None and not by_regions:
            raise RequestError(f"the {recipe.name} recipe reads whole pages, and takes no layout. Leave it out.")
        source, turns = open_layout(self.layout, model, self.layout_load) if by_regions else None, Turns()

        def reader(runner: Runner) -> PageReader:
            def ask(asked: "Model", prompt: LazyPrompt, system: str | None, options: Options) -> Answer:
                with turns.of(asked):
                    return runner.answer(lambda: asked.stream(prompt(), system=system, **options))

            layout = None
            if source is not None:
                layout = function_layout(source) if callable(source) else docling_layout(partial(ask, source))
            dpi = self.dpi or PreferredDpi(recipe.dpi)
            return PageReader(recipe, dpi, self.options, partial(ask, model), runner.reading, layout)

        return reader


def read(
    model: "Model",
    source: FileSource,
    pages: str | None,
    dpi: float | None,
    recipe: str | None,
    progress: Callable[[Page], None] | None,
    options: Mapping[str, Any],
    layout: "LayoutSource | None" = None,
) -> Document:
    reading = Reading(recipe, dpi, check_options(options), layout)
    name, items = display_name(source, None), _items(source, pages)
    runner = Runner()
    reader = reading.begin(model)(runner)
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
