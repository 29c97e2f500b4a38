"""One request's way through the encoder and the decoder."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import pairwise

import numpy as np

from visum.engine.caches import Caches
from visum.engine.decoder_runner import DecoderRunner, Prediction
from visum.engine.prompt import PreparedPrompt, PromptImage
from visum.ops.span import Span
from visum.ops.state import SequenceState
from visum.ops.tensor import Floats


class Phase(Enum):
    WAIT = auto()
    ENCODE = auto()
    PREFILL = auto()
    DECODE = auto()
    DONE = auto()


class Request(ABC):
    """It reads the prompt, and a subclass does what follows. Only the engine's thread calls its methods."""

    state: SequenceState  # from `begin` to `end`

    def __init__(self, prompt: PreparedPrompt, caches: Caches, transient_tokens: int) -> None:
        """`transient_tokens` end this prompt, and will not be in that of the next turn."""
        self.prompt, self.caches = prompt, caches
        self._chunk_end = 0  # of the prompt, in the step that is under way
        self.prompt_length = len(prompt.ids)
        # Where another question about the same pictures would part from this one, and where the next turn would.
        self._branch_points = prompt.runs[-1].end if prompt.runs else 0, self.prompt_length - transient_tokens
        self.cached_tokens = 0
        self.passes = 0
        self.phase = Phase.WAIT
        self.progress = ("wait", 0.0)  # the stage, and the share of it that is done
        self.in_line_since = 0.0  # for the encoder
        self.paced = False  # somebody is reading it piece by piece
        self.cancelled = False
        self.error: BaseException | None = None
        self._entered: dict[Phase, float] = {}  # when each phase began; for DONE, the time of the latest token

    @property
    @abstractmethod
    def finished(self) -> bool:
        """Whether it has its whole result."""

    @abstractmethod
    def _answer_spans(self, prompt_end: Span | None) -> list[Span]:
        """The next pass's rows. The first pass reads `prompt_end`. A step may be dropped, and asked for again."""

    @abstractmethod
    def _take(self, predictions: list[list[Prediction]]) -> None:
        """The result of that pass, by span."""

    @property
    def _read_tokens(self) -> Sequence[int]:
        """Those that may follow the prompt in the state."""
        return ()

    @property
    def alive(self) -> bool:
        return not (self.cancelled or self.error or self.finished)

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
        (self.caches.put_frames if image.in_video else self.caches.images.put)(image.key, image.rows)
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

    def next_spans(self, prompt_rows: int) -> list[Span]:
        """The next step's rows, with about this many at most from the prompt."""
        start, prompt, chunk = self.state.length, self.prompt, None
        if self.phase is Phase.PREFILL:
            end = self._chunk_end = self._end_of_chunk(start, prompt_rows)
            wanted, image_rows = int(end == self.prompt_length), list(prompt.image_rows(start, end))
            chunk = Span(self.state, prompt.ids[start:end], wanted, image_rows, prompt.positions(start, end - start))
        spans = [chunk] if chunk and not chunk.wanted else self._answer_spans(chunk)
        for span in spans:
            span.state.reserve(span.rows)  # here, a lack of memory ends this request alone
        return spans

    def absorb(self, predictions: list[list[Prediction]]) -> None:
        """Take the result of the step that read the last spans."""
        if self._chunk_end < self.prompt_length:
            self._settle(snapshot=True, lasting=self._chunk_end in self._branch_points)
            self.report_prefill(0)  # a quick step never pauses to report
            return
        self.passes += 1
        self._take(predictions)
        if self.passes == 1:
            # The state is shared while it grows: the prompt's part of it never changes again.
            self.caches.put_prefix(self._keys, self.prompt_length, self.state)
            self._enter(Phase.DECODE)
            self._entered[Phase.DONE] = self._entered[Phase.DECODE]
        else:
            self._entered[Phase.DONE] = time.perf_counter()
        self.progress = "decode", 0.0

    def timings(self, earlier: Mapping[str, float]) -> dict[str, float]:
        """Each stage's milliseconds, after those whose seconds are given."""
        moments = [self._entered.get(phase, 0.0) for phase in (Phase.ENCODE, Phase.PREFILL, Phase.DECODE, Phase.DONE)]
        own = {stage: b - a for stage, (a, b) in zip(("encode", "prefill", "decode"), pairwise(moments), strict=True)}
        return {f"{stage}_ms": round(1000 * seconds, 3) for stage, seconds in {**earlier, **own}.items()}

    def end(self) -> None:
        """Hand the state to the cache, and let go of everything large."""
        try:
            if self.phase is not Phase.WAIT:
                state = self.state
                del self.state
                if self.error is None and state.length and self.caches.prefixes.budget:
                    keys = np.concatenate([self._keys, np.array(self._read_tokens, np.int64)])
                    self.caches.put_prefix(keys[: state.length], self.prompt_length, state)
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
