"""Results as a table or as a COCO data set."""

import csv
import json
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any, TextIO

from visum.api.coco import write_coco
from visum.api.grounding import Finding
from visum.batch.job import Job, Line
from visum.documents.disk_set import DiskSet
from visum.engine.parsing import as_schema

_NUMBER = re.compile(r"-[0-9.,]*[0-9]([eE][-+]?[0-9]+)?")
# The full-width signs start a formula in East Asian editions of Excel.
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_OWN_COLUMNS = ("file", "page", "error")
_DIGITS = 20


class InOrder:
    """Lines by file name, with 2 before 10, and then by page. They wait on disk, and can be read many times."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._lines = DiskSet()
        for line in lines:
            name = re.sub("[0-9]+", lambda digits: digits[0].zfill(_DIGITS), line["file"].casefold())
            self._lines.add((name, line["path"], str(line["page"] or 0).zfill(_DIGITS), line))

    def __iter__(self) -> Iterator[Line]:
        return (line for *_, line in self._lines.sorted())


def export_csv(file: TextIO, job: Job, lines: Iterable[Line]) -> None:
    """A row for each line, or for each object that was located. `lines` is read several times."""
    if job.locates:
        names, rows = ["label", "x1", "y1", "x2", "y2", "finish_reason"], _object_rows
    elif job.choices:
        names, rows = list(job.choices), _label_rows
    elif "schema" in job.options:
        names, rows = _schema_fields(job, lines), _field_rows
    else:
        names, rows = ["text", "finish_reason"], _text_rows
    keys = {key for line in lines for key in line}
    times = ["start", "end"] if "start" in keys else []
    verdict = ["best", "coverage"] if job.choices else []
    rated = names if "confidence" in keys else []

    # A field's heading never depends on the files or on the release, so the columns that may be absent give way.
    own = {*_OWN_COLUMNS, *verdict}
    taken = {*own, *names}
    answers = [free_name(name, "answer.", taken) if name in own else name for name in names]
    taken |= set(answers)
    ratings = [*(f"confidence.{name}" for name in rated), *(["lowest_confidence"] if rated else [])]
    headings = ["file", "page", *(free_name(name, "video.", taken) for name in times), *verdict, *answers, "error"]

    file.write("\N{BYTE ORDER MARK}")  # without it, Excel reads the file in the system's code page
    table = csv.writer(file)
    table.writerow(map(_cell, [*headings, *(free_name(name, "answer.", taken) for name in ratings)]))
    for line in lines:
        for row in rows(line) if "text" in line else [{}]:
            cells = [*map(line.get, ["file", "page", *times, *verdict]), *map(row.get, names), line.get("error")]
            table.writerow(map(_cell, [*cells, *(_confidences(line, rated) if rated else ())]))


def free_name(name: str, prefix: str, taken: Container[str]) -> str:
    while name in taken:
        name = prefix + name
    return name


def export_coco(file: TextIO, lines: Iterable[Line], phrases: Iterable[str] = ()) -> None:
    """`lines` is read twice. A page of a document is named as a viewer would open it: scan.pdf#page=2."""
    documents = DiskSet()
    for line in lines:
        if (line["page"] or 1) > 1:
            documents.add(line["path"])

    def picture(line: Line) -> tuple[str, tuple[int, int], list[Finding]]:
        paged = line["path"] in documents or line["file"].lower().endswith(".pdf")
        name = f"{line['file']}#page={line['page']}" if paged else line["file"]
        findings = [Finding(found["label"], found.get("box"), found.get("point")) for found in line["objects"]]
        return name, (line["width"], line["height"]), findings

    write_coco(file, (picture(line) for line in lines if "text" in line), map(str.strip, phrases))


def _text_rows(line: Line) -> Iterator[dict[str, Any]]:
    yield line


def _object_rows(line: Line) -> Iterator[dict[str, Any]]:
    """A picture in which nothing was found keeps a row."""
    for found in line["objects"] or [{}]:
        place = zip(("x1", "y1", "x2", "y2"), found.get("box") or found.get("point", ()), strict=False)
        yield {"label": found.get("label"), **dict(place), "finish_reason": line["finish_reason"]}


def _label_rows(line: Line) -> Iterator[dict[str, Any]]:
    yield line["probabilities"]


def _field_rows(line: Line) -> Iterator[dict[str, Any]]:
    answer = json.loads(line["text"])
    yield answer if isinstance(answer, dict) else {"answer": answer}


def _schema_fields(job: Job, lines: Iterable[Line]) -> list[str]:
    """The schema's properties, then any others that the answers have, as they may through $ref or anyOf."""
    names = dict.fromkeys(as_schema(job.options["schema"]).get("properties", ()))
    for line in lines:
        if "text" in line:
            names |= dict.fromkeys(next(_field_rows(line)))
    return list(names)


def _confidences(line: Line, fields: list[str]) -> list[float | None]:
    """That of each field's least certain value, and then the row's."""
    lowest: dict[str, float] = {}
    known, is_object = set(fields), line.get("text", "").lstrip().startswith("{")
    for path, confidence in line.get("confidence", {}).items():
        # `items[0].price` belongs to `items`, and `[0]` to an answer that is no object.
        starts = (path[: step.start()] for step in reversed(list(re.finditer(r"[.[]|\Z", path))))
        field = next(filter(known.__contains__, starts), "") if is_object else "answer"
        lowest[field] = min(confidence, lowest.get(field, confidence))
    return [*map(lowest.get, fields), min(lowest.values(), default=None)]


def _cell(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
