"""What a drafter is. A wrong guess costs a row of a pass, and can never change the answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from visum.engine.decoder_runner import Prediction
from visum.ops.span import Span


@dataclass(frozen=True, eq=False)
class Kind:
    """Guesses that are about equally often right. Each answer measures the acceptance rate of each kind."""

    prior: float  # the rate to expect until then, given that the draft's earlier tokens were right


Guess: TypeAlias = tuple[int, Kind]


class Drafter(ABC):
    """It serves one answer. Between two passes it is told to `follow`, and then asked to `propose`."""

    name: str  # in `Answer.draft_tokens`

    @abstractmethod
    def follow(self, tokens: Sequence[int]) -> None:
        """Take the tokens that the last pass added to the answer."""

    @abstractmethod
    def propose(self) -> Iterable[Guess]:
        """The tokens that may come next, in order. They are read only for as long as they are worth a row."""


class SelfDrafter(Drafter):
    """One that has the decoder itself guess, in rows of its own after the draft."""

    rows: int
    kind: Kind  # of what those rows guess

    @abstractmethod
    def extend(self, span: Span) -> Span:
        """The span with those rows."""

    @abstractmethod
    def read(self, unused: Sequence[int], predictions: Sequence[Prediction]) -> None:
        """Before `follow`: the draft from its first rejected token on, and the rows' predictions, if they were run."""
