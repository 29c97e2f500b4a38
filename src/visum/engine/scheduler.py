"""Continuous batching, without a thread of its own.

Whichever caller is waiting for a token drives the model for everyone, one short turn at a time. A lone caller thus
pays for no hand-over between threads, and Ctrl-C reaches it between turns.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from visum.engine.prompt import PromptImage
from visum.engine.request import Request
from visum.errors import BackendError
from visum.layers.decoder import Decoder, Feed, Prediction
from visum.layers.encoder import Encoder
from visum.ops.backend import Work
from visum.ops.tensor import Floats

_ROWS_BESIDE_STREAMS = 8  # a prefill chunk is this many times shorter while other answers are streaming


@dataclass
class _Encoding:
    request: Request
    image: PromptImage
    work: Work[Floats]


@dataclass
class _Step:
    feeds: dict[Request, Feed]
    work: Work[list[list[Prediction]]]


class Scheduler:
    def __init__(self, encoder: Encoder, decoder: Decoder, slots: int) -> None:
        self._encoder, self._decoder, self._slots = encoder, decoder, slots
        self.waiting: deque[Request] = deque()
        self.active: list[Request] = []
        self._encoding: _Encoding | None = None
        self._step: _Step | None = None
        self._changed = threading.Condition()
        self._driving = False

    def submit(self, request: Request) -> None:
        if request.writer.finish_reason:
            request.end()
            return
        with self._changed:
            self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Free the request's slot: now, or at the end of the turn in progress."""
        with self._changed:
            request.cancelled = True
            if request in self.waiting:
                self.waiting.remove(request)
                request.end()
            elif not self._driving:
                self._retire()
            self._changed.notify_all()

    def advance(self, ready: Callable[[], object]) -> None:
        """Return after one turn, driven by this thread or by another, or at once if `ready()`."""
        mine = False
        try:
            with self._changed:
                if ready():
                    return
                if self._driving:
                    self._changed.wait()
                    return
                mine = self._driving = True
                while self.waiting and len(self.active) < self._slots:
                    self.active.append(self.waiting.popleft())
            self._turn()
        finally:
            if mine:
                with self._changed:
                    self._driving = False
                    self._retire()
                    self._changed.notify_all()

    def _turn(self) -> None:
        for request in self.active:
            if not (request.times or request.cancelled):
                self._attempt([request], request.begin, self._decoder)
        if self._encoding is None:
            self._encoding = self._next_encoding()
        if self._step is None:
            self._step = self._next_step()
        if step := self._step:
            self._attempt(list(step.feeds), self._advance_step, step)
        if encoding := self._encoding:
            self._attempt([encoding.request], self._advance_encoding, encoding)

    def _attempt(self, requests: list[Request], action: Callable[..., None], *arguments: Any) -> None:
        """A fault ends the requests that it touched. Their own callers raise it; the others go on."""
        try:
            action(*arguments)
        except BaseException as fault:
            if isinstance(fault, MemoryError):
                fault = BackendError("out of memory. Use fewer or smaller pictures (--image-max-tokens) or less text.")
            if isinstance(fault, Exception):
                for request in requests:
                    request.error = fault
                return
            # Ctrl-C is for this thread's caller. The requests keep their states, but may have lost a token.
            for request in requests:
                request.cancelled = True
            raise

    def _next_encoding(self) -> _Encoding | None:
        """Requests take turns picture by picture: the one that has waited longest for its next goes first."""
        wanted = [(request, image) for request in self.active if request.alive and (image := request.next_image())]
        if not wanted:
            return None
        request, image = min(wanted, key=lambda pair: pair[0].times["in line"])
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
        feeds = {request: request.feed(0) for request in ready if request.passes}
        chunk = spare = self._decoder.rows_per_step // (_ROWS_BESIDE_STREAMS if feeds else 1)
        for request in ready:
            if request.passes:
                continue
            self._attempt([request], request.reuse_prefix)
            if request.error:
                continue
            if chunk:
                feeds[request], chunk = request.feed(chunk), 0
            elif request.prompt_rows_left <= spare:
                feeds[request] = request.feed(spare)
                spare -= request.prompt_rows_left
        return _Step(feeds, self._decoder.step(list(feeds.values()))) if feeds else None

    def _advance_step(self, step: _Step) -> None:
        try:
            share = next(step.work)
        except StopIteration as finished:
            self._step = None
            for request, predictions in zip(step.feeds, finished.value, strict=True):
                self._attempt([request], request.absorb, predictions)
        else:
            for request, feed in step.feeds.items():
                if not request.passes:
                    request.report_prefill(share * len(feed.ids))

    def _retire(self) -> None:
        """With the lock held, and nobody driving."""
        for request in [request for request in self.active if not request.alive]:
            if self._encoding and self._encoding.request is request:
                self._encoding = None
            if self._step and request in self._step.feeds:
                self._step = None  # the others' rows are simply fed again
            request.end()
            self.active.remove(request)
