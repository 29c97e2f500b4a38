"""A decoding strategy asks for one decoder pass at a time, is sent its predictions, and writes tokens."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from visum.engine.decoder_runner import Prediction
from visum.engine.writer import Writer
from visum.ops.span import Span


@dataclass(frozen=True)
class Draft:
    """What a pass reads after the tokens that the decoder has not seen yet. What is not then written is forgotten."""

    tokens: Sequence[int] = ()  # draft tokens, as causal rows
    wanted: int = 1  # predictions, for the last rows
    extend: Callable[[Span], Span] = lambda span: span  # adds rows that have positions and masks of their own


Strategy: TypeAlias = Generator[Draft, list[Prediction], None]

NO_DRAFT = Draft()


def one_by_one(writer: Writer) -> Strategy:
    while True:
        (prediction,) = yield NO_DRAFT
        if not writer.write(writer.choose(prediction), prediction):
            return
