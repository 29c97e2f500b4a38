"""Continuous batching: which rows make the next decoder step, and which picture is encoded meanwhile.

Only the engine's thread calls these methods, but for `submit`.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from visum.backends.turns import Turns
from visum.engine.decoder_runner import DecoderRunner, Prediction
from visum.engine.encoder_runner import EncoderRunner
from visum.engine.pacing import Pacer
from visum.engine.prompt import PromptImage
from visum.engine.request import Phase, Request
from visum.errors import BackendError
from visum.ops.backend import Work
from visum.ops.span import Span
from visum.ops.tensor import Floats

_ROWS_BESIDE_ANSWERS = 8  # a prefill chunk is this many times shorter while other answers are being written
_ROWS_BESIDE_READERS = 32  # and while one is read as it comes: then the chunk takes about as long as the rest of a step
_CROWDED_SLICE = 0.01  # seconds, while other models want the threads


@dataclass
class _Encoding:
    request: Request
    image: PromptImage
    work: Work[Floats]


@dataclass
class _Step:
    spans: dict[Request, list[Span]]
    work: Work[list[list[Prediction]]]
    seconds: float | None  # spent on it so far, if it is timed


def _has_reader(requests: Iterable[Request]) -> bool:
    return any(request.paced and request.phase is Phase.DECODE for request in requests)


class Scheduler:
    def __init__(self, encoder: EncoderRunner, decoder: DecoderRunner, slots: int, turns: Turns) -> None:
        self._encoder, self._decoder, self._slots = encoder, decoder, slots
        self._turns, self._pacer = turns, Pacer()
        self.waiting: deque[Request] = deque()
        self.active: list[Request] = []
        self._encoding: _Encoding | None = None
        self._step: _Step | None = None

    def submit(self, request: Request) -> None:
        """Safe from any thread."""
        if request.finished:
            request.end()
        else:
            self.waiting.append(request)

    def turn(self) -> None:
        """A short piece of work, some tens of milliseconds at most: of a decoder step, and of an encoding."""
        with self._turns.take(id(self)) as crowded:
            while self.waiting and len(self.active) < self._slots:
                self.active.append(request := self.waiting.popleft())
                self._attempt([request], request.begin, self._decoder)
            self._attempt(self.active, self._plan)
            self._work(_CROWDED_SLICE if crowded else math.inf)
        self.retire()

    def retire(self) -> None:
        """Let go of the requests that have finished, failed or been cancelled."""
        for queue in (self.active, self.waiting):
            for request in [request for request in queue.copy() if not request.alive]:
                if self._encoding and self._encoding.request is request:
                    self._encoding = None
                if self._step and request in self._step.spans:
                    self._step = None  # the others' rows are simply fed again
                self._attempt([request], request.end)
                queue.remove(request)

    def _attempt(self, requests: list[Request], action: Callable[..., Any], *arguments: Any) -> Any:
        """A fault ends the requests that it touched. Their own callers raise it; the others go on."""
        try:
            return action(*arguments)
        except BaseException as fault:
            if isinstance(fault, MemoryError):
                fault = BackendError("out of memory. Use fewer or smaller pictures (--image-max-tokens) or less text.")
            for request in requests:
                request.error = fault
            return None

    def _work(self, longest: float) -> None:
        """Long slices and full steps get the most done, so the time is halved only for an answer that has a reader."""

        def decode(step: _Step) -> None:
            self._decoder.executable.pause_seconds = longest
            self._attempt(list(step.spans), self._advance_step, step)

        def encode(encoding: _Encoding, seconds: float) -> None:
            self._encoder.executable.pause_seconds = min(seconds, longest)
            self._attempt([encoding.request], self._advance_encoding, encoding)

        step, encoding = self._step, self._encoding
        if step and encoding and _has_reader(step.spans):
            prefills = any(request.phase is Phase.PREFILL for request in step.spans)
            self._pacer.share(partial(decode, step), partial(encode, encoding), 0.5 if prefills else 1)
            return
        if step:
            decode(step)
        if encoding:
            encode(encoding, longest)

    def _plan(self) -> None:
        self._encoding = self._encoding or self._next_encoding()
        self._step = self._step or self._next_step()

    def _next_encoding(self) -> _Encoding | None:
        """Requests take turns picture by picture: the one that has waited longest for its next goes first."""
        wanted = [(request, image) for request in self.active if request.alive and (image := request.next_image())]
        if not wanted:
            return None
        request, image = min(wanted, key=lambda pair: pair[0].in_line_since)
        return _Encoding(request, image, self._encoder.encode(image.views))

    def _advance_encoding(self, encoding: _Encoding) -> None:
        try:
            encoding.request.report_encoding(encoding.image, next(encoding.work))
        except StopIteration as finished:
            self._encoding = None
            encoding.request.take_rows(encoding.image, finished.value)

    def _next_step(self) -> _Step | None:
        """Every answer's next rows, a chunk of the oldest prompt, and any prompts short enough to be read whole."""
        ready = [request for request in self.active if request.alive and request.next_image() is None]
        rows = {request: 0 for request in ready if request.phase is Phase.DECODE}
        chunk = spare = self._decoder.rows_per_step // (_ROWS_BESIDE_ANSWERS if rows else 1)
        if _has_reader(rows):
            chunk = max(self._decoder.rows_per_step // _ROWS_BESIDE_READERS, 1)
        for request in ready:
            if request.phase is Phase.PREFILL:
                self._attempt([request], request.reuse_prefix)
                if chunk:
                    rows[request], chunk = chunk, 0
                elif request.prompt_rows_left <= spare:
                    rows[request] = spare
                    spare -= request.prompt_rows_left
        spans = {r: own for r, most in rows.items() if not r.error and (own := self._attempt([r], r.next_spans, most))}
        if not spans:
            return None
        timed = False
        if self._decoder.has_speculated:
            prompts = [own[0].rows for request, own in spans.items() if request.phase is Phase.PREFILL]
            answers, timed = len(spans) - len(prompts), not prompts
            self._decoder.row_cost.sharers = answers + sum(prompts) if answers else len(prompts)
        return _Step(
            spans, self._decoder.step([span for own in spans.values() for span in own]), 0.0 if timed else None
        )

    def _advance_step(self, step: _Step) -> None:
        started = 0.0 if step.seconds is None else time.perf_counter() - step.seconds
        try:
            share = next(step.work)
        except StopIteration as finished:
            self._step = None
            if step.seconds is not None:
                rows = sum(span.rows for own in step.spans.values() for span in own)
                self._decoder.row_cost.record(len(step.spans), rows, time.perf_counter() - started)
            predictions = iter(finished.value)
            for request, own in step.spans.items():
                self._attempt([request], request.absorb, [next(predictions) for _ in own])
        else:
            if step.seconds is not None:
                step.seconds = time.perf_counter() - started
            for request, own in step.spans.items():
                if request.phase is Phase.PREFILL:
                    request.report_prefill(share * own[0].rows)
