"""The pages of a TIFF file."""

from typing import Any, BinaryIO

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from visum.errors import ImageError
from visum.media.files import MAX_PAGES, file_size
from visum.media.pixels import Pixels, decoding, from_pil, shown_size

_THUMBNAIL_OR_MASK = 0b101  # bits of NewSubfileType
_OLD_STYLE_THUMBNAIL = 2  # a value of SubfileType
_UNCOMPRESSED, _PACKBITS = 1, 32773
_USUAL_COMPRESSIONS = (1, 2, 3, 4, 5, 7, 8, 32773, 32946)  # every build of libtiff for Pillow has these
_YCBCR = 6
# libtiff gives samples in the machine's byte order, and for these Pillow expects the file's.
_NATIVE_ORDER = {"F;32BF": "F;32NF", "I;16BS": "I;16NS", "I;32BS": "I;32NS"}
_COLOURS = {0: "white-is-zero", 1: "grey", 2: "RGB", 3: "palette", 5: "CMYK", 6: "YCbCr", 8: "Lab", 9: "Lab"}
_SAMPLES = {1: "unsigned", 2: "signed", 3: "float", 5: "complex", 6: "complex"}
_REMEDY = "Save it as PNG, or as a plain 8-bit or 16-bit RGB TIFF."


class _Reader(TiffImageFile):
    """Can stand on a frame whose layout Pillow lacks, which matters only if that frame is read."""

    supported = True

    def _setup(self) -> None:
        tags = self.tag_v2
        self.compression = tags.get(Tag.Compression, _UNCOMPRESSED)
        self.info.pop("icc_profile", None)
        if tags.get(Tag.SamplesPerPixel, 1) == 1:
            tags[Tag.PlanarConfiguration] = 1
        planar = tags.get(Tag.PlanarConfiguration) == 2
        if self.compression == _UNCOMPRESSED and (planar or tags.get(Tag.PhotometricInterpretation) == _YCBCR):
            # Pillow's own reader garbles these. It leaves a compressed frame to libtiff, which reads the real tag.
            tags[Tag.Compression] = _PACKBITS
        try:
            super()._setup()
            self.supported = not _is_misread(self.mode, tags)
        except (SyntaxError, KeyError):
            self.supported = False
            self._mode, self._size, self._tile_size, self.tile = "1", (1, 1), (1, 1), []
        if self.tile and self.use_load_libtiff and isinstance(arguments := self.tile[0].args, tuple):
            self.tile = [self.tile[0]._replace(args=(_NATIVE_ORDER.get(arguments[0], arguments[0]), *arguments[1:]))]


def _is_misread(mode: str, tags: Any) -> bool:
    """Layouts that Pillow takes, and gives wrong pixels for."""
    signed_bytes = mode == "L" and tags.get(Tag.SampleFormat) == (2,)
    return signed_bytes or (tags.get(Tag.PlanarConfiguration) == 2 and mode in ("LA", "PA", "LAB"))


class TiffPages:
    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream = stream
        self._reader: _Reader | None = None
        stream.seek(0)
        if stream.read(4) == b"MM\0+":  # Pillow takes it for a classic TIFF
            raise ImageError(f"{name} has a TIFF layout that visum does not read (big-endian BigTIFF). {_REMEDY}")
        with decoding(name):
            self._frames = self._find_pages(name)
        self.count = len(self._frames)
        if not self._frames:
            raise ImageError(f"{name} shows only a thumbnail, as camera raw files do. Export it as JPEG or PNG.")

    def size(self, index: int, dpi: float, name: str) -> tuple[int, int]:
        self._reader = self._seek(index, name)
        return shown_size(self._reader, name)

    def render(self, index: int, dpi: float, name: str) -> Pixels:
        reader = self._seek(index, name)
        shown_size(reader, name)
        if reader.mode not in ("P", "PA"):
            reader.palette = None  # Pillow keeps an earlier frame's
        if reader.tile:
            # Pillow applies its process-wide size limit only if it has to allocate the frame itself.
            reader.im = Image.new(reader.mode, (reader.tag_v2[Tag.ImageWidth], reader.tag_v2[Tag.ImageLength])).im
        try:
            pixels = from_pil(reader, name)
        except ImageError as error:
            if error.__cause__ and reader.compression not in _USUAL_COMPRESSIONS:
                raise self._unsupported(reader, name) from error
            raise
        self._reader = reader
        return pixels

    def _seek(self, index: int, name: str) -> _Reader:
        # A reader is kept only after a success: a failure leaves it half-way between two frames.
        reader, self._reader = self._reader, None
        with decoding(name):
            reader = reader or self._open()
            reader.seek(self._frames[index])
            if not reader.supported:
                raise self._unsupported(reader, name)
        return reader

    def _unsupported(self, reader: _Reader, name: str) -> ImageError:
        tags = reader.tag_v2
        starts = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets)
        if not starts or max(starts) >= file_size(self._stream):
            return ImageError(f"{name} is truncated or damaged (its pixels are missing). Download or save it again.")
        colour = tags.get(Tag.PhotometricInterpretation, 0)
        layout = [
            f"{tags.get(Tag.BitsPerSample, (1,))[0]}-bit {_SAMPLES.get(tags.get(Tag.SampleFormat, (1,))[0], 'raw')} "
            + _COLOURS.get(colour, f"colour model {colour}"),
            f"{tags.get(Tag.SamplesPerPixel, 1)} {'planar ' * (tags.get(Tag.PlanarConfiguration) == 2)}channels",
            f"compression {reader.compression}",
        ]
        return ImageError(f"{name} has a TIFF layout that visum does not read ({', '.join(layout)}). {_REMEDY}")

    def _open(self) -> _Reader:
        self._stream.seek(0)
        return _Reader(self._stream)

    def _find_pages(self, name: str) -> list[int]:
        reader = self._open()
        frames: list[int] = []
        for frame in range(MAX_PAGES + 1):
            try:
                reader.seek(frame)
            except EOFError:
                return frames
            tags = reader.tag_v2
            if not (
                tags.get(Tag.NewSubfileType, 0) & _THUMBNAIL_OR_MASK
                or tags.get(Tag.SubfileType) == _OLD_STYLE_THUMBNAIL
            ):
                frames.append(frame)
        raise ImageError(f"{name} has more pages than the limit of {MAX_PAGES:,}. Split it.")
