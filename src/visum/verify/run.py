"""A whole verification: check the request, trace the reference, free it, then trace visum and compare."""

import gc
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from visum.api.loading import MOST_THREADS
from visum.api.sources import open_model
from visum.backends import open_backends
from visum.checkpoint.catalogue import long_name, source_checkpoint
from visum.checkpoint.folder import Checkpoint
from visum.engine.options import check_number
from visum.errors import BackendError, ModelError, RequestError
from visum.families.base import Family
from visum.families.registry import open_family
from visum.ops.backend import Precision
from visum.verify.causes import Evidence
from visum.verify.file_differences import differing_settings
from visum.verify.report import PictureReport, Report
from visum.verify.stages import compare, left_out
from visum.verify.sweep import picture_at, sweep_sizes
from visum.verify.tolerances import tolerances
from visum.verify.trace import Question, Trace
from visum.verify.visum_side import VisumSide, lay_out

_EXTRA = ("torch", "torchvision", "transformers")


def verify(
    model: str,
    mmproj: str | None,
    questions: Sequence[Question],
    *,
    against: str | None = None,
    sweep: bool = False,
    precision: Precision = "exact",
    backend: str = "auto",
    device: str | None = None,
    kv_cache: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    chat_template: str | None = None,
    progress: bool = False,
    announce: Callable[[str], None] = lambda step: None,
) -> Report:
    """With `progress`, a download shows a bar. `announce` is told of each long step before it starts."""
    threads = None if threads is None else check_number("threads", threads, int, 1, MOST_THREADS)
    context = None if context is None else check_number("context", context, int, 1, math.inf)
    backends = open_backends(backend, precision, threads, device, kv_cache)
    family = open_family(open_model(model, mmproj, progress=progress))
    recording = family.record()
    checkpoint, source = _source_of(family, against or source_checkpoint(model), progress)
    independent = _has_reference(source, checkpoint)
    if not independent and source is family and backend == "numpy":
        raise RequestError(
            f"{family.name} is checked against its checkpoint on NumPy, so this would compare a run with itself. "
            "Choose another --backend, or give a GGUF pair and --against."
        )
    if family.licence:
        warnings.warn(family.licence[1], stacklevel=2)
    if sweep:
        first = questions[0]
        swept = [
            replace(first, name="sweep {}x{}".format(*size), pixels=picture_at(first.pixels, size), swept=True)
            for size in sweep_sizes(family)
        ]
        questions = [*questions, *swept]
    context = context or family.decoder.context
    for question in questions:  # whatever visum would refuse is refused before the reference's long run
        lay_out(family, question, backends, context, chat_template)

    notes = list(differing_settings(family, source))
    announce("loading the reference")
    if independent:
        reference, traces = _trace_transformers(checkpoint, source.image_marker, questions, threads, announce)
    else:
        reference, traces = _trace_numpy(source, questions, context, announce)
        lack = "transformers is not installed" if _missing() else f"transformers does not implement {family.name}"
        notes.append(
            f"{lack}, and a checkpoint's code is never run. This compares visum with its own NumPy back end on the "
            "checkpoint, so a fault that both share does not show"
        )
    gc.collect()  # a model's modules refer to each other

    announce("loading visum")
    side = VisumSide(family, backends, context, chat_template)
    limits = tolerances(
        recording.weights.used, len(recording.encoder.program.taps), precision, converted=source is not family
    )
    pictures, omitted, tower = [], dict[str, str](), family.tower
    for question in questions:
        announce(f"visum: {question.name}")
        if (expected := traces.pop(0)) is None:
            notes.append(f"{question.name}: left out, as the reference fails at that size")
            continue
        if not expected.normalised:  # a wrong mean or deviation then shows one stage later
            mean, std = np.array([tower.mean, tower.std], np.float32)
            expected.views = [(view - mean) / std for view in expected.views]
        found = side.trace(question, expected.answer)
        picture = PictureReport(question.name, question.size, compare(found, expected, limits, tower.std), None)
        cause = Evidence(family, source, found, expected).cause(picture.first) if picture.first else None
        pictures.append(replace(picture, cause=cause))
        omitted |= left_out(found, expected)
    for reason in dict.fromkeys(omitted.values()):
        notes.append(f"{', '.join(stage for stage in omitted if omitted[stage] == reason)}: left out, as {reason}")
    reference += f", from {source.origin}"
    return Report(family.origin, precision, side.model.backend, reference, notes, list(omitted), pictures)


def _missing() -> list[str]:
    return [name for name in _EXTRA if find_spec(name) is None]


def _has_reference(family: Family, checkpoint: Checkpoint) -> bool:
    """Whether transformers can run the checkpoint. Without the extra, it is asked for if transformers likely could."""
    if missing := _missing():
        if "auto_map" in checkpoint.config.values or not type(family).__module__.startswith("visum."):
            return False  # the checkpoint has code of its own, or the family is another package's
        raise BackendError(
            f"verify needs {', '.join(missing)}. Install visum with its verify extra: pip install '.[verify]'"
        )
    from visum.verify.reference_models import reference_for

    return reference_for(checkpoint) is not None


def _source_of(family: Family, against: str | None, progress: bool) -> tuple[Checkpoint, Family]:
    checkpoint = (
        family.source if against is None else open_model(long_name(against, checkpoint=True), progress=progress)
    )
    if not isinstance(checkpoint, Checkpoint):
        problem = f"{family.origin}: a GGUF pair needs" if against is None else f"{against} is GGUF, and verify needs"
        raise ModelError(
            f"{problem} the checkpoint that it was converted from. Give its folder or hub name as --against CHECKPOINT."
        )
    source = family if against is None else open_family(checkpoint)
    ours, theirs = (f"{each.name} of widths {each.tower.width} and {each.decoder.width}" for each in (family, source))
    if ours != theirs:
        raise ModelError(
            f"{against} is {theirs}, and {family.origin} is {ours}. Give --against the model's own checkpoint."
        )
    source.record()
    return checkpoint, source


def _trace_transformers(
    checkpoint: Checkpoint,
    image_marker: str,
    questions: Sequence[Question],
    threads: int | None,
    announce: Callable[[str], None],
) -> tuple[str, list[Trace | None]]:
    from visum.verify.reference_side import TransformersSide

    side = TransformersSide(checkpoint, image_marker, threads)
    return side.name, _trace_all(side.trace, questions, announce)


def _trace_numpy(
    source: Family, questions: Sequence[Question], context: int, announce: Callable[[str], None]
) -> tuple[str, list[Trace | None]]:
    side = VisumSide(source, open_backends("numpy", "exact", None, None), context, None)
    return "visum's NumPy back end", _trace_all(side.trace, questions, announce)


def _trace_all(
    trace: Callable[[Question], Trace], questions: Sequence[Question], announce: Callable[[str], None]
) -> list[Trace | None]:
    """None for a size of the sweep that the reference cannot take, as when it leaves the picture no tokens."""
    traces: list[Trace | None] = []
    for question in questions:
        announce(f"reference: {question.name}")
        try:
            traces.append(trace(question))
        except ModelError:
            if not question.swept:
                raise
            traces.append(None)
    return traces
