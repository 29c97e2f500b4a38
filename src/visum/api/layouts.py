"""Where a region reader's boxes come from."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from visum.documents.blocks import Block
from visum.documents.recipes import DOCLING, DOCLING_MODEL
from visum.documents.sheet import Layout, Sheet
from visum.errors import RequestError
from visum.media.pixels import Pixels

if TYPE_CHECKING:
    from visum.api.model import Model

FindBlocks: TypeAlias = Callable[[Pixels], Iterable[Block]]
LayoutSource: TypeAlias = "Model | str | os.PathLike[str] | FindBlocks"


def open_layout(source: "LayoutSource | None", reader: "Model", load: Mapping[str, Any]) -> "Model | FindBlocks":
    """`load` holds further arguments of `visum.load`, for a model that is given by name."""
    from visum.api.loading import load as load_model
    from visum.api.model import Model

    if source is None:
        source = reader if DOCLING.suits(reader) else DOCLING_MODEL
    if isinstance(source, str | os.PathLike):
        source = load_model(source, **{"cache_mb": 0, **load})
    if isinstance(source, Model) and not DOCLING.suits(source):
        raise RequestError(f"{source.name} writes no DocTags, and so gives no layout. Use {DOCLING_MODEL}.")
    if not (isinstance(source, Model) or callable(source)):
        raise RequestError(f"layout is of type {type(source).__name__}. Give a model, its name, or a function.")
    return source


def function_layout(find: FindBlocks) -> Layout:
    def layout(sheet: Sheet) -> tuple[list[Block], bool]:
        with sheet.drawing:
            blocks = list(find(sheet.draw()))
        if not all(isinstance(block, Block) for block in blocks):
            raise RequestError("the layout function gave something other than blocks. Return visum.Block objects.")
        return [_completed(block) for block in blocks], True

    return layout


def _completed(block: Block) -> Block:
    """A layout model gives boxes in floats, and knows no levels."""
    left, top, right, bottom = map(round, block.box or (0, 0, 0, 0))
    level = min(block.level or 2, 6) if block.kind == "heading" else block.level
    return Block(block.kind, block.text, block.box and (left, top, right, bottom), level, block.marker, block.cells)


class Turns:
    """Lets any number of requests use one model, while none uses another: each model's threads want every core."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._model: object = None
        self._users = 0

    @contextmanager
    def of(self, model: object) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._users or self._model is model)
            self._model, self._users = model, self._users + 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()
