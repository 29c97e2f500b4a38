"""One request's way through the encoder and the decoder."""

import math
import time
from enum import Enum, auto
from itertools import pairwise

import numpy as np

from visum.engine.caches import Caches
from visum.engine.decoder_runner import DecoderRunner, Prediction
from visum.engine.prompt import PreparedPrompt, PromptImage
from visum.engine.strategies import Strategy
from visum.engine.writer import Writer
from visum.ops.span import Span
from visum.ops.state import Mark, SequenceState
from visum.ops.tensor import Floats


class Phase(Enum):
    WAIT = auto()
    ENCODE = auto()
    PREFILL = auto()
    DECODE = auto()
    DONE = auto()


class Request:
    """Only the engine's thread calls its methods."""

    state: SequenceState  # from `begin` to `end`

    def __init__(
        self, prompt: PreparedPrompt, writer: Writer, strategy: Strategy, caches: Caches, transient_tokens: int = 0
    ) -> None:
        """`transient_tokens` end this prompt, and will not be in that of the next turn."""
        self.prompt, self.writer, self.caches = prompt, writer, caches
        self._strategy = strategy
        self._draft = next(strategy)
        self._chunk_end = 0  # of the prompt, in the step that is under way
        self._causal_end = 0  # of that step's tokens
        self._mark: Mark | None = None  # from before that step, if some of its rows may be rejected
        self.prompt_length = len(prompt.ids)
        # Where another question about the same pictures would part from this one, and where the next turn would.
        self._branch_points = prompt.runs[-1].end if prompt.runs else 0, self.prompt_length - transient_tokens
        self.cached_tokens = 0
        self.passes = 0
        self.phase = Phase.WAIT
        self.progress = ("wait", 0.0)  # the stage, and the share of it that is done
        self.in_line_since = 0.0  # for the encoder
        self.cancelled = False
        self.error: BaseException | None = None
        self._entered: dict[Phase, float] = {}  # when each phase began; for DONE, the time of the latest token

    @property
    def alive(self) -> bool:
        return not (self.cancelled or self.error or self.writer.finish_reason)

    @property
    def done(self) -> bool:
        return self.phase is Phase.DONE

    def begin(self, decoder: DecoderRunner) -> None:
        self._keys, self._whole_pictures = self.prompt.keys(), decoder.whole_pictures
        self.state = decoder.new_state()
        self._enter(Phase.ENCODE)
        self.in_line_since = time.perf_counter()
        self.reuse_prefix()
        self._images = list(dict.fromkeys(run.image for run in self.prompt.runs if run.end > self.state.length))

    def reuse_prefix(self) -> None:
        """Skip what another request has read. Asked before each chunk, since a neighbour may have just done so."""
        # The prompt's last row is always computed, because its logits are not kept.
        if state := self.caches.prefixes.find(self._keys[:-1], self.state.length, self._boundary):
            self.cached_tokens += state.length - self.state.length
            self.state = state

    def next_image(self) -> PromptImage | None:
        """A picture that must be encoded before the prompt can be read."""
        if self.phase is Phase.ENCODE:
            for image in self._images:
                if image.rows is None and (rows := self.caches.images.get(image.key)) is not None:
                    image.rows = rows  # another request has just encoded it
                if image.rows is None:
                    return image
            self._enter(Phase.PREFILL)
        return None

    def take_rows(self, image: PromptImage, encoded: Floats) -> None:
        image.rows, image.views = image.plan.arrange(encoded), []
        self.caches.images.put(image.key, image.rows)
        self.in_line_since = time.perf_counter()

    def report_encoding(self, image: PromptImage, share: float) -> None:
        self.progress = "encode", (self._images.index(image) + share) / len(self._images)

    def report_prefill(self, rows: float) -> None:
        """`rows` of the step in progress are done."""
        rows += self.state.length - self.cached_tokens
        self.progress = "prefill", min(rows / (self.prompt_length - self.cached_tokens), 1)

    @property
    def prompt_rows_left(self) -> int:
        return max(self.prompt_length - self.state.length, 0)

    def next_span(self, prompt_rows: int) -> Span:
        """The next step's rows, with about this many at most from the prompt."""
        start, prompt = self.state.length, self.prompt
        if self.phase is Phase.PREFILL:
            end = self._chunk_end = self._end_of_chunk(start, prompt_rows)
            ids, image_rows = prompt.ids[start:end], list(prompt.image_rows(start, end))
        else:
            ids, image_rows = self.writer.ids[start - self.prompt_length :], []
        if self._chunk_end < self.prompt_length:
            span = Span(self.state, ids, 0, image_rows, prompt.positions(start, len(ids)))
        else:
            ids = [*ids, *self._draft.tokens]
            self._causal_end = start + len(ids)
            self._mark = None if self._draft.wanted == 1 else self.state.mark()
            span = self._draft.extend(
                Span(self.state, ids, self._draft.wanted, image_rows, prompt.positions(start, len(ids)))
            )
        self.state.reserve(span.rows)  # here, a lack of memory ends this request alone
        return span

    def absorb(self, predictions: list[Prediction]) -> None:
        """Take the result of the step that read the last span."""
        if self._chunk_end < self.prompt_length:
            self._settle(snapshot=True, lasting=self._chunk_end in self._branch_points)
            self.report_prefill(0)  # a quick step never pauses to report
            return
        self.passes += 1
        finished = False
        try:
            self._draft = self._strategy.send(predictions)
        except StopIteration:
            finished = True
        if self._mark and self.state.length > (kept := min(self._settled, self._causal_end)):
            self.state.reject(kept, self._mark)  # wrong draft tokens, and any rows that the draft added after them
        self._mark = None
        self._settle(snapshot=finished or self.passes == 1)
        if self.passes == 1:
            # The state is shared while it grows: the prompt's part of it never changes again.
            self.caches.prefixes.put(self._keys, self.prompt_length, self.state)
            self._enter(Phase.DECODE)
            self._entered[Phase.DONE] = self._entered[Phase.DECODE]
        else:
            self._entered[Phase.DONE] = time.perf_counter()
        self.progress = "decode", 0.0

    def seconds(self) -> dict[str, float]:
        moments = [self._entered.get(phase, 0.0) for phase in (Phase.ENCODE, Phase.PREFILL, Phase.DECODE, Phase.DONE)]
        return {stage: b - a for stage, (a, b) in zip(("encode", "prefill", "decode"), pairwise(moments), strict=True)}

    def end(self) -> None:
        """Hand the state to the cache, and let go of everything large."""
        try:
            if self.phase is not Phase.WAIT:
                state = self.state
                del self.state
                self._mark = None
                if self.error is None and state.length and self.caches.prefixes.budget:
                    keys = np.concatenate([self._keys, np.array(self.writer.ids, np.int64)])
                    self.caches.prefixes.put(keys[: min(state.length, self._settled)], self.prompt_length, state)
        finally:
            for run in self.prompt.runs:
                run.image.views, run.image.rows = [], None
            self.phase = Phase.DONE

    def _enter(self, phase: Phase) -> None:
        self.phase, self._entered[phase] = phase, time.perf_counter()

    def _settle(self, *, snapshot: bool, lasting: bool = True) -> None:
        if snapshot and self.caches.prefixes.budget:
            self.state.snapshot(lasting=lasting)
        self.state.trim()

    @property
    def _settled(self) -> int:
        """The decoder may have read every token but the newest."""
        return self.prompt_length + max(len(self.writer.ids) - 1, 0)

    def _boundary(self, length: int) -> int:
        """The greatest length, up to this one, at which a step or a cached prefix may end."""
        run = self.prompt.run_around(length) if self._whole_pictures else None
        return run.start if run else length

    def _end_of_chunk(self, start: int, most: int) -> int:
        left = self.prompt_length - start
        end = start + math.ceil(left / math.ceil(left / most))  # chunks of equal length
        if self.state.layout.forgets and self.caches.prefixes.budget:
            end = min([end, *(point for point in self._branch_points if point > start)])  # for a snapshot there
        if self._whole_pictures and (run := self.prompt.run_around(end)):
            return run.end
        return end
