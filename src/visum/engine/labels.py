"""The labels that a model chooses among: their spellings as tokens, and each one's share of the probability."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from visum.errors import RequestError
from visum.families.base import Family

MOST_LABELS = 2048
LONGEST_LABEL, LONGEST_LABELS = 512, 65_536  # characters of one, and of all together


def check_labels(choices: Any) -> tuple[str, ...]:
    """Needs no model."""
    if isinstance(choices, str | bytes | set | frozenset | Mapping) or not isinstance(choices, Iterable):
        raise RequestError(f'choices is a {type(choices).__name__}. Give a list of labels, such as ["yes", "no"].')
    labels = tuple(islice(choices, MOST_LABELS + 1))
    if not 2 <= len(labels) <= MOST_LABELS:
        raise RequestError(f"there are too {'few' if len(labels) < 2 else 'many'} choices. Give 2 to {MOST_LABELS:,}.")
    seen: set[str] = set()
    for number, label in enumerate(labels, 1):
        if not isinstance(label, str):
            raise RequestError(f"choice {number} is of type {type(label).__name__}. Give each label as a string.")
        if not label.strip():
            raise RequestError(f"choice {number} is empty. Leave it out.")
        if len(label) > LONGEST_LABEL:
            raise RequestError(f"choice {number} is longer than the limit of {LONGEST_LABEL} characters. Shorten it.")
        if any("\ud800" <= character <= "\udfff" for character in label):
            raise RequestError(f"choice {number}, {label!r}, is not valid Unicode. Send it as UTF-8.")
        if label.strip() in seen:
            raise RequestError(f"the choice {label.strip()!r} is given twice. Leave one out.")
        seen.add(label.strip())
    if sum(map(len, labels)) > LONGEST_LABELS:
        raise RequestError(
            f"the choices are longer than the limit of {LONGEST_LABELS:,} characters in all. Give fewer."
        )
    return labels


def recased(text: str) -> str:
    """With a capital if it has none, and without if only its first letter is one: "A" and "New York" stay."""
    first, rest = text[0], text[1:]
    return (first.lower() if first.isupper() and rest.islower() else first.upper()) + rest


@dataclass(eq=False)
class TokenNode:
    """In a trie of the spellings."""

    token: int
    children: dict[int, "TokenNode"] = field(default_factory=dict)
    label: str | None = None  # if one of its spellings ends here
    logprob: float = 0.0  # of all the tokens up to here, once the decoder has said

    @property
    def branches(self) -> list["TokenNode"]:
        """The children that the decoder must read. A spelling's last token only has to be predicted."""
        return [child for child in self.children.values() if child.children]


class Labels:
    def __init__(self, labels: Sequence[str], family: Family, vocabulary: int) -> None:
        self._labels, self._family, self._vocabulary = labels, family, vocabulary
        self.root = TokenNode(-1)
        self.longest = 0  # tokens of a spelling
        for label in labels:
            for node in self._add(label.strip()):
                if node.label not in (None, label):
                    raise RequestError(
                        f"the choices {node.label!r} and {label!r} are the same text to this model. Leave one out."
                    )
                node.label = label
        for label in labels:  # second, so that "cat" does not take the spellings of a label "Cat"
            for node in self._add(recased(label.strip())):
                node.label = node.label or label

    def shares(self) -> tuple[dict[str, float], float]:
        """Each label's share, and the probability that the answer begins with any of them."""
        ends = list(self._ends())
        peak = max(node.logprob for node, _ in ends)
        weights = {node: math.exp(node.logprob - peak) for node, _ in ends}
        for node, shorter in ends:
            if shorter:  # an answer that goes on to "cat food" does not count for "cat"
                weights[shorter] -= math.exp(node.logprob - peak)
        totals = dict.fromkeys(self._labels, 0.0)
        for node, weight in weights.items():
            assert node.label
            totals[node.label] += max(weight, 0.0)
        total = sum(totals.values())
        return {label: weight / total for label, weight in totals.items()}, min(total * math.exp(peak), 1.0)

    def _add(self, text: str) -> Iterator[TokenNode]:
        """The last node of the text, and of the same after a space."""
        tokenizer = self._family.tokenizer
        for spelling in (text, f" {text}"):
            ids = tokenizer.encode_continuation(tokenizer.literal(spelling, also=(self._family.image_marker,)))
            if not ids or max(ids) >= self._vocabulary:
                raise RequestError(f"this model has no tokens for the choice {text!r}. Spell it another way.")
            self.longest = max(self.longest, len(ids))
            node = self.root
            for token in ids:
                node = node.children.setdefault(token, TokenNode(token))
            yield node

    def _ends(self) -> Iterator[tuple[TokenNode, TokenNode | None]]:
        """Each spelling's last node, with that of the longest other spelling that it begins with."""
        stack: list[tuple[TokenNode, TokenNode | None]] = [(self.root, None)]
        while stack:
            node, shorter = stack.pop()
            if node.label:
                yield node, shorter
            stack += ((child, node if node.label else shorter) for child in node.children.values())
