"""What to find, whatever the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from visum.errors import RequestError

TASKS = ("detect", "one", "all", "text", "ocr", "gui", "point")


@dataclass(frozen=True)
class Query:
    task: str
    phrases: tuple[str, ...]


def check_query(task: str, phrases: str | Sequence[str]) -> Query:
    """Needs no model."""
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
    return Query(task, tuple(phrase.strip() for phrase in phrases))
