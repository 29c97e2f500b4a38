"""Pillow refuses a whole PNG for metadata that is large or has a wrong checksum, which viewers pass over."""

import struct
import zlib

_DISPENSABLE = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_PILLOWS_MOST = 2**20  # bytes in a chunk, once inflated
_MOST_KEPT = 16


def without_metadata(data: bytes) -> bytes | None:
    """The file without the metadata that Pillow may refuse, or None if it has none. The rest can hold a rotation."""
    view, position, kept = memoryview(data), 8, 0
    mended = bytearray(view[:8])
    while position + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        chunk = view[position : position + 12 + length]
        position += len(chunk)
        if kind[:1].islower() and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            continue
        if kind in _DISPENSABLE:
            if (kind != b"iCCP" and kept >= _MOST_KEPT) or _is_large(kind, bytes(chunk[8:-4])):
                continue
            kept += 1
        mended += chunk
    mended += view[position:]
    return bytes(mended) if len(mended) < len(data) else None


def _is_large(kind: bytes, body: bytes) -> bool:
    _keyword, _, text = body.partition(b"\0")
    if len(text) > _PILLOWS_MOST or kind == b"tEXt" or (kind == b"iTXt" and text[:1] == b"\0"):
        return len(text) > _PILLOWS_MOST
    packed = text[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else text[1:]
    try:
        return len(zlib.decompressobj().decompress(packed, _PILLOWS_MOST)) == _PILLOWS_MOST
    except zlib.error:
        return True
