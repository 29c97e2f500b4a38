"""Measuring the distance between two traces at each stage."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

import numpy as np

from visum.ops.span import IMAGE_ROW
from visum.ops.tensor import Floats
from visum.verify.tolerances import ANSWER, DEEPSTACK, IDS, LOGITS, PATCHES, PIXELS, POSITIONS, ROWS, state_name
from visum.verify.trace import Trace, relative_error, row_errors

Measure = tuple[float, str]  # an error, which is not finite if there is none to give, and what was compared


@dataclass(frozen=True)
class Stage:
    name: str
    error: float
    tolerance: float
    detail: str

    @property
    def matches(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


def compare(found: Trace, expected: Trace, tolerances: Mapping[str, float], std: Sequence[float]) -> list[Stage]:
    """Every stage but those that are `left_out`. `std` turns normalised pixels back into grey levels."""
    measures = {IDS: _ids(found.ids, expected.ids), PIXELS: _pixels(found.views, expected.views, std)}
    if found.positions is not None and expected.positions is not None:
        measures[POSITIONS] = _rows(found.positions, expected.positions)
    for state, pair in enumerate(zip(found.states, expected.states, strict=False)):
        measures[state_name(state)] = _rows(*pair)
    measures[ROWS] = _rows(found.rows, expected.rows)
    if found.deepstack is not None or expected.deepstack is not None:
        measures[DEEPSTACK] = _rows(*(t.rows[:0] if t.deepstack is None else t.deepstack for t in (found, expected)))
    measures |= {LOGITS: _first_logits(found, expected), ANSWER: _answer(found, expected)}
    return [Stage(name, error, tolerances[name], detail) for name, (error, detail) in measures.items()]


def left_out(found: Trace, expected: Trace) -> dict[str, str]:
    """The stages that cannot be compared, and why. Blocks whose output nothing reads are no stages."""
    if not found.states and not expected.states:
        return dict.fromkeys((POSITIONS, PATCHES, "tower blocks"), "the model has no tower")
    reasons, only_one = {}, "only one side shows it"
    if found.positions is None or expected.positions is None:
        reasons[POSITIONS] = "the tower has no position table" if found.positions is expected.positions else only_one
    shared = min(len(found.states), len(expected.states))
    read = max(max(trace.features or [len(trace.states) - 1]) for trace in (found, expected))
    return reasons | {state_name(state): only_one for state in range(shared, read + 1)}


def view_sizes(views: Sequence[Floats]) -> str:
    runs = groupby(f"{view.shape[1]}x{view.shape[0]}" for view in views)
    return " + ".join(f"{len(list(run))} of {size}" for size, run in runs)


def centred_logits(found: Trace, expected: Trace) -> tuple[Floats, Floats]:
    """The steps and tokens that both have: a GGUF file can lack a checkpoint's padding rows. Offsets are removed."""
    steps, tokens = np.minimum(found.logits.shape, expected.logits.shape)
    own, theirs = found.logits[:steps, :tokens], expected.logits[:steps, :tokens]
    with np.errstate(invalid="ignore"):
        return own - own.mean(axis=1, keepdims=True), theirs - theirs.mean(axis=1, keepdims=True)


def _ids(found: list[int], expected: list[int]) -> Measure:
    if found == expected:
        return 0, f"{len(found)} ids, {found.count(IMAGE_ROW)} of them image rows"
    wrong = [index for index, (own, theirs) in enumerate(zip_longest(found, expected)) if own != theirs]
    return len(wrong), f"{len(found)} ids against {len(expected)}, apart from position {wrong[0]}"


def _pixels(found: list[Floats], expected: list[Floats], std: Sequence[float]) -> Measure:
    if [view.shape for view in found] != [view.shape for view in expected]:
        return math.inf, f"views: {view_sizes(found)} against {view_sizes(expected)}"
    gaps = [np.abs(own - theirs).max(axis=0).max(axis=0) for own, theirs in zip(found, expected, strict=True)]
    return float(np.max(np.array(gaps) * np.abs(std) * 255)), f"views: {view_sizes(found)}"


def _rows(found: Floats, expected: Floats) -> Measure:
    if len(found) != len(expected):
        return math.inf, f"{len(found)} rows against {len(expected)}"
    return relative_error(found, expected), f"{len(found)} rows"


def _first_logits(found: Trace, expected: Trace) -> Measure:
    own, theirs = centred_logits(found, expected)
    return relative_error(own[:1], theirs[:1]), f"{own.shape[1]} logits"


def _answer(found: Trace, expected: Trace) -> Measure:
    own, theirs = centred_logits(found, expected)
    error = float(row_errors(own, theirs).max())
    if len(own) < len(expected.logits) or not math.isfinite(error):
        return math.nan, f"cannot follow the reference's {len(expected.logits)} tokens"
    steps, best = np.arange(len(own)), theirs.argmax(axis=1)
    logprobs = [
        logits[steps, best] - np.logaddexp.reduce(logits.astype(np.float64), axis=1) for logits in (own, theirs)
    ]
    shift, same = np.abs(logprobs[0] - logprobs[1]).max(), np.sum(own.argmax(axis=1) == best)
    return error, f"{same} of {len(own)} top tokens equal, log-probabilities within {shift:.2g}"
