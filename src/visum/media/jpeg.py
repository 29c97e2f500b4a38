"""Tell a JPEG that lacks only its end marker from one that lacks pixels."""

import io
import re
import zlib
from itertools import product

from PIL.JpegImagePlugin import JpegImageFile

END_MARKER = b"\xff\xd9"

_MARKER = re.compile(rb"\xff([^\x00\xd0-\xd8\xff])")  # not a stuffed byte, a restart or padding
_FRAMES = (b"\xc0", b"\xc1", b"\xc2", b"\xc9", b"\xca")
# What could follow a cut: coded data, whichever restart marker is due, and more data.
_FILLER = b"".join(bytes(range(37, 255, 7)) + bytes([0xFF, 0xD0 + n % 8]) for n in range(9))


def with_end_marker(data: bytes) -> bytes | None:
    """The mended file, or None if that is not all that it lacks."""
    data = data.rstrip(b"\xff")
    try:
        # libjpeg makes up what is missing. If nothing is, then what follows the data has no effect on the pixels.
        whole = _has_every_scan(data) and _checksum(data + END_MARKER) == _checksum(data + _FILLER + END_MARKER)
    except (OSError, SyntaxError, IndexError):
        return None
    return data + END_MARKER if whole else None


def _has_every_scan(data: bytes) -> bool:
    """Whether scans begin for the last bit of each of the 64 coefficients of each component."""
    missing, position = None, 2
    while (marker := _MARKER.search(data, position)) and marker[0] != END_MARKER:
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        segment = data[marker.end() + 2 : position]
        if marker[1] in _FRAMES:
            missing = set(product(segment[6::3], range(64)))
        elif marker[1] == b"\xda" and missing and not segment[-1] & 0xF:
            missing -= set(product(segment[1:-3:2], range(segment[-3], segment[-2] + 1)))
    return missing == set()


def _checksum(data: bytes) -> int:
    image, checksum = JpegImageFile(io.BytesIO(data)), 0
    for top in range(0, image.height, 16):
        checksum = zlib.crc32(image.crop((0, top, image.width, top + 16)).tobytes(), checksum)
    return checksum
