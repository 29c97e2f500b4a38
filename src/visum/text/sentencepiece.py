"""SentencePiece BPE as a GGUF file holds it: with scores and no merges."""

import heapq
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from visum.text.pipeline import merges_of
from visum.text.tokenizer import Tokenizer

_GONE = -1


class ScoreTokenizer(Tokenizer):
    """The library, given no merges, cuts text into added tokens and characters, which are then joined here.

    A list of merges is slow to derive and cannot say "leftmost on a tie", so the scores are used directly.
    """

    def __init__(
        self,
        library: tokenizers.Tokenizer,
        pieces: Sequence[str],
        ordinary: Mapping[str, int],
        scores: Sequence[float],
        **special: Any,
    ) -> None:
        """`ordinary` has the ids of the pieces that can be joined, or be made by joining."""
        super().__init__(library, **special)
        self._pieces, self._ordinary = pieces, ordinary
        self._ranks: list[int] = np.unique(-np.array(scores, np.float64), return_inverse=True)[1].tolist()

    def _encode(self, text: str) -> list[int]:
        """Joins the adjacent pair with the best score, the leftmost on a tie, until none is left."""
        ids, pieces, ordinary, ranks = super()._encode(text), self._pieces, self._ordinary, self._ranks
        count = len(ids)
        after, before = array("i", range(1, count + 1)), array("i", range(-1, count))
        queue: list[int] = []  # a rank, with the left token's position in the low 32 bits

        def joined(left: int) -> int | None:
            if left < 0 or ids[left] == _GONE or after[left] == count:
                return None
            first, second = pieces[ids[left]], pieces[ids[after[left]]]
            return ordinary.get(first + second) if first in ordinary and second in ordinary else None

        def offer(left: int) -> None:
            if (token := joined(left)) is not None:
                heapq.heappush(queue, ranks[token] << 32 | left)

        for left in range(count):
            offer(left)
        while queue:
            rank, left = divmod(heapq.heappop(queue), 1 << 32)
            if (token := joined(left)) is not None and ranks[token] == rank:
                right = after[left]
                ids[left], ids[right] = token, _GONE
                after[left], before[after[right]] = after[right], left
                offer(before[left])
                offer(left)
        return [token for token in ids if token != _GONE]

    def describe(self) -> dict[str, Any]:
        file = super().describe()
        file["model"]["merges"] = merges_of(sorted(self._ordinary, key=lambda p: self._ranks[self._ordinary[p]]))
        return file
