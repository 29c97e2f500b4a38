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
from visum.batch.export import free_name
from visum.batch.footage import Footage, Videos
from visum.batch.job import Line, make_job, or_error
from visum.documents.inputs import choose_pages
from visum.engine.options import Options
from visum.errors import ImageError, RequestError
from visum.media.images import read_image
from visum.media.pages import DEFAULT_DPI, Document, parse_pages

_JSON_KEYS = ("objects", "probabilities", "confidence")


class Answerer:
    """A callable class for `Dataset.map_batches`, which loads the model once in each actor.

    `column` holds paths, the bytes of files, or arrays of pixels. `load` holds further arguments of `visum.load`.
    The other arguments are those of `answer_files`. Each row comes back once for each of its pages or stretches, with
    the columns `page`, `text`, `finish_reason` and `error`, and the job's others, which docs/batch.md lists.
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
        choices: Sequence[str] | None = None,
        videos: Videos | None = None,
        segment: float | None = None,
        fps: float | None = None,
        max_frames: int | None = None,
        start: float | None = None,
        end: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        footage = Footage(videos, segment, fps, max_frames, start, end)
        self._job = make_job(prompt, task, system, dpi, options, choices, footage)
        self._column = column
        self._pages = None if pages is None else parse_pages(pages)
        settings: dict[str, Any] = {"threads": _actor_cpus(), "cache_mb": 0, "parallel": PARALLEL, **(load or {})}
        self._model, self._parallel = load_model(model, **settings), settings["parallel"]
        self._job.check(self._model)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        if self._column not in batch:
            raise RequestError(f"there is no column {self._column!r}. Set column to one of {', '.join(batch)}.")
        added = self._added_columns(batch)
        if taken := [name for name in added if name in batch]:
            raise RequestError(f"the data set has a column {taken[0]!r}, which the results would replace. Rename it.")
        lines = sorted(self._answer(batch[self._column]), key=lambda line: (line["row"], line["page"] or 0))
        for line in lines:
            line |= {key: json.dumps(line[key]) for key in _JSON_KEYS if key in line}
        rows = [line["row"] for line in lines]
        columns = {name: np.asarray(values)[rows] for name, values in batch.items()}
        return columns | {name: np.array([line.get(key) for line in lines], object) for name, key in added.items()}

    def _added_columns(self, batch: Mapping[str, Any]) -> dict[str, str]:
        """Each one's name, and its key in a line. They are the same for every batch, as Ray needs."""
        job, keys = self._job, ["page", "text", "finish_reason", "error"]
        keys += ["objects"] if job.locates else ["probabilities", "coverage"] if job.choices else []
        keys += ["start", "end"] if job.footage.segment else []
        # A data set with a column of this name worked before there were confidences, and must go on working.
        confidence = {free_name("confidence", "answer.", batch): "confidence"} if "schema" in job.options else {}
        return {key: key for key in keys} | confidence

    def _answer(self, sources: Sequence[Any]) -> Iterator[Line]:
        runner = Runner(self._parallel)
        open_document = lru_cache(2)(lambda row: Document(sources[row]))

        def ask(line: Line) -> Line:
            job, source = self._job, sources[line["row"]]
            if isinstance(source, np.ndarray):
                return job.answer(self._model, runner, partial(read_image, source))
            if "start" in line:
                return job.answer_video(self._model, runner, job.footage.video(source, (line["start"], line["end"])))
            return job.answer_page(self._model, runner, partial(open_document, line["row"]), line["page"])

        def answer(line: Line) -> Line:
            return line if "error" in line else line | or_error("the picture", partial(ask, line))

        return runner.map(answer, self._items_of(sources))

    def _items_of(self, sources: Sequence[Any]) -> Iterator[Line]:
        for row, source in enumerate(sources):
            try:
                yield from ({"row": row, **place} for place in self._places_in(source))
            except (ImageError, RequestError) as error:
                yield {"row": row, "page": None, "error": str(error)}

    def _places_in(self, source: Any) -> Iterator[Line]:
        if self._job.footage.is_video(source):
            stretches = enumerate(self._job.footage.stretches(source), 1)
            return ({"page": number, "start": start, "end": end} for number, (start, end) in stretches)
        return (
            {"page": page} for page in ([1] if isinstance(source, np.ndarray) else choose_pages(source, self._pages))
        )


def _actor_cpus() -> int | None:
    """The CPUs that Ray gave this process; None outside a Ray actor."""
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id()):
        return None
    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
