"""Grounding: the prompt for each task, and the boxes and points in an answer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from visum.errors import RequestError

if TYPE_CHECKING:
    from visum.engine.results import Answer

# The sentences that LocateAnything was trained on, "matches" and "match" included.
TASKS = {
    "detect": "Locate all the instances that matches the following description: {}.",
    "one": "Locate a single instance that matches the following description: {}.",
    "all": "Locate all the instances that match the following description: {}.",
    "text": "Please locate the text referred as {}.",
    "ocr": "Detect all the text in box format.",
    "gui": "Locate the region that matches the following description: {}.",
    "point": "Point to: {}.",
}
_SCALE = 1000  # a coordinate token counts thousandths of a side
# A label that lacks its </ref> ends where the next label or shape begins, so no text is scanned twice.
_LABEL_OR_SHAPE = re.compile(
    r"<ref>(?P<label>.*?)(?:</ref>|(?=<ref>|<box>(?:<[0-9]|[Nn]one)|\Z))"
    r"|<box>(?:(?P<coordinates>(?:(?:<(?:1000|[0-9]{1,3})>){2}){1,2})|[Nn]one)</box>",
    re.DOTALL,
)


@dataclass(frozen=True)
class Finding:
    """A box or a point, in pixels from the top left of the upright picture."""

    label: str  # empty if the model gave none
    box: tuple[float, float, float, float] | None = None  # left, top, right, bottom
    point: tuple[float, float] | None = None

    def as_json(self) -> dict[str, Any]:
        if self.box:
            return {"label": self.label, "box": list(self.box)}
        return {"label": self.label, "point": list(self.point or ())}


class Findings(list[Finding]):
    """What was found in one picture, in the model's order."""

    def __init__(self, findings: Iterable[Finding], size: tuple[int, int], skipped: Iterable[str] = ()) -> None:
        super().__init__(findings)
        self.size = size  # width and height
        self.skipped = list(skipped)  # the parts of the answer that were malformed or cut off
        self.answer: Answer | None = None  # set by `Model.locate`


def task_prompt(task: str, phrases: str | Sequence[str]) -> str:
    """The text that asks for a task. Needs no model."""
    if not isinstance(task, str) or task not in TASKS:
        raise RequestError(f"there is no task {task!r}. The tasks are {', '.join(TASKS)}.")
    phrases = [phrases] if isinstance(phrases, str) else phrases
    if not isinstance(phrases, list | tuple) or not all(isinstance(phrase, str) for phrase in phrases):
        raise RequestError("phrases must be a string or a list of strings.")
    if task == "ocr":
        if phrases:
            raise RequestError("the task ocr reads all the text and takes no phrase. To find one, use the task text.")
    elif not phrases:
        raise RequestError(f"the task {task} needs a phrase. Say what to find.")
    elif task != "detect" and len(phrases) > 1:
        raise RequestError(
            f"the task {task} takes one phrase, not {len(phrases)}. Put quotes around a phrase of several words, "
            "or use the task detect for several things."
        )
    if not all(phrase.strip() for phrase in phrases):
        raise RequestError("a phrase is empty. Say what to find.")
    return TASKS[task].format("</c>".join(phrase.strip() for phrase in phrases))


def read_findings(text: str, size: tuple[int, int]) -> Findings:
    """The shapes in an answer about a picture of this width and height. Any text is accepted."""
    findings = Findings((), size)
    label, unused_label, end = "", "", 0

    def skip(stretch: str) -> None:
        findings.skipped += filter(None, map(str.strip, re.split("(?=<box>)", stretch)))

    for match in _LABEL_OR_SHAPE.finditer(text):
        # A label is reported, with whatever follows it, only if no shape comes before the next label.
        if match["label"] is None:
            skip(text[end : match.start()])
            unused_label = ""
            if match["coordinates"]:
                findings.append(_shape(label, match["coordinates"], size))
        else:
            skip(unused_label + text[end : match.start()])
            label, unused_label = match["label"].strip(), match[0]
        end = match.end()
    skip(unused_label + text[end:])
    return findings


def _shape(label: str, coordinates: str, size: tuple[int, int]) -> Finding:
    values = [int(value) * size[index % 2] / _SCALE for index, value in enumerate(coordinates[1:-1].split("><"))]
    if len(values) == 2:
        return Finding(label, point=(values[0], values[1]))
    xs, ys = values[::2], values[1::2]  # swapped corners still name one rectangle
    return Finding(label, box=(min(xs), min(ys), max(xs), max(ys)))
