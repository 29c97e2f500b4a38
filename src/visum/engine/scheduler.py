"""Continuous batching, without a thread of its own.

Whichever caller is waiting for a token drives the model for everyone, one short turn at a time. A lone caller thus
pays for no hand-over between threads, and Ctrl-C reaches it between turns.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from visum.engine.prompt import PromptImage
from visum.engine.request import Request
from visum.errors import BackendError, Error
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
        else:
            self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Free the request's slot: now, or at the end of the turn in progress."""
        with self._changed:
            request.cancelled = True
            if not self._driving:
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
            self._turn()
        finally:
            if mine:
                with self._changed:
                    self._driving = False
                    self._retire()
                    self._changed.notify_all()

    def _turn(self) -> None:
        while self.waiting and len(self.active) < self._slots:
            request = self.waiting.popleft()
            self.active.append(request)
            self._attempt([request], request.begin, self._decoder)
        healthy = [request for request in self.active if request.error is None]
        if self._encoding is None:
            self._encoding = self._next_encoding(healthy)
        if self._step is None:
            self._step = self._next_step(healthy)
        if step := self._step:
            self._attempt(list(step.feeds), self._advance_step, step)
        if encoding := self._encoding:
            self._attempt([encoding.request], self._advance_encoding, encoding)

    def _attempt(self, requests: list[Request], action: Callable[..., None], argument: object) -> None:
        """A fault ends the requests that it touched. Their own callers raise it; the others go on."""
        try:
            action(argument)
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

    def _next_encoding(self, requests: list[Request]) -> _Encoding | None:
        for request in requests:
            if image := request.next_image():
                return _Encoding(request, image, self._encoder.encode(image.views))
        return None

    def _advance_encoding(self, encoding: _Encoding) -> None:
        try:
            encoding.request.report_encoding(encoding.image, next(encoding.work))
        except StopIteration as finished:
            image, self._encoding = encoding.image, None
            image.rows, image.views = image.plan.arrange(finished.value), []
            encoding.request.caches.images.put(image.key, image.rows)

    def _next_step(self, requests: list[Request]) -> _Step | None:
        ready = [request for request in requests if request.next_image() is None]
        streaming = any(not request.prompt_rows_left for request in ready)
        budget = self._decoder.rows_per_step // (_ROWS_BESIDE_STREAMS if streaming else 1)
        feeds = {}
        for request in ready:
            if not request.prompt_rows_left:
                feeds[request] = request.feed(0)
            elif budget > 0:
                feeds[request] = request.feed(budget)
                budget -= request.prompt_rows_left
        return _Step(feeds, self._decoder.step(list(feeds.values()))) if feeds else None

    def _advance_step(self, step: _Step) -> None:
        try:
            share = next(step.work)
        except StopIteration as finished:
            self._step = None
            for request, predictions in zip(step.feeds, finished.value, strict=True):
                try:
                    request.absorb(predictions)
                except Error as error:
                    request.error = error
        else:
            for request, feed in step.feeds.items():
                if not request.passes:
                    request.report_prefill(share * len(feed.ids))

    def _retire(self) -> None:
        """With the lock held, and nobody driving."""
        leaving = [r for r in (*self.active, *list(self.waiting)) if r.cancelled or r.error or r.writer.finish_reason]
        for request in leaving:
            if self._encoding and self._encoding.request is request:
                self._encoding = None
            if self._step and request in self._step.feeds:
                self._step = None  # the others' rows are simply fed again
            (self.active if request in self.active else self.waiting).remove(request)
            request.end()
