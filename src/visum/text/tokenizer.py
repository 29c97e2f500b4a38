"""Text to ids and back, with a user's text kept apart from control tokens."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from visum.text.markers import Markers, escape, unescape
from visum.text.spelling import (
    ByteLevelDecoder,
    SentencePieceDecoder,
    TextDecoder,
    byte_level_bytes,
    sentencepiece_bytes,
)
from visum.text.vocabulary import Vocabulary


class AddedToken(NamedTuple):
    """A token that is matched whole, before BPE. `lstrip` and `rstrip` swallow the white space beside it."""

    id: int
    text: str
    control: bool
    lstrip: bool = False
    rstrip: bool = False


class Tokenizer:
    """Never changes once built, so threads can share it."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        added: Iterable[AddedToken],
        *,
        bos_token: str | None,
        eos_token: str | None,
        adds_bos: bool,
    ) -> None:
        self.vocabulary = vocabulary
        self.added = {token.id: token for token in added}
        self.size = max(vocabulary.size, max(self.added, default=-1) + 1)
        self.bos_token = bos_token
        self.eos_token = eos_token
        self.adds_bos = adds_bos and bos_token is not None
        self._byte_level = vocabulary.pipeline.byte_level
        self._added_by_text = {token.text: token for token in self.added.values()}
        self._added_markers = Markers(self._added_by_text)
        self._controls = frozenset(token.text for token in self.added.values() if token.control)
        self._hidden: dict[tuple[frozenset[str], frozenset[str]], Markers] = {}

    def id_of(self, text: str) -> int | None:
        """The id of a whole vocabulary entry, special or not."""
        token = self._added_by_text.get(text)
        return token.id if token else self.vocabulary.id_of(text)

    def piece_of(self, token_id: int) -> str | None:
        """An entry as the vocabulary spells it."""
        if token := self.added.get(token_id):
            return token.text
        return self.vocabulary.piece_of(token_id) if 0 <= token_id < self.vocabulary.size else None

    def is_control(self, token_id: int) -> bool:
        return token_id in self.added and self.added[token_id].control

    def token_bytes(self, token_id: int) -> bytes:
        """What a token contributes in mid-text; nothing for an id that has no entry."""
        piece = self.piece_of(token_id) or ""
        if not self._byte_level:
            return sentencepiece_bytes(piece)
        return piece.encode() if token_id in self.added else byte_level_bytes(piece)

    def literal(self, text: str, *, keep: Collection[str] = (), also: Collection[str] = ()) -> str:
        """Escapes a user's text, so that `encode_stretches` reads it as ordinary text.

        Control tokens (but those in `keep`) and the strings in `also` can no longer be found in it, nor be completed
        by the text beside it.
        """
        kept, extra = key = frozenset(keep), frozenset(also)
        if key not in self._hidden:
            self._hidden[key] = Markers((self._controls - kept) | extra)
        return escape(text, self._hidden[key])

    def encode_stretches(self, stretches: Sequence[str]) -> list[list[int]]:
        """The ids of one prompt's stretches, as if a special token stood between each pair. Adds no BOS."""
        return [self._encode(stretch, first=index == 0) for index, stretch in enumerate(stretches)]

    def _encode(self, text: str, *, first: bool) -> list[int]:
        ids: list[int] = []
        done, previous = 0, None
        for start, spelling in self._added_markers.find(text):
            if start >= done:
                token = self._added_by_text[spelling]
                ids += self._encode_between(previous, text[done:start], token, first=first)
                ids.append(token.id)
                done, previous = start + len(spelling), token
        return ids + self._encode_between(previous, text[done:], None, first=first)

    def _encode_between(
        self, left: AddedToken | None, text: str, right: AddedToken | None, *, first: bool
    ) -> list[int]:
        text = unescape(text)
        if left and left.rstrip:
            text = text.lstrip()
        if right and right.lstrip:
            text = text.rstrip()
        return self.vocabulary.encode(text, first=first and left is None) if text else []

    def text_decoder(self) -> TextDecoder:
        if self._byte_level:
            return ByteLevelDecoder(self.token_bytes)
        return SentencePieceDecoder(self.piece_of, drop_space=self.vocabulary.pipeline.drops_space)

    def to_json(self) -> str:
        """A tokenizer.json, for libraries that build their own tokenizer. It adds no BOS."""
        added = [
            {"id": token_id, "content": text, "special": control, "lstrip": lstrip, "rstrip": rstrip}
            | {"single_word": False, "normalized": False}
            for token_id, text, control, lstrip, rstrip in sorted(self.added.values())
        ]
        stages = self.vocabulary.pipeline._asdict()
        return json.dumps({"version": "1.0", "added_tokens": added, **stages, "model": self.vocabulary.describe()})
