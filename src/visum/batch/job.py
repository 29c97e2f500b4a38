"""What is asked about each picture, and the line of results that an answer becomes."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from visum.api.grounding import task_prompt
from visum.api.model import Model, plan_search
from visum.api.runner import Runner
from visum.api.stream import Stream
from visum.documents.drafts import ReadLayers, page_draft
from visum.engine.options import Options, check_options, with_draft
from visum.engine.results import Answer
from visum.errors import ContextError, Error, RequestError
from visum.grounding.query import Query, check_query
from visum.media.pages import DEFAULT_DPI, Document, check_dpi
from visum.media.pixels import Pixels

Line: TypeAlias = dict[str, Any]  # one line of a results file; docs/batch.md lists the keys

_BLANK_PICTURE = np.zeros((64, 64, 3), np.uint8)


class PageJob(Protocol):
    """What the runner, on one machine or on Ray, does with each picture or page."""

    def settings(self) -> dict[str, Any]:
        """All that decides its answers, apart from the model."""

    def check(self, model: Model) -> None:
        """Raise, once, what would otherwise fail every item. It is called before any item, where the model is."""

    def answer_page(self, model: Model, runner: Runner, open_document: Callable[[], Document], page: int) -> Line: ...


@dataclass(frozen=True)
class Job:
    """Checks itself as far as it can without a model."""

    prompt: Sequence[str | None]  # texts, with None in the picture's place
    options: Options = field(default_factory=Options)
    system: str | None = None
    raw: bool = False
    query: Query | None = None  # for a locate task, which each model is asked in its own words
    dpi: float = DEFAULT_DPI

    def __post_init__(self) -> None:
        check_dpi(self.dpi)
        if self.constrained:
            from visum.engine.constraints import compile_grammar

            compile_grammar(self.options)
        if self.locates and (self.constrained or self.system is not None):
            raise RequestError("a locate task takes no schema, grammar or system message. Leave it out.")

    @property
    def locates(self) -> bool:
        return self.query is not None

    @property
    def constrained(self) -> bool:
        return "schema" in self.options or "grammar" in self.options

    def settings(self) -> dict[str, Any]:
        asked = {"prompt": list(self.prompt), "system": self.system, "raw": self.raw, "locate": self.locates}
        return {**asked, "dpi": float(self.dpi), **self.options}

    def check(self, model: Model) -> None:
        with suppress(ContextError):  # a picture of another shape may need fewer tokens
            self._start(model, _BLANK_PICTURE).close()

    def answer_page(self, model: Model, runner: Runner, open_document: Callable[[], Document], page: int) -> Line:
        return self.answer(
            model, runner, lambda: open_document().render(page, self.dpi), lambda: [open_document().words(page)]
        )

    def answer(self, model: Model, runner: Runner, read: Callable[[], Pixels], text_layers: ReadLayers = list) -> Line:
        sizes = []

        def start() -> Stream:
            pixels = read()
            sizes.append((pixels.shape[1], pixels.shape[0]))
            return self._start(model, pixels, text_layers)

        return self._line(model, runner.answer(start), sizes[0])

    def _start(self, model: Model, pixels: Pixels, text_layers: ReadLayers = list) -> Stream:
        if self.query:
            search = plan_search(model, self.query, self.options)
            return model.stream(search.prompt, [pixels], **search.options)
        parts = [pixels if part is None else part for part in self.prompt]
        options = with_draft(self.options, page_draft(self.options, text_layers))
        return model.stream(parts, system=self.system, raw=self.raw, **options)

    def _line(self, model: Model, answer: Answer, size: tuple[int, int]) -> Line:
        """The keys that hold the answer about a picture of this width and height."""
        text = answer.text.removeprefix(" ")  # many models put one before their first word
        if cause := self._cut_short(answer):
            return {"error": f"the answer is incomplete: {cause}", "partial": text}
        line: Line = {"text": text, "finish_reason": answer.finish_reason}
        if answer.reasoning:
            line["reasoning"] = answer.reasoning
        if self.query:
            findings = plan_search(model, self.query, self.options).findings(answer, size)
            line |= {"width": size[0], "height": size[1], "objects": [finding.as_json() for finding in findings]}
            if findings.skipped:
                line["skipped"] = findings.skipped
        return line

    def _cut_short(self, answer: Answer) -> str | None:
        if self.constrained and answer.finish_reason == "length":
            count = len(answer.output_ids)
            remedy = "Raise -n." if count == self.options.get("max_tokens") else "Raise -c, with another output file."
            return f"it reached the limit of {count} tokens. {remedy}"
        if self.constrained and answer.finish_reason == "loop":
            return "the model repeated itself. Bound the answer, as maxLength and maxItems do in a schema."
        if "schema" in self.options:
            try:
                json.loads(answer.text)
            except ValueError:
                return "it is not whole JSON. Leave out any stop string."
        return None


def or_error(name: str, answer: Callable[[], Line]) -> Line:
    """A fault of one picture or page is its own line's, and the job goes on."""
    try:
        return answer()
    except Error as error:
        return {"error": str(error)}
    except MemoryError:
        return {"error": f"{name} does not fit in memory. Use a smaller picture or a lower dpi."}


def make_job(prompt: str | Sequence[str], task: str | None, system: str | None, dpi: float, options: Options) -> Job:
    """From the arguments of the public functions. With a task, `prompt` holds its phrases."""
    if task is not None:
        # Results files of version 1 record a query as LocateAnything's sentence, so that names it for every model.
        recorded = None, task_prompt(task, prompt)
        return Job(recorded, check_options(options), system, query=check_query(task, prompt), dpi=dpi)
    if not isinstance(prompt, str):
        raise RequestError("the prompt must be a string. Give one, or a locate task.")
    return Job((None, prompt), check_options(options), system, dpi=dpi)
