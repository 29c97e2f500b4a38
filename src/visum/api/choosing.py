"""`Model.choose`: a probability for each label."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from visum.api.handle import Handle, Progress
from visum.engine.caches import Caches
from visum.engine.engine_thread import EngineThread
from visum.engine.labels import Labels, check_labels
from visum.engine.messages import Media, Prompt
from visum.engine.options import SPEED_OPTIONS, Options, check_options
from visum.engine.results import Choice
from visum.engine.scoring import Scoring
from visum.errors import ContextError, RequestError

if TYPE_CHECKING:
    from visum.api.model import Model

CHOOSING_OPTIONS = ("image_max_tokens", "template_arguments", "think", *SPEED_OPTIONS)


class Choosing(Handle[Scoring]):
    """A choice that is being worked out. `close()` stops it, from any thread."""

    def __init__(
        self, engine: EngineThread, request: Scoring, progress: Progress | None, summarise: Callable[[], Choice]
    ) -> None:
        super().__init__(engine, request, progress)
        self._summarise = summarise

    def result(self) -> Choice:
        request = self._request  # not `self`, which the engine's thread must not keep alive
        self._wait(lambda: request.done)
        if request.error:
            raise request.error
        if not request.finished:
            raise RequestError("the choice was stopped before its end. Ask again.")
        return self._summarise()


def check_choosing_options(given: Mapping[str, Any]) -> Options:
    """Needs no model."""
    options = check_options(given)
    if others := [name for name in options if name not in CHOOSING_OPTIONS]:
        raise RequestError(f"choosing among labels writes no answer, so {others[0]} has no meaning. Leave it out.")
    if options.get("think"):
        raise RequestError("labels are scored straight after the prompt, with no reasoning. Leave out --think (think).")
    return options


def start_choosing(
    model: "Model",
    prompt: Prompt,
    images: Sequence[Media] = (),
    *,
    choices: Iterable[str],
    system: str | None = None,
    raw: bool = False,
    progress: Progress | None = None,
    **given: Any,
) -> Choosing:
    """For front ends, as `Model.stream` is to `ask`: bad input raises here, before any work starts."""
    started, family = time.perf_counter(), model._family
    options = check_choosing_options(given)
    labels = Labels(check_labels(choices), family, model._decoder.vocabulary)
    if family.reasoning_markers:
        options["think"] = False
    caches = model._caches if options.get("cache_prompt", True) else Caches(0)
    prepared, prompt_ids, thinking = model._prepare(prompt, images, system, raw, options, caches)
    if len(prompt_ids) + labels.longest > model.context:
        raise ContextError(len(prompt_ids) + labels.longest, model.context)
    request = Scoring(prepared, labels.root, caches, thinking.transient_tokens)
    seconds = {"load": model._load_seconds, "preprocess": time.perf_counter() - started}

    def summarise() -> Choice:
        probabilities, coverage = labels.shares()
        return Choice(
            best=max(probabilities, key=probabilities.__getitem__),
            probabilities=probabilities,
            coverage=coverage,
            prompt_ids=prompt_ids,
            image_tokens=sum(run.count for run in prepared.runs),
            cached_tokens=request.cached_tokens,
            timings=request.timings(seconds),
        )

    return Choosing(model._engine, request, progress, summarise)
