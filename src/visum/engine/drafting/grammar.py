"""Drafts from a schema or a grammar: the tokens that it forces, and the model's own punctuation between them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from visum.engine.drafting.drafter import Drafter, Guess, Kind
from visum.engine.reasoner import Reasoner
from visum.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from visum.engine.constraints import Constraint

_FORCED, _HABIT = Kind(0.95), Kind(0.7)
_JSON_HABITS = {b'"': '":', b'":': ' "', b'",': ' "', b",": ' "'}
_LONGEST = 32  # tokens


class GrammarDrafter(Drafter):
    """It runs ahead on a matcher of its own, so that nothing it does can touch the answer's."""

    name = "grammar"
    _matcher: "LLMatcher"
    _followed: int  # of the constraint's tokens

    def __init__(self, tokenizer: Tokenizer, reasoner: Reasoner) -> None:
        self._tokenizer, self._reasoner = tokenizer, reasoner
        self._constraint: Constraint | None = None
        self._take_up_constraint()
        # What was written where the grammar left a choice, by the bytes that had to come or else by the last token.
        self._habits = {cue: token for cue, text in _JSON_HABITS.items() for token in self._whole(text)}

    def follow(self, tokens: Sequence[int]) -> None:
        self._take_up_constraint()
        if self._constraint is None:
            return
        taken = self._constraint.tokens  # without those of the reasoning
        for index in range(self._followed, len(taken)):
            if _is_punctuation(self._tokenizer.token_bytes(taken[index])) and (cue := self._cue(taken[index - 1])):
                self._habits[cue] = taken[index]
            self._matcher.consume_token(taken[index])
        self._followed = len(taken)

    def propose(self) -> list[Guess]:
        if self._constraint is None:
            return []
        matcher, taken = self._matcher, self._constraint.tokens
        guesses: list[Guess] = []
        while len(guesses) < _LONGEST and not (self._reasoner.is_waiting or matcher.is_stopped()):
            tokens, kind = matcher.compute_ff_tokens()[:_LONGEST], _FORCED
            if not tokens and taken and (cue := self._cue(guesses[-1][0] if guesses else taken[-1])) in self._habits:
                tokens, kind = [self._habits[cue]], _HABIT
            if not (count := matcher.try_consume_tokens(tokens) if tokens else 0):
                break
            guesses += ((token, kind) for token in tokens[:count])
        if guesses:
            matcher.rollback(len(guesses))  # where a grammar cannot, the matcher stops, and so do its drafts
        return guesses

    def _take_up_constraint(self) -> None:
        """A tool call brings its own, in mid-answer."""
        if (constraint := self._reasoner.constraint) and constraint is not self._constraint:
            self._constraint, self._matcher = constraint, constraint.copy_matcher()
            self._followed = len(constraint.tokens)

    def _cue(self, last: int) -> bytes:
        cue = self._matcher.compute_ff_bytes() or self._tokenizer.token_bytes(last)
        return cue if _is_punctuation(cue) else b""

    def _whole(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode_continuation(text)
        return tokens if len(tokens) == 1 else []


def _is_punctuation(text: bytes) -> bool:
    return text.isascii() and not any(chr(byte).isalnum() for byte in text)
