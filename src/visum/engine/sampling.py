"""Choosing a token from a row of logits."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visum.engine.decoder_runner import Prediction
from visum.engine.generation import LogitRules
from visum.engine.options import Options, check_number
from visum.errors import RequestError
from visum.ops.tensor import Floats

Distribution = tuple[NDArray[np.intp], NDArray[np.float64]]  # tokens, and their probabilities

_NEGLIGIBLE = 28  # a whole vocabulary of weights below e^-28 would not change a float32 total
_LOWEST = float(np.finfo(np.float32).min)


class Sampler:
    """The checkpoint's rules, penalties, then temperature, top-k, top-p and min-p: transformers' order."""

    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        vocabulary: int,
        end_tokens: Collection[int],
        top_p_first: bool,
        rules: LogitRules | None = None,
    ) -> None:
        """With `top_p_first`, top-p comes before top-k, as in LocateAnything's reference."""
        self._options = options
        self._temperature = options.get("temperature") or 0.0
        self._top_p_first = top_p_first
        self._prompt, self._vocabulary = np.array(prompt, np.intp), vocabulary
        self._rules = rules
        self._repeat = options.get("repeat_penalty") or 1.0
        self._presence = options.get("presence_penalty") or 0.0
        self._frequency = options.get("frequency_penalty") or 0.0
        self._bias = options.get("logit_bias") or {}
        check_number("a token in logit_bias", max(self._bias, default=0), int, 0, vocabulary - 1)
        self._penalised = bool(rules or self._bias or self._repeat != 1 or self._presence or self._frequency)
        self._banned = {token for token in end_tokens if options.get("ignore_eos") and 0 <= token < vocabulary}

    @cached_property
    def _random(self) -> Any:
        seed = self._options.get("seed")
        return np.random.default_rng(None if seed is None else seed % 2**64)

    def choose(self, prediction: Prediction, output: Sequence[int], allowed: NDArray[np.bool_] | None = None) -> int:
        if not (self._temperature or self._penalised or allowed is not None or prediction.best in self._banned):
            return prediction.best
        for ruled in (True, False):  # where the checkpoint bans all that the user allows, the user wins
            logits = self.adjusted(prediction.logits, output, ruled=ruled)
            if allowed is not None:
                logits[~allowed] = -np.inf
            if logits.max() != -np.inf:
                return self.pick(self.distribution(logits)) if self._temperature else int(logits.argmax())
        raise RequestError("logit_bias and the constraint leave no token to choose. Loosen one of them.")

    def adjusted(self, logits: Floats, output: Sequence[int], *, ruled: bool = True) -> Floats:
        """A copy with the penalties and biases. The repeat penalty covers the prompt too; the others do not."""
        logits = logits.copy()
        sequence = np.concatenate([self._prompt, np.array(output, np.intp)])
        if self._rules and ruled:
            self._rules.apply(logits, sequence)
        last = self._options.get("repeat_last_n", -1)
        recent = slice(None) if last is None or last < 0 else slice(-last, None) if last else slice(0)
        if self._repeat != 1:
            seen = sequence[recent]
            seen = seen[seen < self._vocabulary]
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / self._repeat, logits[seen] * self._repeat)
        if self._presence or self._frequency:
            seen, counts = np.unique(np.array(output[recent], np.intp), return_counts=True)
            logits[seen] -= self._presence + self._frequency * counts
        logits[list(self._bias)] += np.array(list(self._bias.values()), np.float32)
        logits[list(self._banned)] = -np.inf
        return logits

    def distribution(self, logits: Floats) -> Distribution:
        """What is left after the filters. At temperature 0 it is the plain softmax's."""
        temperature, peak = min(max(self._temperature or 1.0, 1e-30), 1e30), float(logits.max())
        floor = np.float32(max(peak - _NEGLIGIBLE * temperature, _LOWEST))
        if not self._top_p_first and 0 < (count := self._options.get("top_k") or 0) < len(logits):
            floor = max(floor, np.partition(logits, -count)[-count])
        tokens = np.flatnonzero(logits >= floor)
        weights = np.exp((logits[tokens] - np.float32(peak)) / np.float32(temperature))
        for narrow in (self._top_p, self._top_k) if self._top_p_first else (self._top_p,):
            kept = narrow(weights)
            tokens, weights = tokens[kept], weights[kept]
        if least := self._options.get("min_p"):
            tokens, weights = tokens[kept := weights >= least], weights[kept]  # the likeliest token weighs 1
        return tokens, weights / weights.sum(dtype=np.float64)

    def pick(self, distribution: Distribution) -> int:
        tokens, probabilities = distribution
        if not self._temperature:
            return int(tokens[probabilities.argmax()])
        cumulative = probabilities.cumsum()
        return int(tokens[cumulative[:-1].searchsorted(self._random.random() * cumulative[-1], side="right")])

    def _top_k(self, weights: Floats) -> Any:
        count = self._options.get("top_k") or 0
        return weights >= np.partition(weights, -count)[-count] if 0 < count < len(weights) else slice(None)

    def _top_p(self, weights: Floats) -> Any:
        share = self._options.get("top_p")
        if share is None or share == 1:
            return slice(None)
        total = float(weights.sum(dtype=np.float64))
        # Tokens below this weight hold less than the share that is cut, all together, and need no sorting.
        candidates = np.flatnonzero(weights >= min(1, (1 - share) * total / len(weights)))
        ranked = candidates[np.argsort(-weights[candidates], kind="stable")]
        return ranked[: weights[ranked].cumsum(dtype=np.float64).searchsorted(share * total) + 1]


def likeliest(values: NDArray[Any], count: int) -> NDArray[np.intp]:
    """The indexes of the largest values, largest first."""
    top = np.argpartition(values, -count)[-count:] if 0 < count < len(values) else np.arange(len(values))[:count]
    return top[np.lexsort((top, -values[top]))]
