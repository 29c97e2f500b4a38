"""Running a job on one model, several items at a time."""

import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Unpack

from visum.api.model import Model
from visum.api.runner import PARALLEL, READERS, Runner
from visum.batch.footage import Footage, Videos
from visum.batch.job import Line, PageJob, make_job, or_error
from visum.batch.video_inputs import InputsWithVideos
from visum.documents.inputs import Item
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
    choices: Sequence[str] | None = None,
    videos: Videos | None = None,
    segment: float | None = None,
    fps: float | None = None,
    max_frames: int | None = None,
    start: float | None = None,
    end: float | None = None,
    **options: Unpack[Options],
) -> Generator[Line, None, None]:
    """Answer for every picture, page and video in some files, folders and patterns, in the order in which they finish.

    Each result is a dictionary with `file`, `page`, and `text` or `error`. With a locate `task`, `prompt` holds its
    phrases. `choices` and the arguments after it are the flags of `visum batch`. A bad path or option raises here,
    before any work starts. Closing the iterator stops the work.
    """
    footage = Footage(videos, segment, fps, max_frames, start, end)
    job = make_job(prompt, task, system, dpi, options, choices, footage)
    inputs = InputsWithVideos(pages, footage, locates=job.locates)
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        inputs.add(path)
    job.check(model)

    def items() -> Iterator[Item]:
        yield from inputs
        for message in inputs.messages():
            warnings.warn(message, stacklevel=3)

    return answer_items(model, job, items())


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
            found = or_error(item.file, partial(job.answer_item, model, runner, document, item))
        content = {"sha256": item.sha256} if item.sha256 and "text" in found else {}
        times = {"start": item.times[0], "end": item.times[1]} if item.times else {}
        return {"file": item.file, "page": item.page, **times, **found, "path": item.path, **content}

    return runner.map(answer, items)
