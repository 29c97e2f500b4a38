"""Text to ids and back, by the `tokenizers` library, with a user's text kept apart from control tokens."""

import gc
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers

from visum.errors import ContextError, ModelError
from visum.text.detokenizer import (
    ByteLevelDecoder,
    SentencePieceDecoder,
    TextDecoder,
    byte_level_bytes,
    sentencepiece_bytes,
)
from visum.text.markers import GUARD, Markers, check_unicode
from visum.text.pipeline import Pipeline

_SLICE = 16_384  # characters that are tokenised without letting other threads run
_ALWAYS_COUNTED = 32_768  # tokens: up to here an exact count is cheap, whatever the context


class AddedToken(NamedTuple):
    """A token that is matched whole, before BPE."""

    text: str
    control: bool


class Tokenizer:
    """Never changes once built, so threads can share it."""

    def __init__(
        self,
        library: tokenizers.Tokenizer,
        *,
        bos_token: str | None,
        eos_token: str | None,
        adds_bos: bool,
        end_ids: Collection[int] = (),
    ) -> None:
        """The library's special tokens are the control tokens. None may be `normalized`, or a guard would not hold."""
        self.pipeline = Pipeline.of(library)
        self.added = {i: AddedToken(t.content, t.special) for i, t in library.get_added_tokens_decoder().items()}
        self.size: int = max(library.get_vocab_size(with_added_tokens=False), max(self.added, default=-1) + 1)
        while library.id_to_token(self.size) is not None:  # the ids have gaps
            self.size += 1
        self.bos_token = bos_token
        self.eos_token = eos_token
        self.adds_bos = adds_bos and bos_token is not None
        self.end_ids = frozenset(end_ids)  # what ends a turn besides `eos_token`, by a GGUF file's word
        self._byte_level = self.pipeline.byte_level
        self._controls = frozenset(token.text for token in self.added.values() if token.control)
        self._markers: dict[tuple[frozenset[str], frozenset[str]], Markers] = {}
        self._library = library
        library.no_truncation()
        library.no_padding()
        own = [] if library.normalizer is None else [library.normalizer]
        library.normalizer = normalizers.Sequence([normalizers.Replace(GUARD, ""), *own])

    def id_of(self, text: str) -> int | None:
        """The id of a whole vocabulary entry, special or not."""
        token_id: int | None = self._library.token_to_id(text)
        return token_id

    def piece_of(self, token_id: int) -> str | None:
        """An entry as the vocabulary spells it."""
        if token := self.added.get(token_id):
            return token.text
        piece: str | None = self._library.id_to_token(token_id) if 0 <= token_id < 1 << 32 else None
        return piece

    def is_control(self, token_id: int) -> bool:
        return token_id in self.added and self.added[token_id].control

    def token_bytes(self, token_id: int) -> bytes:
        """What a token contributes in mid-text; nothing for an id that has no entry."""
        piece = self.piece_of(token_id) or ""
        if not self._byte_level:
            return sentencepiece_bytes(piece)
        return piece.encode() if token_id in self.added else byte_level_bytes(piece)

    def text_decoder(self) -> TextDecoder:
        if self._byte_level:
            return ByteLevelDecoder(self.token_bytes)
        return SentencePieceDecoder(self.piece_of, drop_space=self.pipeline.drops_space)

    def literal(self, text: str, *, keep: Collection[str] = (), also: Collection[str] = ()) -> str:
        """Escapes a user's text, so that `encode_stretches` reads it as ordinary text.

        Control tokens (but those in `keep`) and the strings in `also` can no longer be found in it, nor be completed
        by the text beside it.
        """
        kept, extra = key = frozenset(keep), frozenset(also)
        if key not in self._markers:
            self._markers[key] = Markers((self._controls - kept) | extra)
        return self._markers[key].escape(text)

    def encode_stretches(self, stretches: Sequence[str], *, limit: int | None = None) -> list[list[int]]:
        """The ids of one prompt's stretches, as if a special token stood between each pair. Adds no BOS.

        A text that is far past `limit` tokens raises ContextError before the rest of it is read.
        """
        for stretch in stretches:
            check_unicode(stretch)
        if limit is not None and sum(map(len, stretches)) > max(limit // 2, _SLICE):
            self._refuse_overlong(stretches, limit)
        return [self._encode_stretch(stretch, first=index == 0) for index, stretch in enumerate(stretches)]

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of a text that goes on from other tokens, and so gets no space in front. Control tokens count."""
        if not self._adds_space:
            return self._encode(text)
        return self._encode(f"\0{text}")[len(self._encode("\0")) :]  # no entry joins a NUL to what follows it

    @cached_property
    def _adds_space(self) -> bool:
        return b"".join(map(self.token_bytes, self._encode("a"))).startswith(b" ")

    def _refuse_overlong(self, stretches: Sequence[str], limit: int) -> None:
        count = 0
        for stretch in stretches:
            for start in range(0, len(stretch), _SLICE):
                count += len(self._encode(stretch[start : start + _SLICE]))
                # A cut adds a few tokens to a slice that has 64 or more, so a fifth of the count allows for them all.
                if (least := count * 4 // 5) > max(limit, _ALWAYS_COUNTED):
                    raise ContextError(least, limit, exact=False)

    def _encode_stretch(self, text: str, *, first: bool) -> list[int]:
        if self.pipeline.prepend_scheme != "first":
            return self._encode(text)
        # Only what stands at the very start of the library's input gets a space in front.
        if first or not self._controls:
            return self._encode(text.removeprefix(GUARD))
        return self._encode(min(self._controls) + GUARD + text)[1:]

    def _encode(self, text: str) -> list[int]:
        if len(text) <= _SLICE:
            return list(self._library.encode(text, add_special_tokens=False).ids)
        # This call releases the GIL, but starts a pool of threads.
        return list(self._library.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def describe(self) -> dict[str, Any]:
        """The content of a tokenizer.json that adds no BOS."""
        return dict(json.loads(self._library.to_str()), **self.pipeline._asdict(), post_processor=None)

    def to_json(self) -> str:
        """For libraries that build their own tokenizer."""
        return json.dumps(self.describe())


@contextmanager
def building(origin: str, remedy: str) -> Iterator[None]:
    """Surrounds the reading of a tokenizer's files, and turns whatever is wrong with them into a ModelError."""
    collecting = gc.isenabled()
    gc.disable()  # each merge is a short-lived container, and scanning those for cycles takes a fifth of the time
    try:
        yield
    except (ModelError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises bare Exceptions, and Rust panics that are not even those
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"the tokenizer in {origin} is damaged ({cause}). {remedy}") from error
    finally:
        if collecting:
            gc.enable()
