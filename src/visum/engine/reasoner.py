"""The reasoning in an answer that is being written, its budget, and a constraint that waits for its end."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from visum.engine.thinking import Thinking
from visum.errors import RequestError
from visum.families.base import Family
from visum.text.reasoning import ReasoningSplitter, Stage

if TYPE_CHECKING:
    from visum.engine.constraints import Constraint

_SURROGATES = 0xD800  # no decoded text has one, so they can stand for a marker's control tokens
_LONGEST_GAP = 2  # tokens of line breaks between the reasoning and a constrained answer


class Reasoner:
    """For each token: `allowed`, then `accept`, then `split` with its text."""

    def __init__(
        self,
        family: Family,
        thinking: Thinking,
        constraint: "Constraint | None",
        vocabulary: int,
        budget: int | None = None,
    ) -> None:
        """After `budget` tokens of reasoning, only the closing marker may follow."""
        self._family, self.constraint, self._vocabulary = family, constraint, vocabulary
        self._forbidden = thinking.forbidden
        self._waiting = thinking.expected and constraint is not None
        self._stand_ins: dict[int, str] = {}
        tokenizer, (opening, closing) = family.tokenizer, family.reasoning_markers or ("", "")
        _, opening_ids, closing_ids, *breaks = tokenizer.encode_stretches(["", opening.rstrip(), closing, "\n", "\n\n"])
        for token in filter(tokenizer.is_control, (*opening_ids, *closing_ids)):
            stand_in = self._stand_ins.setdefault(token, chr(_SURROGATES + len(self._stand_ins)))
            opening, closing = (text.replace(tokenizer.added[token].text, stand_in) for text in (opening, closing))
        self._splitter = ReasoningSplitter(opening, closing, thinking.stage)
        self._stray = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._opening_ids, self._opening_written = opening_ids, 0
        self._closing_ids, self._budget = closing_ids, budget
        self._reasoning_ids: list[int] = []
        self._line_breaks, self._gap = [ids[0] for ids in breaks if len(ids) == 1], 0

    @property
    def is_open(self) -> bool:
        return self._splitter.is_open

    @property
    def is_waiting(self) -> bool:
        """Whether the constraint has yet to take hold."""
        return self._waiting

    @property
    def has_begun(self) -> bool:
        """Whether a constrained answer, or the marker that opens the reasoning before it, is partly written."""
        in_marker = self._splitter.stage is Stage.UNDECIDED and self._opening_written
        return bool(self.constraint and (self.constraint.tokens or in_marker))

    def constrain(self, constraint: "Constraint") -> None:
        """From the next token on, in place of any other. No reasoning can follow."""
        self.constraint, self._waiting, self._splitter.stage = constraint, False, Stage.ANSWER

    def comes_first(self, token: int) -> bool:
        """Whether the token opens the reasoning or follows its end, and so is no part of a constrained answer."""
        return token in self._before_answer()

    def stand_in(self, token: int) -> str | None:
        """What `split` needs in place of a control token that may be part of a marker."""
        return self._stand_ins.get(token) if self.is_open or self._splitter.stage is Stage.UNDECIDED else None

    def allowed(self) -> NDArray[np.bool_] | None:
        if self.is_open and self._budget is not None and len(self._reasoning_ids) >= self._budget:
            allowed = np.zeros(self._vocabulary, np.bool_)
            allowed[self._next_closing_id()] = True
            return allowed
        if self.constraint is None:
            return None
        if self._waiting and self.is_open:
            allowed = np.ones(self._vocabulary, np.bool_)
            allowed[[token for token in self._family.end_tokens if token < self._vocabulary]] = False
            return allowed
        in_marker = self._waiting and self._splitter.stage is Stage.UNDECIDED and self._opening_written
        allowed = np.zeros(self._vocabulary, np.bool_) if in_marker else self.constraint.allowed()
        allowed[self._before_answer()] = True
        return allowed

    def accept(self, token: int) -> None:
        if self.is_open:
            self._reasoning_ids.append(token)
        if self.constraint is None or (self._waiting and self.is_open):
            return
        if not self.comes_first(token):
            if self._waiting:
                self._waiting, self._splitter.stage = False, Stage.ANSWER
            self.constraint.accept(token)
        elif self._splitter.stage is Stage.UNDECIDED:
            self._opening_written += 1
        else:
            self._gap += 1

    def split(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that can now be shown."""
        reasoning, answer = (self._splitter.finish if last else self._splitter.push)(text)
        if reasoning and self._forbidden:
            raise RequestError(
                f"thinking cannot be turned off: this {self._family.name} model has begun to reason, and its chat "
                "template has no switch. Leave out --think (think), or use its Instruct version."
            )
        if self._waiting and self._splitter.stage is Stage.ANSWER:
            # It shares a token with the closing marker, so no constraint has held it.
            answer, self._splitter.stage = "", Stage.CLOSED
        return reasoning.translate(self._stray), answer.translate(self._stray)

    def _next_closing_id(self) -> int:
        """A marker of ordinary text takes several tokens, and the model may have begun it by itself."""
        closing = self._closing_ids
        return closing[max((n for n in range(1, len(closing)) if self._reasoning_ids[-n:] == closing[:n]), default=0)]

    def _before_answer(self) -> list[int]:
        """The tokens that may come next and are no part of a constrained answer."""
        if not self._waiting:
            return []
        if self._splitter.stage is Stage.UNDECIDED:
            return self._opening_ids[self._opening_written : self._opening_written + 1]
        return self._line_breaks if self._gap < _LONGEST_GAP else []
