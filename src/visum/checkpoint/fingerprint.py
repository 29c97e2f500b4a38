"""Telling files apart by their content, quickly. Batch results record these digests, so they must not change."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from visum.errors import ModelError

_HEAD_BYTES = 16 << 20  # covers a GGUF file's settings and vocabulary
_SAMPLES, _SAMPLE_BYTES = 2048, 4096


def digest_of(paths: Iterable[Path]) -> str:
    """Of those that exist, whatever they are called. It reads at most 24 MiB of each."""
    try:
        return hashlib.sha256(b"".join(_sample(path) for path in paths if path.is_file())).hexdigest()
    except OSError as error:
        raise ModelError(f"{error.filename}: cannot be read ({error.strerror}). Check its permissions.") from error


def stamp_of(paths: Iterable[Path]) -> list[tuple[int, int, int]]:
    """Without reading them. Any write moves a file's change time, which no program can set back."""
    statuses = [path.stat() for path in paths if path.is_file()]
    return [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]


def _sample(path: Path) -> bytes:
    """The digest of a file's size, its head, and evenly spread samples of the rest, the last of which ends the file."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(size.to_bytes(8, "little"))
        while file.tell() < _HEAD_BYTES and (chunk := file.read(1 << 20)):
            digest.update(chunk)
        if size > _HEAD_BYTES:
            for sample in range(1, _SAMPLES + 1):
                file.seek(_HEAD_BYTES + (size - _HEAD_BYTES) * sample // _SAMPLES - _SAMPLE_BYTES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
