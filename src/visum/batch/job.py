"""What is asked about each picture, and the line of results that an answer becomes."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from visum.api.choosing import Choosing, check_choosing_options, start_choosing
from visum.api.grounding import task_prompt
from visum.api.model import Model, plan_search
from visum.api.runner import Runner
from visum.api.stream import Stream
from visum.batch.footage import Footage
from visum.documents.drafts import ReadLayers, page_draft
from visum.documents.inputs import Item
from visum.engine.labels import check_labels
from visum.engine.options import Options, check_options, with_draft
from visum.engine.results import Answer, Choice
from visum.errors import ContextError, Error, RequestError
from visum.grounding.query import Query, check_query
from visum.media.pages import DEFAULT_DPI, Document, check_dpi
from visum.media.pixels import Pixels
from visum.media.video import Video

Line: TypeAlias = dict[str, Any]  # one line of a results file; docs/batch.md lists the keys
Shown: TypeAlias = Pixels | Video

_BLANK_PICTURE = np.zeros((64, 64, 3), np.uint8)


class PageJob(Protocol):
    """What the runner, on one machine or on Ray, does with each item."""

    def settings(self) -> dict[str, Any]:
        """All that decides its answers, apart from the model."""

    def check(self, model: Model) -> None:
        """Raise, once, what would otherwise fail every item. It is called before any item, where the model is."""

    def answer_item(self, model: Model, runner: Runner, open_document: Callable[[], Document], item: Item) -> Line:
        """The keys that hold the answer about an item that has a `page`."""


@dataclass(frozen=True)
class Job:
    """Checks itself as far as it can without a model."""

    prompt: Sequence[str | None]  # texts, with None in the picture's place
    options: Options = field(default_factory=Options)
    system: str | None = None
    raw: bool = False
    query: Query | None = None  # for a locate task, which each model is asked in its own words
    dpi: float = DEFAULT_DPI
    choices: Sequence[str] | None = None  # labels to score, in place of writing an answer
    footage: Footage = field(default_factory=Footage)

    def __post_init__(self) -> None:
        check_dpi(self.dpi)
        if self.choices is not None:
            check_labels(self.choices)
            check_choosing_options(self.options)
        if self.options.get("tools"):
            raise RequestError("a batch job runs no tools. For answers in JSON, give a schema.")
        if self.constrained:
            from visum.engine.constraints import compile_grammar

            compile_grammar(self.options)
        if self.locates and (self.constrained or self.system is not None):
            raise RequestError("a locate task takes no schema, grammar or system message. Leave it out.")
        if self.locates and (self.choices or self.footage.asked_for):
            raise RequestError("a locate task finds things in pictures, so it takes no choices and no video settings.")

    @property
    def locates(self) -> bool:
        return self.query is not None

    @property
    def constrained(self) -> bool:
        return "schema" in self.options or "grammar" in self.options

    def settings(self) -> dict[str, Any]:
        asked = {"prompt": list(self.prompt), "system": self.system, "raw": self.raw, "locate": self.locates}
        return {**asked, "choices": self.choices, "dpi": float(self.dpi), **self.footage.settings(), **self.options}

    def check(self, model: Model) -> None:
        with suppress(ContextError):  # a picture of another shape may need fewer tokens
            start = self._start_search if self.query else self._start_choosing if self.choices else self._start
            start(model, _BLANK_PICTURE).close()

    def answer_item(self, model: Model, runner: Runner, open_document: Callable[[], Document], item: Item) -> Line:
        if item.times:
            return self.answer_video(model, runner, self.footage.video(item.path, item.times))
        assert item.page
        return self.answer_page(model, runner, open_document, item.page)

    def answer_page(self, model: Model, runner: Runner, open_document: Callable[[], Document], page: int) -> Line:
        return self.answer(
            model, runner, lambda: open_document().render(page, self.dpi), lambda: [open_document().words(page)]
        )

    def answer_video(self, model: Model, runner: Runner, video: Video) -> Line:
        if self.locates:
            raise RequestError("a locate task takes only pictures. Save the video's frames, and give those.")
        return self._ask(model, runner, lambda: video)

    def answer(self, model: Model, runner: Runner, read: Callable[[], Pixels], text_layers: ReadLayers = list) -> Line:
        if self.query:
            return self._locate(model, runner, self.query, read)
        return self._ask(model, runner, read, text_layers)

    def _ask(self, model: Model, runner: Runner, read: Callable[[], Shown], text_layers: ReadLayers = list) -> Line:
        if self.choices:
            return _choice_line(runner.answer(lambda: self._start_choosing(model, read())))
        return self._line(runner.answer(lambda: self._start(model, read(), text_layers)))

    def _locate(self, model: Model, runner: Runner, query: Query, read: Callable[[], Pixels]) -> Line:
        sizes = []

        def start() -> Stream:
            pixels = read()
            sizes.append((pixels.shape[1], pixels.shape[0]))
            return self._start_search(model, pixels)

        answer, (width, height) = runner.answer(start), sizes[0]
        findings = plan_search(model, query, self.options).findings(answer, (width, height))
        found = {"width": width, "height": height, "objects": [finding.as_json() for finding in findings]}
        return self._line(answer) | found | ({"skipped": findings.skipped} if findings.skipped else {})

    def _parts(self, shown: Shown) -> list[str | Shown]:
        return [shown if part is None else part for part in self.prompt]

    def _start_choosing(self, model: Model, shown: Shown) -> Choosing:
        assert self.choices
        asked: dict[str, Any] = {"choices": self.choices, "system": self.system, "raw": self.raw, **self.options}
        return start_choosing(model, self._parts(shown), **asked)

    def _start_search(self, model: Model, pixels: Pixels) -> Stream:
        assert self.query
        search = plan_search(model, self.query, self.options)
        return model.stream(search.prompt, [pixels], **search.options)

    def _start(self, model: Model, shown: Shown, text_layers: ReadLayers = list) -> Stream:
        options = with_draft(self.options, page_draft(self.options, text_layers))
        return model.stream(self._parts(shown), system=self.system, raw=self.raw, **options)

    def _line(self, answer: Answer) -> Line:
        text = answer.text.removeprefix(" ")  # many models put one before their first word
        if cause := self._cut_short(answer):
            return {"error": f"the answer is incomplete: {cause}", "partial": text}
        line: Line = {"text": text, "finish_reason": answer.finish_reason}
        if answer.reasoning:
            line["reasoning"] = answer.reasoning
        if "schema" in self.options:
            line["confidence"] = answer.confidence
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


def _choice_line(choice: Choice) -> Line:
    return {
        "text": choice.best,
        "best": choice.best,
        "probabilities": choice.probabilities,
        "coverage": choice.coverage,
    }


def or_error(name: str, answer: Callable[[], Line]) -> Line:
    """A fault of one picture or page is its own line's, and the job goes on."""
    try:
        return answer()
    except Error as error:
        return {"error": str(error)}
    except MemoryError:
        return {"error": f"{name} does not fit in memory. Use a smaller picture or a lower dpi."}


def make_job(
    prompt: str | Sequence[str],
    task: str | None,
    system: str | None,
    dpi: float,
    options: Options,
    choices: Sequence[str] | None = None,
    footage: Footage | None = None,
) -> Job:
    """From the arguments of the public functions. With a task, `prompt` holds its phrases."""
    query = None
    if task is not None:
        # Results files of version 1 record a query as LocateAnything's sentence, so that names it for every model.
        prompt, query = task_prompt(task, prompt), check_query(task, prompt)
    if not isinstance(prompt, str):
        raise RequestError("the prompt must be a string. Give one, or a locate task.")
    labels = None if choices is None else check_labels(choices)
    return Job((None, prompt), check_options(options), system, False, query, dpi, labels, footage or Footage())
