"""One request's way through the encoder and the decoder."""

import time
from dataclasses import replace
from itertools import pairwise

import numpy as np

from visum.engine.caches import Caches
from visum.engine.frames import WINDOW
from visum.engine.prompt import PreparedPrompt, PromptImage
from visum.engine.strategies import Strategy
from visum.engine.writer import Writer
from visum.layers.decoder import Decoder, Feed, Prediction
from visum.ops.state import SequenceState
from visum.ops.tensor import Floats

_ANSWER_SLOTS = 192  # reserved with the prompt's, so that a short answer never moves the cache


class Request:
    """Only the thread that is driving the scheduler calls its methods."""

    state: SequenceState  # from `begin` to `end`

    def __init__(self, prompt: PreparedPrompt, writer: Writer, strategy: Strategy, caches: Caches) -> None:
        self.prompt, self.writer, self.caches = prompt, writer, caches
        self._strategy = strategy
        self._pass = next(strategy)
        self._last_chunk = False
        self.prompt_length = len(prompt.ids)
        self.cached_tokens = 0
        self.passes = 0
        self.progress = ("wait", 0.0)  # the stage, and the share of it that is done
        self.times: dict[str, float] = {}
        self.cancelled = False
        self.error: BaseException | None = None
        self.done = False

    @property
    def alive(self) -> bool:
        return not (self.cancelled or self.error or self.writer.finish_reason)

    def begin(self, decoder: Decoder) -> None:
        self.times["begun"] = self.times["in line"] = time.perf_counter()
        self._keys = self.prompt.keys()
        self.state = decoder.new_state()
        self.reuse_prefix()
        self._images = list(dict.fromkeys(run.image for run in self.prompt.runs if run.end > self.state.length))

    def reuse_prefix(self) -> None:
        """Skip what another request has read. Asked before each chunk, since a neighbour may have just done so."""
        # The prompt's last row is always computed, because its logits are not kept.
        if state := self.caches.prefixes.find(self._keys[:-1], longer_than=self.state.length):
            self.cached_tokens += state.length - self.state.length
            self.state = state
        self.state.reserve(self.prompt_length + _ANSWER_SLOTS)

    def next_image(self) -> PromptImage | None:
        """A picture that must be encoded before the prompt can be read."""
        if "encoded" not in self.times:
            for image in self._images:
                if image.rows is None and (rows := self.caches.images.get(image.key)) is not None:
                    image.rows = rows  # another request has just encoded it
                if image.rows is None:
                    return image
            self.times["encoded"] = time.perf_counter()
        return None

    def take_rows(self, image: PromptImage, encoded: Floats) -> None:
        image.rows, image.views = image.plan.arrange(encoded), []
        self.caches.images.put(image.key, image.rows)
        self.times["in line"] = time.perf_counter()

    def report_encoding(self, image: PromptImage, share: float) -> None:
        self.progress = "encode", (self._images.index(image) + share) / len(self._images)

    @property
    def prompt_rows_left(self) -> int:
        return max(self.prompt_length - self.state.length, 0)

    def feed(self, prompt_rows: int) -> Feed:
        """The next step's rows, with at most this many from the prompt."""
        start, end = self.state.length, self.prompt_length
        if start < end:
            # Convolution state cannot be cut back, so a chunk ends where another question may branch off.
            branches = self.prompt.runs and self.state.shape.conv[0] and self.caches.prefixes.budget
            fork = self.prompt.runs[-1].end if branches else end
            chunks = -(-(end - start) // prompt_rows)
            end = min(start + -(-(end - start) // chunks), fork if fork > start else end)
            feed = Feed(self.state, self.prompt.ids[start:end], 0, 0, list(self.prompt.image_rows(start, end)))
        else:
            feed = Feed(self.state, self.writer.ids[start - end :])
        self._last_chunk = end == self.prompt_length
        if not self._last_chunk:
            return feed
        ids, mask = [*feed.ids, *self._pass.guesses], self._pass.mask
        if mask is None:
            return replace(feed, ids=ids, wanted=self._pass.wanted)
        image_rows = [*feed.image_rows, feed.image_rows[-1][-1:]] if ids[-1] < 0 else feed.image_rows
        return Feed(self.state, [*ids, ids[-1], *[mask] * (WINDOW - 1)], self._pass.wanted, WINDOW, image_rows)

    def report_prefill(self, rows: float) -> None:
        """`rows` of the step in progress are done."""
        rows += self.state.length - self.cached_tokens
        self.progress = "prefill", min(rows / (self.prompt_length - self.cached_tokens), 1)

    def absorb(self, predictions: list[Prediction]) -> None:
        """Take the result of the step that read the last `feed`."""
        if not self.passes:
            self.state.mark()
        if not self._last_chunk:
            return
        self.passes += 1
        try:
            self._pass = self._strategy.send(predictions)
        except StopIteration:
            self.state.mark()
        if self.state.length > self._settled:
            self.state.rewind(self._settled)  # wrong guesses
        if self.passes == 1:
            # The state is shared while it grows: the prompt's part of it never changes again.
            self.caches.prefixes.put(self._keys, self.prompt_length, self.state)
        self.times["last token"] = time.perf_counter()
        self.times.setdefault("first token", self.times["last token"])
        self.progress = "decode", 0.0

    @property
    def _settled(self) -> int:
        """The decoder may have read every token but the newest."""
        return self.prompt_length + max(len(self.writer.ids) - 1, 0)

    def seconds(self) -> dict[str, float]:
        moments = [self.times.get(name, 0.0) for name in ("begun", "encoded", "first token", "last token")]
        return {stage: b - a for stage, (a, b) in zip(("encode", "prefill", "decode"), pairwise(moments), strict=True)}

    def end(self) -> None:
        """Hand the state to the cache, and let go of everything large."""
        if hasattr(self, "state"):
            if self.error is None and self.state.length and self.caches.prefixes.budget:
                keys = np.concatenate([self._keys, np.array(self.writer.ids, np.int64)])
                self.caches.prefixes.put(keys[: min(self.state.length, self._settled)], self.prompt_length, self.state)
            del self.state
        for run in self.prompt.runs:
            run.image.views, run.image.rows = [], None
        self.done = True
