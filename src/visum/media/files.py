"""Open a picture or document given as a path or as bytes, and tell its format from its content."""

import io
import os
import re
from pathlib import Path
from typing import BinaryIO, Literal

from visum.errors import ImageError

FileSource = str | os.PathLike[str] | bytes | bytearray | memoryview

MAX_FILE_BYTES = 2 * 2**30
MAX_PAGES = 10_000
HEAD_BYTES = 1024  # that tell a format

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}.\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    # The first brand may name only the container; the list that follows names the codec.
    "AVIF": rb"....ftyp(....){0,9}avi[fs]",
    "HEIC": rb"....ftyp(m[is]f1|(....){0,9}he[iv][cxms])",
    "JPEG 2000": rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
    "PNM": rb"P[1-6]\s",
    "PDF": rb".*%PDF-\d",  # viewers allow other bytes before the header
}
# Known so that they are refused by name, and not passed over in a folder.
_UNREAD_SIGNATURES = {
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n",
    "JPEG XR": rb"II\xbc[\0\1]",
    "DjVu": rb"AT&TFORM",
    "OpenEXR": rb"v/1\x01",
    "QOI": rb"qoif\0",
}
# Refused by name, and passed over in a folder.
_AUDIO_SIGNATURES = {
    "WAV": rb"(RIFF|RF64)....WAVE",
    "MP3": rb"ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "AAC": rb"\xff[\xf0\xf1\xf8\xf9]",
    "M4A": rb"....ftypM4[AB] ",
    "FLAC": rb"fLaC",
    "Ogg": rb"OggS.{24,64}(OpusHead|\x01vorbis|\x7fFLAC|Speex)",
    "AIFF": rb"FORM....AIF[FC]",
    "AMR": rb"#!AMR",
}
# Tried last, since pictures and audio come in some of the same containers.
_VIDEO_SIGNATURES = {
    "MP4": rb"....(ftyp(?!crx )|moov|mdat)|\0\0..(wide|free|skip)",  # crx is Canon's raw photograph
    "Matroska": rb"\x1a\x45\xdf\xa3",
    "AVI": rb"RIFF....AVI ",
    "MPEG-TS": rb"G(.{187}G){4}|....G(.{191}G){4}",
    "MPEG-PS": rb"\0\0\x01\xba",
    "FLV": rb"FLV\x01",
    "WMV": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "Ogg": rb"OggS",
    "MXF": rb"\x06\x0e\x2b\x34\x02\x05\x01\x01",
}

Medium = Literal["picture", "audio", "video"]  # a document counts as a picture
_MEDIA: dict[Medium, dict[str, bytes]] = {
    "picture": _UNREAD_SIGNATURES | _SIGNATURES,
    "audio": _AUDIO_SIGNATURES,
    "video": _VIDEO_SIGNATURES,
}


def display_name(source: object, name: str | None) -> str:
    """What messages call the source."""
    if name is not None:
        return name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"


def open_file(source: FileSource, name: str) -> BinaryIO:
    """A seekable stream of the source's bytes, which the caller closes."""
    if isinstance(source, str | os.PathLike):
        stream = open_path(source, name)
    elif isinstance(source, bytes | bytearray | memoryview):
        stream = io.BytesIO(source if isinstance(source, bytes) else bytes(source))
    elif hasattr(source, "read"):
        raise ImageError(f"{name} is an open file. Give its path, or the bytes from its read().")
    else:
        raise ImageError(
            f"{name} is of type {type(source).__name__}. "
            "Give a path or bytes; a single picture may also be a PIL image or a NumPy array."
        )
    if file_size(stream) > MAX_FILE_BYTES:
        stream.close()
        raise ImageError(f"{name} is larger than the limit of {MAX_FILE_BYTES:,} bytes. Split it or compress it.")
    return stream


def file_size(stream: BinaryIO) -> int:
    return stream.seek(0, os.SEEK_END)


def medium_of(head: bytes) -> tuple[Medium | None, str]:
    """What a file's first bytes say that it holds, and the name of its format."""
    for medium, signatures in _MEDIA.items():
        for file_format, signature in signatures.items():
            if re.match(signature, head, re.DOTALL):
                return medium, file_format
    return None, ""


def detect_format(stream: BinaryIO, name: str) -> str:
    """The name of a picture's or document's format. Leaves the stream at its start."""
    stream.seek(0)
    medium, file_format = medium_of(head := stream.read(HEAD_BYTES))
    stream.seek(0)
    if medium == "picture":
        return file_format
    if medium == "audio":
        raise ImageError(f"{name} is audio ({file_format}), which visum does not take. Give a transcript as text.")
    if medium == "video":
        raise ImageError(f"{name} is a video, not a picture. Give it with --video, videos= or a video_url part.")
    if not head:
        raise ImageError(f"{name} is empty (0 bytes). Download or save it again.")
    if b"<svg" in head and b"<html" not in head.lower():
        raise ImageError(f"{name} is an SVG drawing, which has no pixels. Export it as PNG.")
    if re.search(rb"<(!doctype html|html|head|body)\b", head, re.IGNORECASE):
        raise ImageError(f"{name} is a web page (HTML), not a picture. Download the picture itself.")
    raise ImageError(f"{name} is not in a format that visum reads. Convert it to one of {', '.join(_SIGNATURES)}.")


def check_readable(file_format: str, name: str) -> None:
    if file_format in _UNREAD_SIGNATURES:
        raise ImageError(f"{name} is in the {file_format} format, which visum does not read. Convert it to PNG.")


def open_path(path: str | os.PathLike[str], name: str) -> BinaryIO:
    if isinstance(path, str) and re.match(r"https?://|file://|data:[\w/+.-]*[;,]", path):
        raise ImageError(f"{name[:100]} is a URL, not a file. Save it, then give its path or its bytes.")
    try:
        stream = Path(path).open("rb")  # noqa: SIM115
        if stream.seekable():
            return stream
        with stream:
            return drain(stream)
    except FileNotFoundError:
        raise ImageError(f"{name[:300]} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise ImageError(f"{name} is a folder. Name a file in it, or use `visum batch` for the whole folder.") from None
    except PermissionError:
        raise ImageError(f"{name} cannot be read: permission denied. Give this user read access to it.") from None
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ImageError(f"{name[:300]} cannot be read ({cause}). Check the path.") from None


def drain(pipe: BinaryIO) -> BinaryIO:
    """What it gives, until that is past the limit."""
    content = io.BytesIO()
    while content.tell() <= MAX_FILE_BYTES and (chunk := pipe.read(2**20)):
        content.write(chunk)
    return content
