"""Running the decoder. Prefill, decoding, drafts and batched serving are all this one step."""

from collections.abc import Sequence
from dataclasses import dataclass

from visum.backends import Backends
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.step import Step
from visum.ops.backend import Call, Work
from visum.ops.span import Span
from visum.ops.state import SequenceState
from visum.ops.tensor import Floats


@dataclass(frozen=True)
class Prediction:
    """What one row predicts."""

    logits: Floats
    best: int
    log_total: float  # not finite if any logit is not a number

    def logprob(self, token: int) -> float:
        return float(self.logits[token]) - self.log_total


class DecoderRunner:
    def __init__(self, graph: DecoderGraph, backends: Backends) -> None:
        backend = backends.choose(graph.program)
        self.executable = backend.compile(graph.program)
        self._graph = graph
        self.whole_pictures = graph.whole_pictures
        self.rows_per_step = backend.rows_per_step
        self.vocabulary = graph.program.outputs["logits"].width
        self.stages = {"decode": backend.name}

    def new_state(self) -> SequenceState:
        return self.executable.new_state()

    def step(self, spans: Sequence[Span]) -> Work[list[list[Prediction]]]:
        """Advance each span's state by all its rows. If the work is dropped, no state has changed."""
        for span in spans:
            span.state.reserve(span.rows)
        outputs = yield from self.executable.run(Call(self._graph.make_inputs(Step(spans)), spans))
        predictions = (
            Prediction(logits, int(best), total)
            for logits, (best, total) in zip(outputs["logits"], outputs["argmax"].tolist(), strict=True)
        )
        for span in spans:
            span.state.length += span.rows
        return [[next(predictions) for _ in range(span.wanted)] for span in spans]
