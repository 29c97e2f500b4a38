"""Between a drafter that thinks in text and the model's tokens."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TypeAlias

from visum.engine.drafting.drafter import Guess, Kind
from visum.text.tokenizer import Tokenizer

Stretch: TypeAlias = tuple[str, Kind]  # text that may come, and the doubt about its beginning

SURE = Kind(0.98)  # of a token in which no stretch begins


class Speller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, tokens: Sequence[int]) -> str:
        """The text that these add to the answer, with its control tokens, up to the last whole character."""
        return self._utf8.decode(b"".join(map(self._tokenizer.token_bytes, tokens)))

    def guesses(self, stretches: Sequence[Stretch]) -> Iterator[Guess]:
        """They are tokenised as one text, since a token may span several. It then takes the greatest doubt."""
        texts = [text.encode(errors="replace") for text, _ in stretches]
        starts = accumulate(map(len, texts), initial=0)
        doubts = [(start, kind) for start, (_, kind) in zip(starts, stretches, strict=False)][::-1]
        written, end = len(self._utf8.getstate()[0]), 0  # bytes of the first character
        for token in self._tokenizer.encode_continuation(b"".join(texts).decode()):
            start, end, kind = end, end + len(self._tokenizer.token_bytes(token)), SURE
            while doubts and doubts[-1][0] < end:
                kind = min(doubts.pop()[1], kind, key=lambda kind: kind.prior)
            if start >= written:
                yield token, kind
            elif end > written:
                return


def without(stretches: Sequence[Stretch], written: str) -> list[Stretch]:
    """What is left of them after their beginning. A stretch that has begun is no longer in doubt."""
    rest, left = [], len(written)
    for text, kind in stretches:
        if not left or left < len(text):
            rest.append((text[left:], SURE if left else kind))
        left = max(left - len(text), 0)
    return rest
