"""Two things that PDFium does not tell, read from a PDF's bytes: whether it was cut short, and /UserUnit."""

import os
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO

_CHUNK = 2**20
_OVERLAP = 64  # longer than anything sought
_LARGEST_OBJECT_STREAM = 16 * 2**20

_USER_UNIT = re.compile(rb"/UserUnit(?!\s+1(\.0*)?\s*[/>])")


def ends_mid_way(file: BinaryIO) -> bool:
    """Whether an object begins after the last trailer. Padding and other bytes there do no harm."""
    for start in reversed(range(0, file.seek(0, os.SEEK_END), _CHUNK)):
        file.seek(start)
        if marks := re.findall(rb"\d\s+obj\b|trailer|startxref|%%EOF", file.read(_CHUNK + _OVERLAP)):
            return bool(marks[-1].endswith(b"obj"))
    return True


def may_have_user_units(file: BinaryIO) -> bool:
    """False if no page has a /UserUnit other than 1, which spares copying each page to find out."""
    try:
        return any(_USER_UNIT.search(text) for text in _texts(file))
    except zlib.error:  # encrypted, most likely
        return True


def _texts(file: BinaryIO) -> Iterator[bytes]:
    """The file in pieces, and the object streams, in which dictionaries are compressed."""
    for start in range(0, file.seek(0, os.SEEK_END), _CHUNK):
        file.seek(start)
        yield (chunk := file.read(_CHUNK + _OVERLAP))
        for mark in re.finditer(rb"/ObjStm\b", chunk):
            file.seek(start + mark.end())
            if keyword := re.search(rb"stream\r?\n?", file.read(1024)):
                file.seek(start + mark.end() + keyword.end())
                inflater, text = zlib.decompressobj(), b""
                while not inflater.eof and (packed := file.read(2**14)):
                    if len(text := text + inflater.decompress(packed)) > _LARGEST_OBJECT_STREAM:
                        raise zlib.error
                yield text


def user_unit(saved: bytes) -> float:
    """The points in a unit of the one page that PDFium saved. It writes a dictionary's keys in order, on one line."""
    match = re.search(rb"/Type/Page(?:/[^\r\n]*?)?/UserUnit ([\d.]+)( 0 R)?", saved)
    if match and match[2]:
        match = re.search(rb"\n%s 0 obj\s+([\d.]+)" % match[1], saved)
    return (float(match[1]) or 1.0) if match else 1.0
