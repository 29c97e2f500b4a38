"""Drafts from a model that was trained to predict a window of tokens, a whole box, in one pass."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from visum.engine.box_decoding import with_block
from visum.engine.decoder_runner import Prediction
from visum.engine.drafting.drafter import Guess, Kind, SelfDrafter
from visum.engine.frames import BLOCK
from visum.grounding.box_tokens import BoxTokens
from visum.ops.span import Span


class WindowDrafter(SelfDrafter):
    name = "windows"
    rows = BLOCK
    kind = Kind(0.9)

    def __init__(self, vocabulary: BoxTokens) -> None:
        self._vocabulary = vocabulary
        self._expected: list[int] = []

    def extend(self, span: Span) -> Span:
        return with_block(span, self._vocabulary.mask)

    def read(self, unused: Sequence[int], predictions: Sequence[Prediction]) -> None:
        ends = self._vocabulary.null, self._vocabulary.end
        frame = takewhile(lambda token: token not in ends, (slot.best for slot in predictions))
        self._expected = [*unused, *frame] if len(unused) < BLOCK else [*unused]  # never more than two frames ahead

    def follow(self, tokens: Sequence[int]) -> None:
        """One wrong coordinate says little against what follows it. Any other wrong token does."""
        expected, coordinates = self._expected, self._vocabulary.coordinates
        fits = expected and (tokens[-1] == expected[0] or (tokens[-1] in coordinates and expected[0] in coordinates))
        self._expected = expected[1:] if fits else []

    def propose(self) -> Iterator[Guess]:
        return ((token, self.kind) for token in self._expected)
