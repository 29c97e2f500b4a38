"""Tracing visum: a Model answers as it does for users, through an encoder and a decoder that take notes."""

from collections.abc import Sequence

import numpy as np

from visum.api.model import Model
from visum.backends import Backends
from visum.engine.messages import choose_template
from visum.errors import ModelError
from visum.families.base import Family, Programs
from visum.layers.decoder import Decoder, Feed, Prediction
from visum.layers.encoder import Encoder
from visum.media.images import ImageSource
from visum.ops.backend import Work, complete
from visum.ops.tensor import Bytes, Floats
from visum.verify.trace import ANSWER_TOKENS, Question, Trace, sketch


class _WatchedEncoder(Encoder):
    def __init__(self, family: Family, programs: Programs, backends: Backends) -> None:
        programs.encoder.outputs |= programs.encoder.landmarks
        super().__init__(family.tower, programs.weights, programs.encoder, programs.positions, backends)
        self._landmarks = list(programs.encoder.landmarks)
        self.forget()

    def forget(self) -> None:
        self.views: list[Floats] = []
        self.position_rows: list[Floats] = []
        self.states: list[list[Floats]] = []  # by call, then by state

    def run(self, views: Sequence[Bytes]) -> Work[dict[str, Floats]]:
        outputs = yield from super().run(views)
        self.states.append([sketch(outputs.pop(name)) for name in self._landmarks])
        for view in views:
            (rows, columns), patch = self.grid(view), self._tower.patch
            cells = self.patches(view)[-rows * columns :].reshape(rows, columns, 3, patch, patch)
            self.views.append(cells.transpose(0, 3, 1, 4, 2).reshape(rows * patch, columns * patch, 3))
            self.position_rows.append(sketch(self.positions((rows, columns))))
        return outputs


class _WatchedDecoder(Decoder):
    def __init__(self, family: Family, programs: Programs, backends: Backends) -> None:
        super().__init__(family.decoder, programs.decoder, backends)
        self.forget()

    def forget(self) -> None:
        self.feeds: list[Feed] = []
        self.logits: list[Floats] = []

    def step(self, feeds: Sequence[Feed]) -> Work[list[list[Prediction]]]:
        self.feeds += feeds
        predictions = yield from super().step(feeds)
        self.logits += [prediction.logits for own in predictions for prediction in own]
        return predictions


def as_prompt(question: Question) -> list[ImageSource]:
    return [question.before, question.pixels, question.after]


class VisumSide:
    def __init__(self, family: Family, backends: Backends, context: int, chat_template: str | None) -> None:
        programs = family.record()
        self._family = family
        self._encoder = _WatchedEncoder(family, programs, backends)
        self._decoder = _WatchedDecoder(family, programs, backends)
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
            self.model.ask(as_prompt(question), system=question.system, raw=question.raw, max_tokens=1, decode="slow")
        except ModelError:
            if not decoder.feeds:
                raise
            self._note_refusal()
        prompt_feeds = list(decoder.feeds)
        answer = self._continue(given_answer)
        return Trace(
            ids=[token for feed in prompt_feeds for token in feed.ids],
            views=encoder.views,
            positions=np.concatenate(encoder.position_rows),
            states=[np.concatenate(calls) for calls in zip(*encoder.states, strict=True)],
            features=self._family.tower.features,
            rows=np.concatenate([sketch(rows) for feed in prompt_feeds for rows in feed.image_rows]),
            logits=np.stack(decoder.logits),
            answer=answer,
        )

    def _continue(self, given: Sequence[int] | None) -> list[int]:
        decoder, answer = self._decoder, list[int]()
        while True:
            answer.append(int(decoder.logits[-1].argmax()) if given is None else given[len(answer)])
            ended = answer[-1] in self._family.end_tokens if given is None else len(answer) == len(given)
            stuck = answer[-1] >= decoder.vocabulary or np.isnan(decoder.logits[-1]).any()
            if ended or stuck or len(answer) == ANSWER_TOKENS:
                return answer
            try:
                complete(decoder.step([Feed(decoder.feeds[-1].state, answer[-1:])]))
            except ModelError:
                self._note_refusal()

    def _note_refusal(self) -> None:
        """The decoder refuses to hand out logits that are not numbers. Here they are a finding."""
        self._decoder.logits.append(np.full(self._decoder.vocabulary, np.nan, np.float32))
