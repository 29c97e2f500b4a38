"""From vocabulary entries back to bytes and streamed text."""

import codecs
import re
from collections.abc import Callable
from typing import Protocol

SPACE = "▁"  # SentencePiece's spelling of a space
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a printable Latin-1 byte as itself, and the others, in order, from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}


def byte_level_piece(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF)


def byte_level_bytes(piece: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, piece))
    except KeyError:
        return piece.encode()


def is_byte_piece(piece: str) -> bool:
    return _BYTE_PIECE.fullmatch(piece) is not None


def sentencepiece_bytes(piece: str) -> bytes:
    return bytes.fromhex(piece[3:5]) if is_byte_piece(piece) else piece.replace(SPACE, " ").encode()


class TextDecoder(Protocol):
    """Turns one answer's ids into text as they come, never splitting a character."""

    def push(self, token_id: int, /) -> str: ...

    def flush(self) -> str: ...


class ByteLevelDecoder:
    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token_id: int, /) -> str:
        return self._utf8.decode(self._token_bytes(token_id))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class SentencePieceDecoder:
    """Holds a run of byte tokens until it ends: if any of it is invalid, the reference replaces every byte of it."""

    def __init__(self, piece_of: Callable[[int], str | None], *, drop_space: bool) -> None:
        self._piece_of = piece_of
        self._drop_space = drop_space
        self._run = bytearray()

    def push(self, token_id: int, /) -> str:
        piece = self._piece_of(token_id)
        if piece is None:
            return ""
        if is_byte_piece(piece):
            self._run += sentencepiece_bytes(piece)
            return ""
        return self._show(self._end_run() + piece.replace(SPACE, " "))

    def flush(self) -> str:
        return self._show(self._end_run())

    def _end_run(self) -> str:
        run, self._run = self._run, bytearray()
        try:
            return run.decode()
        except UnicodeDecodeError:
            return "\ufffd" * len(run)

    def _show(self, text: str) -> str:
        if text and self._drop_space:
            self._drop_space = False
            return text.removeprefix(" ")
        return text
