"""Grounding: a query as one model is asked it, and the boxes and points in the answer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from visum.engine.options import Options, check_options, with_sampling_defaults
from visum.errors import RequestError
from visum.grounding.convention import Convention
from visum.grounding.finding import Finding
from visum.grounding.locate_anything import LOCATE_ANYTHING
from visum.grounding.query import TASKS, Query, check_query
from visum.media.pixels import Pixels
from visum.media.resample import Size
from visum.preprocessing.plan import plan_within

if TYPE_CHECKING:
    from visum.engine.results import Answer
    from visum.families.base import Family

__all__ = ["TASKS", "Finding", "Findings", "Search", "gives_no_boxes", "read_findings", "task_prompt"]

_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}


class Findings(list[Finding]):
    """What was found in one picture, in the model's order."""

    def __init__(self, findings: Iterable[Finding], size: tuple[int, int], skipped: Iterable[str] = ()) -> None:
        super().__init__(findings)
        self.size = size  # width and height
        self.skipped = list(skipped)  # the parts of the answer that were malformed or cut off
        self.answer: Answer | None = None  # set by `Model.locate`
        self._preview: bytes | None = None

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows."""
        from visum.api.annotation import annotated_preview

        return self._preview and annotated_preview(self._preview, self)


def with_preview(findings: Findings, pixels: Pixels) -> Findings:
    from visum.api.annotation import preview_of

    findings._preview = preview_of(pixels)
    return findings


class Search:
    """What every front end does to locate: ask `prompt` about a picture with `options`, then read the `findings`."""

    def __init__(self, family: "Family", query: Query, options: Mapping[str, Any]) -> None:
        assert family.grounding
        self._family, self._convention = family, family.grounding
        if query.task not in self._convention.prompts:
            raise RequestError(
                f"{family.name} cannot do the task {query.task}. Its tasks are {', '.join(self._convention.prompts)}."
            )
        self.prompt = self._convention.prompt(query)
        self.options = _locating_options(self._convention, query.task, check_options(options))

    def findings(self, answer: "Answer", size: Size) -> Findings:
        """`size` is the upright picture's width and height."""
        budget = with_sampling_defaults(self.options, self._family.generation).get("image_max_tokens")
        view = plan_within(self._family.preprocessing, size, budget).views[0]
        findings = read_findings(answer.text, size, self._convention, view)
        findings.answer = answer
        return findings


def _locating_options(convention: Convention, task: str, given: Options) -> Options:
    options = given.copy()
    if not options.keys() & {"schema", "grammar"} and (grammar := convention.grammar(task)):
        options["grammar"] = grammar
    if options.get("think"):
        raise RequestError("a model locates without thinking. Leave out --think (think).")
    if not convention.specialist:
        options["think"] = False
        if not options.keys() & _SAMPLING:  # a checkpoint's own sampling suits a chat, and adds noise to a coordinate
            options["temperature"] = 0
    return check_options(options)


def gives_no_boxes(name: str, family: str) -> str:
    return f"{name} is a {family} model and gives no boxes. Use one that does, such as Qwen3-VL or LocateAnything."


def task_prompt(task: str, phrases: str | Sequence[str], convention: Convention = LOCATE_ANYTHING) -> str:
    """The text that asks for a task. Needs no model."""
    return convention.prompt(check_query(task, phrases))


def read_findings(
    text: str, size: Size, convention: Convention = LOCATE_ANYTHING, view: Size | None = None
) -> Findings:
    """The shapes in an answer about a picture of this width and height. Any text is accepted."""
    parts = list(convention.read(text, size, view or size))
    return Findings((p for p in parts if isinstance(p, Finding)), size, (p for p in parts if isinstance(p, str)))
