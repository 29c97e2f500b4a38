"""A job as a step in someone's own Ray Data pipeline."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from visum.api.loading import load as load_model
from visum.api.runner import PARALLEL, Runner
from visum.batch.job import Line, make_job, or_error
from visum.documents.inputs import choose_pages
from visum.engine.options import Options
from visum.errors import ImageError, RequestError
from visum.media.images import read_image
from visum.media.pages import DEFAULT_DPI, Document, parse_pages


class Answerer:
    """A callable class for `Dataset.map_batches`, which loads the model once in each actor.

    `column` holds paths, the bytes of files, or arrays of pixels. `load` holds further arguments of `visum.load`.
    The other arguments are those of `answer_files`. Each row comes back once for each of its pages, with the
    columns `page`, `text`, `finish_reason` and `error` and, for a locate task, `objects` as JSON.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        prompt: str | Sequence[str] = (),
        *,
        column: str = "path",
        load: Mapping[str, Any] | None = None,
        task: str | None = None,
        system: str | None = None,
        pages: str | None = None,
        dpi: float = DEFAULT_DPI,
        **options: Unpack[Options],
    ) -> None:
        self._job = make_job(prompt, task, system, dpi, options)
        self._column = column
        self._pages = None if pages is None else parse_pages(pages)
        settings: dict[str, Any] = {"threads": _actor_cpus(), "cache_mb": 0, "parallel": PARALLEL, **(load or {})}
        self._model, self._parallel = load_model(model, **settings), settings["parallel"]
        self._job.check(self._model)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        if self._column not in batch:
            raise RequestError(f"there is no column {self._column!r}. Set column to one of {', '.join(batch)}.")
        added = ["page", "text", "finish_reason", "error", *(["objects"] if self._job.locates else [])]
        if taken := [name for name in added if name in batch]:
            raise RequestError(f"the data set has a column {taken[0]!r}, which the results would replace. Rename it.")
        lines = sorted(self._answer(batch[self._column]), key=lambda line: (line["row"], line["page"] or 0))
        for line in lines:
            line["objects"] = json.dumps(line["objects"]) if "objects" in line else None
        rows = [line["row"] for line in lines]
        columns = {name: np.asarray(values)[rows] for name, values in batch.items()}
        return columns | {name: np.array([line.get(name) for line in lines], object) for name in added}

    def _answer(self, sources: Sequence[Any]) -> Iterator[Line]:
        runner = Runner(self._parallel)
        open_document = lru_cache(2)(lambda row: Document(sources[row]))

        def answer_page(row: int, page: int) -> Line:
            if isinstance(sources[row], np.ndarray):
                return self._job.answer(self._model, runner, partial(read_image, sources[row]))
            return self._job.answer_page(self._model, runner, partial(open_document, row), page)

        def answer(line: Line) -> Line:
            if "error" in line:
                return line
            return line | or_error("the picture", partial(answer_page, line["row"], line["page"]))

        return runner.map(answer, self._pages_of(sources))

    def _pages_of(self, sources: Sequence[Any]) -> Iterator[Line]:
        for row, source in enumerate(sources):
            try:
                pages = [1] if isinstance(source, np.ndarray) else choose_pages(source, self._pages)
            except (ImageError, RequestError) as error:
                yield {"row": row, "page": None, "error": str(error)}
            else:
                yield from ({"row": row, "page": page} for page in pages)


def _actor_cpus() -> int | None:
    """The CPUs that Ray gave this process; None outside a Ray actor."""
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id()):
        return None
    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
