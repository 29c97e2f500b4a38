"""A request that writes an answer, one pass of its strategy at a time."""

from collections.abc import Sequence

from visum.engine.caches import Caches
from visum.engine.decoder_runner import Prediction
from visum.engine.prompt import PreparedPrompt
from visum.engine.request import Request
from visum.engine.strategies import Strategy
from visum.engine.writer import Writer
from visum.ops.span import Span
from visum.ops.state import Mark


class Answering(Request):
    def __init__(
        self, prompt: PreparedPrompt, writer: Writer, strategy: Strategy, caches: Caches, transient_tokens: int
    ) -> None:
        super().__init__(prompt, caches, transient_tokens)
        self.writer, self._strategy = writer, strategy
        self._draft = next(strategy)
        self._causal_end = 0  # of the tokens of the step that is under way
        self._mark: Mark | None = None  # from before that step, if some of its rows may be rejected

    @property
    def finished(self) -> bool:
        return self.writer.finish_reason is not None

    def end(self) -> None:
        self._mark = None
        super().end()

    def _answer_spans(self, prompt_end: Span | None) -> list[Span]:
        start = self.state.length
        ids = [*(prompt_end.ids if prompt_end else self.writer.ids[start - self.prompt_length :]), *self._draft.tokens]
        self._causal_end = start + len(ids)
        self._mark = None if self._draft.wanted == 1 else self.state.mark()
        image_rows, positions = prompt_end.image_rows if prompt_end else [], self.prompt.positions(start, len(ids))
        return [self._draft.extend(Span(self.state, ids, self._draft.wanted, image_rows, positions))]

    def _take(self, predictions: list[list[Prediction]]) -> None:
        finished = False
        try:
            self._draft = self._strategy.send(predictions[0])
        except StopIteration:
            finished = True
        settled = self.prompt_length + max(len(self.writer.ids) - 1, 0)
        if self._mark and self.state.length > (kept := min(settled, self._causal_end)):
            self.state.reject(kept, self._mark)  # wrong draft tokens, and any rows that the draft added after them
        self._mark = None
        self._settle(snapshot=finished or self.passes == 1)

    @property
    def _read_tokens(self) -> Sequence[int]:
        """The decoder may have read every token but the newest."""
        return self.writer.ids[:-1]
