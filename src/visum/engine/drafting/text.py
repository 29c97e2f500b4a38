"""Drafts from a text that the answer is expected to resemble."""

from collections.abc import Iterable, Mapping, Sequence

from visum.engine.drafting.alignment import Alignment, Marks
from visum.engine.drafting.drafter import Drafter, Guess
from visum.engine.drafting.spelling import Speller, Stretch
from visum.text.tokenizer import Tokenizer

LOOKAHEAD = 256  # characters: more than the longest draft's tokens usually hold
_LONGEST_TEXT = 1 << 18  # characters. The rest is only a draft too, so it is left out


class TextDrafter(Drafter):
    def __init__(self, tokenizer: Tokenizer, text: str, name: str = "text", marks: Mapping[str, Stretch] = {}) -> None:
        self.name = name
        self._speller, self._alignment = Speller(tokenizer), Alignment(text[:_LONGEST_TEXT], Marks(marks))

    def follow(self, tokens: Sequence[int]) -> None:
        self._alignment.follow(self._speller.read(tokens))

    def propose(self) -> Iterable[Guess]:
        stretches = self._alignment.ahead(self._alignment.place + LOOKAHEAD)
        return self._speller.guesses(stretches) if stretches else ()
