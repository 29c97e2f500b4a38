"""Which drafter's guesses the next pass checks, and how many of them."""

from collections.abc import Sequence
from itertools import islice

from visum.engine.drafting.drafter import Drafter, Guess, Kind, SelfDrafter
from visum.engine.row_cost import RowCost

_PRIOR_WEIGHT = 4  # guesses
_MEMORY = 128  # guesses of one kind, after which older ones fade
_REACH = 0.7  # a pass stops short of the run of right guesses that lies ahead, at about this share of it
_TRIAL_EVERY = 32  # passes: a self-drafter that does not pay still runs this often, to see whether it has begun to


class Controller:
    """A draft token gets a row if the time that it is expected to save is more than the row costs.

    What it saves is the time that a later pass would spend on it. That is little where a long run of good guesses
    lies ahead, and little when other answers share the step, so both make drafts stop sooner at a doubtful token.
    """

    def __init__(self, drafters: Sequence[Drafter], cost: RowCost, vocabulary: int, *, replays: bool) -> None:
        """With `replays`, a rejection makes the next pass read this one's good rows again."""
        self._drafters, self._cost, self._vocabulary, self._replays = drafters, cost, vocabulary, replays
        self._rates: dict[Kind, float] = {}
        self._weights: dict[Kind, int] = {}
        self._open: list[list[Guess]] = []  # what each drafter guessed for the pass that is under way
        self._passes_without = 0

    def choose(self, unread: int, most: int) -> tuple[Drafter | None, list[int]]:
        """Up to `most` draft tokens and their drafter, for a pass that first reads `unread` tokens of the answer."""
        self._open = [self._hopeful(drafter, most) for drafter in self._drafters]
        best_gain, best, tokens = 0.0, None, []
        for drafter, guesses in zip(self._drafters, self._open, strict=True):
            gain, length = self._best_length(guesses, unread)
            if gain > best_gain:
                best_gain, best, tokens = gain, drafter, [token for token, _ in guesses[:length]]
        return best, tokens

    def pays(self, drafter: SelfDrafter) -> bool:
        """Whether its rows should join the next pass."""
        gain, _ = self._best_length([(0, drafter.kind)] * (drafter.rows - 1), 1, against_plain=True)
        self._passes_without = 0 if gain > drafter.rows else (self._passes_without + 1) % _TRIAL_EVERY
        return not self._passes_without

    def learn(self, written: Sequence[int]) -> None:
        """The tokens of a pass also judge the guesses that got no row, so acceptance is measured at no cost."""
        for guesses in self._open:
            for (token, kind), truth in zip(guesses, written, strict=False):
                rate = self._rates.get(kind, kind.prior)
                weight = self._weights[kind] = min(self._weights.get(kind, _PRIOR_WEIGHT) + 1, _MEMORY)
                self._rates[kind] = rate + ((token == truth) - rate) / weight
                if token != truth:
                    break

    def _hopeful(self, drafter: Drafter, most: int) -> list[Guess]:
        """Its guesses, up to the first that could not pay for a row even by saving a whole step."""
        guesses, chance = [], 1.0
        for token, kind in islice(drafter.propose(), most):
            if token >= self._vocabulary:
                break
            guesses.append((token, kind))
            if (chance := chance * self._rates.get(kind, kind.prior)) <= self._cost.share:
                break
        return guesses

    def _best_length(self, guesses: Sequence[Guess], unread: int, *, against_plain: bool = False) -> tuple[float, int]:
        """What the best start of the guesses is expected to save, in rows, and its length."""
        rates = [self._rates.get(kind, kind.prior) for _, kind in guesses]
        runs = [1.0]  # the right guesses to expect from each one on, if it is right itself; the last comes first
        for rate in reversed(rates[1:]):
            runs.append(1 + rate * runs[-1])
        fixed = (1 - self._cost.share) / self._cost.share / self._cost.sharers  # this answer's part of a step, in rows
        chance, gain, best = 1.0, 0.0, (0.0, 0)
        for index, rate in enumerate(rates):
            replayed = chance * (1 - rate) * (unread + index) if self._replays else 0
            chance *= rate
            sharing = 1 if against_plain else 1 + _REACH * runs[-1 - index]  # tokens of the pass that it would join
            gain += chance * (1 + fixed / sharing) - 1 - replayed
            if gain > best[0]:
                best = gain, index + 1
        return best
