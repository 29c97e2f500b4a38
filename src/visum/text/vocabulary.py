"""Cuts ordinary text into vocabulary entries: by a list of merges, or by SentencePiece's scores."""

import copy
import gc
import heapq
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import tokenizers

from visum.text.pipeline import Pipeline, find_step
from visum.text.spelling import SPACE


@contextmanager
def collector_paused() -> Iterator[None]:
    """Loading makes a short-lived container for each merge, and scanning those for cycles takes a fifth of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Vocabulary(Protocol):
    """Knows nothing of added tokens, so no text can spell one."""

    pipeline: Pipeline
    size: int

    def id_of(self, piece: str) -> int | None: ...

    def piece_of(self, token_id: int) -> str | None: ...

    def encode(self, text: str, *, first: bool) -> list[int]:
        """The ids of a text between added tokens; `first` if it opens the prompt."""

    def describe(self) -> dict[str, Any]:
        """The `model` entry of a tokenizer.json."""


class MergeVocabulary:
    """Raises ValueError or TypeError if the parts do not make a tokenizer."""

    def __init__(self, pipeline: Pipeline, ids: dict[str, int], merges: Sequence[Any], **options: Any) -> None:
        self.pipeline = pipeline
        self.size = max(ids.values()) + 1
        pairs = _pairs(merges)
        try:
            model = tokenizers.models.BPE(ids, pairs, **options)
            self._first = self._later = _assemble(pipeline, model)
            if pipeline.prepend_scheme == "first":
                later = copy.deepcopy(pipeline)
                (find_step(later.pre_tokenizer, "Metaspace") or {})["prepend_scheme"] = "never"
                self._later = _assemble(later, model)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a bad merge raises a bare Exception, or a Rust panic that is not even one
            raise ValueError(str(error)) from error

    def id_of(self, piece: str) -> int | None:
        token_id: int | None = self._first.token_to_id(piece)
        return token_id

    def piece_of(self, token_id: int) -> str | None:
        piece: str | None = self._first.id_to_token(token_id)
        return piece

    def encode(self, text: str, *, first: bool) -> list[int]:
        return list((self._first if first else self._later).encode(text).ids)

    def describe(self) -> dict[str, Any]:
        return dict(json.loads(self._first.to_str())["model"])


def _pairs(merges: Sequence[Any]) -> list[Any]:
    """Merges come as "left right" or as ["left", "right"]."""
    if not merges or not isinstance(merges[0], str):
        return list(map(tuple, merges))
    halves = " ".join(merges).split(" ")
    if len(halves) != 2 * len(merges):
        raise ValueError("a merge does not have two parts")
    return list(zip(halves[::2], halves[1::2], strict=True))


def _assemble(pipeline: Pipeline, model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(json.dumps({**pipeline._asdict(), "model": empty}))
    tokenizer.model = model
    return tokenizer


class ScoreVocabulary:
    """SentencePiece BPE as a GGUF holds it.

    A list of merges is slow to derive and cannot say "leftmost on a tie", so the scores are used directly.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        pieces: Sequence[str],
        ids: dict[str, int],
        scores: Sequence[float],
        reserved: frozenset[int],
        unknown: int,
    ) -> None:
        """`reserved` holds the ids that joining may not produce."""
        self.pipeline = pipeline
        self.size = max(ids.values()) + 1
        self.scores = scores
        self._pieces = pieces
        self._ids = ids
        self._reserved = reserved
        self._unknown = unknown

    def id_of(self, piece: str) -> int | None:
        return self._ids.get(piece)

    def piece_of(self, token_id: int) -> str | None:
        piece = self._pieces[token_id]
        return piece if piece in self._ids else None

    def encode(self, text: str, *, first: bool) -> list[int]:
        text = text.replace(" ", SPACE)
        scheme = self.pipeline.prepend_scheme
        if scheme is None:
            prefix = self.pipeline.drops_space
        else:
            prefix = (scheme == "always" or (scheme == "first" and first)) and not text.startswith(SPACE)
        ids = []
        for piece in self._join(SPACE + text if prefix else text):
            if (token_id := self._ordinary_id(piece)) is not None:
                ids.append(token_id)
            else:
                ids += [self._ids.get(f"<0x{byte:02X}>", self._unknown) for byte in piece.encode()]
        return ids

    def _ordinary_id(self, piece: str) -> int | None:
        token_id = self._ids.get(piece)
        return None if token_id in self._reserved else token_id

    def _join(self, text: str) -> list[str]:
        """Starting from characters, joins the adjacent pair with the best score, the leftmost on a tie."""
        end_of = {start: start + 1 for start in range(len(text))}
        start_of = {start + 1: start for start in range(len(text))}
        queue: list[tuple[float, int, int, int]] = []

        def offer(middle: int) -> None:
            if 0 < middle < len(text):
                start, end = start_of[middle], end_of[middle]
                if (token_id := self._ordinary_id(text[start:end])) is not None:
                    heapq.heappush(queue, (-self.scores[token_id], start, middle, end))

        for middle in range(len(text)):
            offer(middle)
        while queue:
            _, start, middle, end = heapq.heappop(queue)
            if end_of.get(start) == middle and end_of.get(middle) == end:
                del end_of[middle]
                end_of[start], start_of[end] = end, start
                offer(start)
                offer(end)
        return [text[start:end] for start, end in end_of.items()]

    def describe(self) -> dict[str, Any]:
        ordinary = {piece: token_id for piece, token_id in self._ids.items() if token_id not in self._reserved}
        merges = [
            [piece[:cut], piece[cut:]]
            for piece in sorted(ordinary, key=lambda piece: -self.scores[ordinary[piece]])
            for cut in range(1, len(piece))
            if piece[:cut] in ordinary and piece[cut:] in ordinary
        ]
        unknown = self._pieces[self._unknown]
        return {"type": "BPE", "vocab": self._ids, "merges": merges, "byte_fallback": True, "unk_token": unknown}
