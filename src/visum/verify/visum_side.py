"""Tracing visum: a Model answers as it does for users, through an encoder and a decoder that take notes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from visum.api.model import Model
from visum.backends import Backends
from visum.engine.caches import ImageCache
from visum.engine.decoder_runner import DecoderRunner, Prediction
from visum.engine.encoder_runner import EncoderRunner
from visum.engine.messages import choose_template, render
from visum.engine.prompt import PreparedPrompt, prepare
from visum.errors import ModelError
from visum.families.base import Family
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.encoder_graph import EncoderGraph
from visum.media.images import ImageSource
from visum.ops.backend import Work, complete
from visum.ops.program import Gather, Program, Value
from visum.ops.span import Span
from visum.ops.state import SequenceState
from visum.ops.tensor import Bytes, Floats, Ints
from visum.verify.trace import ANSWER_TOKENS, Question, Trace, sketch


class _WatchedEncoder(EncoderRunner):
    def __init__(self, graph: EncoderGraph, backends: Backends) -> None:
        graph.program.outputs |= graph.program.taps
        super().__init__(graph, backends)
        self.forget()

    def forget(self) -> None:
        self.views: list[Floats] = []
        self.positions: list[Floats] = []  # by call; none if the tower adds no table's rows to its patches
        self.states: list[list[Floats]] = []  # by call, then by state

    def originals(self, views: Sequence[Bytes]) -> list[int]:
        return list(range(len(views)))  # the reference shows every view's stages

    def inputs(self, views: Sequence[Bytes]) -> dict[str, Any]:
        inputs = super().inputs(views)
        if "positions" in inputs:
            self.positions.append(sketch(inputs["positions"]))
        self._orders = _tap_orders(self.graph.program, inputs)
        return inputs

    def run(self, views: Sequence[Bytes]) -> Work[dict[str, Floats]]:
        outputs = yield from super().run(views)
        graph, patch = self.graph, self.graph.patch
        self.states.append([sketch(outputs.pop(name))[self._orders[name]] for name in graph.program.taps])
        for view in views:
            rows, columns = graph.grid(view)
            cells = graph.normalised_patches(view)[graph.first_patch_row :].reshape(rows, columns, 3, patch, patch)
            self.views.append(cells.transpose(0, 3, 1, 4, 2).reshape(rows * patch, columns * patch, 3))
        return outputs


def _tap_orders(program: Program, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """For each tap, the index that undoes any sorting of its rows, as into windows."""
    given = {value: inputs[name] for name, value in program.inputs.items()}
    origins: dict[Value, Ints] = {}  # where each row was at first, in the values whose rows have moved
    for op in program.ops:
        source = next(iter(op.operands()), None)
        if isinstance(op, Gather) and op.indexes.width == 1:
            indexes = given[op.indexes][:, 0]
            origins[op.out] = origins[op.x][indexes] if op.x in origins else indexes
        elif source in origins and source.rows == op.out.rows:
            origins[op.out] = origins[source]
    return {name: np.argsort(origins[tap]) if tap in origins else slice(None) for name, tap in program.taps.items()}


class _WatchedDecoder(DecoderRunner):
    def __init__(self, graph: DecoderGraph, backends: Backends) -> None:
        super().__init__(graph, backends)
        self.forget()

    def forget(self) -> None:
        self.spans: list[Span] = []
        self.logits: list[Floats] = []

    def step(self, spans: Sequence[Span]) -> Work[list[list[Prediction]]]:
        self.spans += spans
        predictions = yield from super().step(spans)
        self.logits += [prediction.logits for own in predictions for prediction in own]
        return predictions


def lay_out(
    family: Family, question: Question, backends: Backends, context: int, chat_template: str | None
) -> PreparedPrompt:
    """The prompt that visum makes of a question, or the error with which it refuses it. No weight is read."""
    template, tokenizer = choose_template(family, chat_template), family.tokenizer
    return prepare(
        family,
        render(family, template, _as_prompt(question), (), question.system, question.raw),
        add_bos=tokenizer.adds_bos and (family.raw_prompt_has_bos or not question.raw),
        budget=None,
        context=context,
        vocabulary=tokenizer.size,
        host=backends.host,
        cache=ImageCache(0),
    )


def _as_prompt(question: Question) -> list[ImageSource]:
    return [question.before, question.pixels, question.after]


class VisumSide:
    def __init__(self, family: Family, backends: Backends, context: int, chat_template: str | None) -> None:
        recording = family.record()
        self._family, self._settings = family, (backends, context, chat_template)
        self._encoder = _WatchedEncoder(recording.encoder, backends)
        self._decoder = _WatchedDecoder(recording.decoder, backends)
        self.model = Model(
            family,
            choose_template(family, chat_template),
            backends,
            self._encoder,
            self._decoder,
            name=family.name,
            context=context,
            parallel=1,
            cache_bytes=0,
            load_seconds=0,
        )

    def trace(self, question: Question, given_answer: Sequence[int] | None = None) -> Trace:
        """The given answer is fed back, whatever visum would have chosen. Without one, the greedy answer is."""
        encoder, decoder = self._encoder, self._decoder
        encoder.forget()
        decoder.forget()
        try:
            self.model.ask(_as_prompt(question), system=question.system, raw=question.raw, max_tokens=1, decode="slow")
        except ModelError:
            if not decoder.logits or np.isfinite(decoder.logits[-1]).all():
                raise  # logits that are not numbers end a user's answer. Here they are a finding
        spans = list(decoder.spans)
        answer = self._continue(spans[-1].state, lay_out(self._family, question, *self._settings), given_answer)
        rows, width = np.concatenate([rows for span in spans for rows in span.image_rows]), self._family.decoder.width
        return Trace(
            ids=[token for span in spans for token in span.ids],
            views=encoder.views,
            positions=np.concatenate(encoder.positions) if encoder.positions else None,
            states=[np.concatenate(calls) for calls in zip(*encoder.states, strict=True)],
            features=getattr(self._family.tower, "features", None),
            rows=sketch(rows[:, :width]),
            deepstack=sketch(rows[:, width:]) if rows.shape[1] > width else None,
            logits=np.stack(decoder.logits),
            answer=answer,
        )

    def _continue(self, state: SequenceState, prompt: PreparedPrompt, given: Sequence[int] | None) -> list[int]:
        decoder, answer = self._decoder, list[int]()
        while True:
            answer.append(int(decoder.logits[-1].argmax()) if given is None else given[len(answer)])
            ended = answer[-1] in self._family.end_tokens if given is None else len(answer) == len(given)
            stuck = answer[-1] >= decoder.vocabulary or not np.isfinite(decoder.logits[-1]).all()
            if ended or stuck or len(answer) == ANSWER_TOKENS:
                return answer
            complete(decoder.step([Span(state, answer[-1:], positions=prompt.positions(state.length, 1))]))
            state.trim()
