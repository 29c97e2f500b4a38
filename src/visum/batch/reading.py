"""Reading documents as a batch job, whose results are a journal of the finished pages."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import visum
from visum.api.model import Model
from visum.api.reading import Reading
from visum.api.runner import Runner
from visum.batch.job import Line
from visum.batch.results import Results
from visum.batch.storage import writing
from visum.documents.disk_set import DiskMap
from visum.documents.inputs import Item
from visum.documents.pages import Page, page_from_json
from visum.errors import RequestError
from visum.media.pages import Document


@dataclass
class ReadJob:
    reading: Reading
    layout_fingerprint: str | None = None

    def settings(self) -> dict[str, Any]:
        # Recipes, and what a line holds of a page, may change from one release to the next.
        chosen = {"recipe": self.reading.recipe, "dpi": self.reading.dpi, "layout": self.layout_fingerprint}
        return {"reader": visum.__version__, **chosen, **self.reading.options}

    def check(self, model: Model) -> None:
        self._reader = self.reading.begin(model)

    def answer_item(self, model: Model, runner: Runner, open_document: Callable[[], Document], item: Item) -> Line:
        assert item.page
        reader = self._reader(runner)
        read = reader.read(open_document, item.page)
        return read.as_json() | {"written": read._written, "dpi": reader.dpi, "dpi_given": self.reading.dpi is not None}


@contextmanager
def open_journal(folder: Path, key: object, note: Callable[[str], None], *, keep: bool) -> Iterator[Results]:
    """Each `key` has its own. Unless it is to be kept, it is removed once the job has ended by itself."""
    name = f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.jsonl"
    with ExitStack() as resources:
        try:
            with writing(folder):
                folder.mkdir(0o777 if keep else 0o700, parents=True, exist_ok=True)
            results = resources.enter_context(Results(folder / name))
        except RequestError:  # the same job is running twice, or the place is read-only
            note(f"warning: {folder / name} cannot be used, so this job cannot be resumed if it is stopped.")
            results = resources.enter_context(
                Results(Path(resources.enter_context(tempfile.TemporaryDirectory()), name))
            )
        yield results
        for path in () if keep else (results.path, results.record_path, results.lock_path):
            with suppress(OSError):
                path.unlink()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "visum", "read")  # noqa: PTH111


class Finished:
    """The pages of a job, from its journal or as they arrive in any order. They wait on disk."""

    def __init__(self, journal: Results, arriving: Iterator[Line], arrived: Callable[[Line], None]) -> None:
        self._journal, self._arriving, self._arrived = journal, arriving, arrived
        self._lines = DiskMap()
        for line in journal:
            self._lines.add((line["path"], line["page"]), line)

    def line(self, item: Item) -> Line:
        """Waits for it."""
        while (item.path, item.page) not in self._lines:
            self._take(next(self._arriving))
        return dict(self._lines.get((item.path, item.page)))

    def drain(self) -> None:
        """Lets the runner, or Ray, shut down."""
        for line in self._arriving:
            self._take(line)

    def _take(self, line: Line) -> None:
        self._journal.write(line)
        self._lines.add((line["path"], line["page"]), line)
        self._arrived(line)


def page_of(item: Item, line: Mapping[str, Any]) -> Page:
    if "error" in line:
        return Page(item.file, item.page or 1, problem=line["error"])
    return page_from_json(item.file, line)
