"""The pages of a TIFF file."""

from contextlib import suppress
from typing import BinaryIO

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from visum.errors import ImageError
from visum.media.files import MAX_PAGES
from visum.media.pixels import Pixels, check_size, decoding, from_pil

_THUMBNAIL_OR_MASK = 0b101  # bits of NewSubfileType
_OLD_STYLE_THUMBNAIL = 2  # a value of SubfileType


class TiffPages:
    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream = stream
        self._reader: TiffImageFile | None = None
        with decoding(name):
            self._frames = self._find_pages(name)
        self.count = len(self._frames)
        if not self._frames:
            raise ImageError(f"{name} shows only a thumbnail, as camera raw files do. Export it as JPEG or PNG.")

    def read(self, index: int, name: str) -> Pixels:
        # A reader is kept only after a success: a failure leaves it half-way between two frames.
        reader, self._reader = self._reader, None
        with decoding(name):
            reader = reader or self._open()
            reader.seek(self._frames[index])
            check_size(*reader.size, name)
            if reader.mode not in ("P", "PA"):
                reader.palette = None  # Pillow keeps an earlier frame's
            if reader.tile:
                # Pillow applies its process-wide size limit only if it has to allocate the frame itself.
                reader.im = Image.new(reader.mode, (reader.tag_v2[IMAGEWIDTH], reader.tag_v2[IMAGELENGTH])).im
        pixels = from_pil(reader, name)
        self._reader = reader
        return pixels

    def _open(self) -> TiffImageFile:
        self._stream.seek(0)
        return TiffImageFile(self._stream)

    def _find_pages(self, name: str) -> list[int]:
        reader = self._open()
        frames: list[int] = []
        for frame in range(MAX_PAGES + 1):
            try:
                with suppress(SyntaxError):  # a pixel layout that Pillow lacks matters only if that frame is read
                    reader.seek(frame)
            except EOFError:
                return frames
            tags = reader.tag_v2
            if not (
                tags.get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK
                or tags.get(ExifTags.Base.SubfileType) == _OLD_STYLE_THUMBNAIL
            ):
                frames.append(frame)
        raise ImageError(f"{name} has more pages than the limit of {MAX_PAGES:,}. Split it.")
