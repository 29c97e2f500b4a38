"""Running the decoder. Prefill, decoding, drafts and batched serving are all this one step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from visum.backends import Backends
from visum.errors import ModelError
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.step import Step
from visum.ops.backend import Call, Work
from visum.ops.span import Span
from visum.ops.state import SequenceState, StateLayout
from visum.ops.tensor import Floats

if TYPE_CHECKING:
    from visum.engine.row_cost import RowCost


@dataclass(frozen=True)
class Prediction:
    """What one row predicts."""

    logits: Floats
    best: int
    log_total: float  # not finite if any logit is not a number

    def logprob(self, token: int) -> float:
        return float(self.logits[token]) - self.log_total

    def check(self) -> None:
        if not math.isfinite(self.log_total):
            raise ModelError("the model computed values that are not numbers. Its weights are probably damaged.")


class DecoderRunner:
    def __init__(self, graph: DecoderGraph, backends: Backends) -> None:
        backend = backends.choose(graph.program)
        self.executable = backend.compile(graph.program)
        self.graph, self._backend = graph, backend
        self.whole_pictures = graph.whole_pictures
        self.rows_per_step = backend.rows_per_step
        self.draft_rows = backend.draft_rows
        self.has_speculated = False  # until then, no step is timed
        self.replays = bool(StateLayout.of(graph.program).recurrent)  # see `SequenceState.reject`
        self.vocabulary = graph.program.outputs["logits"].width
        self.stages = {"decode": backend.name}

    @cached_property
    def row_cost(self) -> "RowCost":
        from visum.engine.row_cost import RowCost

        self.has_speculated = True
        # Where rows change each other's rounding, a seed must still give one answer, so no clock may size a draft.
        return RowCost(self._backend.row_cost, measured=self._backend.batch_invariant)

    def new_state(self) -> SequenceState:
        return self.executable.new_state()

    def step(self, spans: Sequence[Span]) -> Work[list[list[Prediction]]]:
        """Advance each span's state by all its rows. If the work is dropped, no state has changed."""
        for span in spans:
            span.state.reserve(span.rows)
        outputs = yield from self.executable.run(Call(self.graph.make_inputs(Step(spans)), spans))
        predictions = (
            Prediction(logits, int(best), total)
            for logits, (best, total) in zip(outputs["logits"], outputs["argmax"].tolist(), strict=True)
        )
        for span in spans:
            span.state.length += span.rows
        return [[next(predictions) for _ in range(span.wanted)] for span in spans]
