"""Running a job on one model, several items at a time."""

import os
from collections.abc import Generator, Iterable, Sequence
from functools import lru_cache, partial
from typing import Unpack

from visum.api.model import Model
from visum.api.runner import PARALLEL, READERS, Runner
from visum.batch.job import Line, PageJob, make_job, or_error
from visum.documents.inputs import Inputs, Item
from visum.engine.options import Options
from visum.media.pages import DEFAULT_DPI, Document


def answer_files(
    model: Model,
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    prompt: str | Sequence[str] = (),
    *,
    task: str | None = None,
    system: str | None = None,
    pages: str | None = None,
    dpi: float = DEFAULT_DPI,
    **options: Unpack[Options],
) -> Generator[Line, None, None]:
    """Answer for every picture and page in some files, folders and patterns, in the order in which they finish.

    Each result is a dictionary with `file`, `page`, and `text` or `error`. With a locate `task`, `prompt` holds its
    phrases. A bad path or option raises here, before any work starts. Closing the iterator stops the work.
    """
    job = make_job(prompt, task, system, dpi, options)
    inputs = Inputs(pages)
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        inputs.add(path)
    job.check(model)
    return answer_items(model, job, inputs)


def answer_items(
    model: Model, job: PageJob, items: Iterable[Item], parallel: int = PARALLEL
) -> Generator[Line, None, None]:
    # A document stays open from page to page: finding a TIFF's pages takes a pass over all of them.
    open_document = lru_cache(READERS)(Document)
    runner = Runner(parallel)

    def answer(item: Item) -> Line:
        found: Line = {"error": item.error}
        if item.page is not None:
            document = partial(open_document, item.path, item.file)
            found = or_error(item.file, partial(job.answer_page, model, runner, document, item.page))
        content = {"sha256": item.sha256} if item.sha256 and "text" in found else {}
        return {"file": item.file, "page": item.page, **found, "path": item.path, **content}

    return runner.map(answer, items)
