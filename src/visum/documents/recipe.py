"""What a recipe is, and reading a whole page in one request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Protocol

import numpy as np

from visum.documents.blocks import Content
from visum.documents.dialects import from_markdown
from visum.documents.drafts import PageDraft
from visum.documents.sheet import Question, Sheet, fit
from visum.engine.options import Options
from visum.errors import RequestError
from visum.media.pixels import Pixels

DOCLING_CORE = "docling_core.types.doc"


class Traits(Protocol):
    """What a model is."""

    name: str
    family: str

    def has_token(self, text: str) -> bool: ...


@dataclass(frozen=True)
class Recipe:
    name: str
    prompt: Sequence[str | None]  # texts, with None in the picture's place
    suits: Callable[[Traits], bool]
    parse: Callable[[str, tuple[int, int]], Content] = from_markdown
    system: str | None = None
    dpi: float = 144
    long_side: int | None = None  # a larger picture is scaled down to this many pixels
    options: Options = field(default_factory=Options)
    retries: Sequence[Options] = ({"temperature": 0.3}, {"temperature": 0.6})  # what each further attempt changes
    needs: str | None = None  # a module of the `documents` extra
    opening: str = ""  # what its answers usually begin with, as a draft

    def read(self, sheet: Sheet) -> Content:
        return self.parse(sheet.ask(self.question(sheet)).text, sheet.size)

    def question(self, sheet: Sheet, quarter_turns: int = 0) -> Question:
        """About the whole page, turned anticlockwise."""

        def prompt() -> list[str | Pixels]:
            page = np.ascontiguousarray(np.rot90(fit(sheet.draw(), self.long_side), quarter_turns))
            return [page if part is None else part for part in self.prompt]

        return Question((self.name, quarter_turns), prompt, self.system, PageDraft([sheet.words], self.opening))

    def check(self) -> None:
        try:
            if self.needs:
                import_module(self.needs)
        except ImportError as error:
            raise RequestError(
                f"the {self.name} recipe cannot be used ({error}). "
                "Install visum with its documents extra: pip install '.[documents]'"
            ) from error
