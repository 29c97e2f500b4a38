"""How sure the model was of each value in a JSON answer."""

import re
from bisect import bisect_right
from collections.abc import Callable
from functools import cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from visum.engine.sampling import likeliest
from visum.families.base import Family
from visum.ops.tensor import Floats
from visum.text.json_leaves import Leaf, leaves

_RIVALS = 32  # tokens that are kept for each position. The rest count as other values
_NEGLIGIBLE = 16  # a logit this far below the best adds nothing that shows
_IN_NUMBER = re.compile(rb"[0-9.eE]")
_SPACE = b" \t\r\n"


class Confidence:
    """Notes the likeliest allowed tokens at each position of one answer. Sampling settings play no part."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._written: list[int] = []
        self._rivals: list[dict[int, float]] = []  # each one's share of the allowed tokens' probability

    def note(self, token: int, logits: Floats, allowed: NDArray[np.bool_] | None) -> None:
        logits = logits if allowed is None else np.where(allowed, logits, np.float32(-np.inf))
        peak = logits.max()
        near = np.flatnonzero(logits >= peak - _NEGLIGIBLE)
        kept = np.append(near[likeliest(logits[near], _RIVALS)], token)
        shares = np.exp(logits[kept] - peak, dtype=np.float64) / np.exp(logits[near] - peak, dtype=np.float64).sum()
        self._written.append(token)
        self._rivals.append(dict(zip(kept.tolist(), shares.tolist(), strict=True)))

    def by_field(self, answer: str, *, whole: bool) -> dict[str, float]:
        """Of the values that are complete. `answer` is the text without any reasoning."""
        family = self._family
        spell = cache(lambda token: b"" if token in family.end_tokens else family.tokenizer.token_bytes(token))
        pieces = [spell(token) for token in self._written]
        text = answer.rstrip("\ufffd").encode()  # it may be cut inside a character
        if (origin := b"".join(pieces).rfind(text)) < 0:
            return {}
        starts = list(accumulate(map(len, pieces), initial=-origin))[:-1]
        found = {}
        for leaf in leaves(text):
            is_number = text[leaf.start] in b"-0123456789"
            if is_number and leaf.end == len(text) and not whole:
                break
            before = leaf.start - 1
            while before > 0 and text[before] in _SPACE:
                before -= 1
            # From the token with the colon, whose rivals may begin a value, to the one that shows that it has ended.
            first = bisect_right(starts, max(before, 0)) - 1
            last = bisect_right(starts, leaf.end if is_number else leaf.end - 1) - 1
            probability = 1.0
            for index in range(first, last + 1):
                agrees = _judge(text, leaf, starts[index], len(pieces[index]), is_number)
                verdicts = [(agrees(spell(token)), share) for token, share in self._rivals[index].items()]
                agreeing = sum(share for verdict, share in verdicts if verdict)
                against = 1 - sum(share for verdict, share in verdicts if verdict is not False)
                probability *= agreeing / (agreeing + against) if against > 1e-12 else 1.0
            found[leaf.path] = probability
        return found


def _judge(text: bytes, leaf: Leaf, start: int, length: int, is_number: bool) -> Callable[[bytes], bool | None]:
    """Whether a rival of the token at `start` gives the same value, as far as it goes, whatever punctuation it has.

    None is for one that leaves the value open: it stops sooner than the token did, or it leads elsewhere.
    """
    lead = text[max(start, 0) : leaf.start].translate(None, _SPACE)
    rest = text[max(start, leaf.start) : leaf.end]
    own = min(start + length - max(start, leaf.start), len(rest))  # of the token's bytes, those in the value

    def agrees(rival: bytes) -> bool | None:
        if not rival:  # an end token
            return not rest
        if start <= leaf.start:
            for byte in lead:
                rival = rival.lstrip(_SPACE)
                if not rival or rival[0] != byte:
                    return None
                rival = rival[1:]
            rival = rival.lstrip(_SPACE)
        if rival.startswith(rest):
            return not (is_number and _IN_NUMBER.match(rival, len(rest)))
        if rest.startswith(rival):
            return len(rival) >= own or None
        return False

    return agrees
