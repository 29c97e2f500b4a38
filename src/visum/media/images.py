"""Read a picture as the user sees it."""

import io
import struct
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from visum.errors import ImageError
from visum.media.files import FileSource, check_readable, detect_format, display_name, open_file
from visum.media.pixels import Pixels, check_size, decoding, from_array, from_pil, shown_size

ImageSource = FileSource | Image.Image | NDArray[Any]

# Pillow's GIF reader applies its own limit of 89 megapixels while it parses the header.
MAX_GIF_PIXELS = 80_000_000

_READ_PAGES = "Turn them into pictures with visum.read_pages, or use `visum batch`."

# Used directly: Image.open applies Pillow's process-wide size limit, and may import every plugin.
_READERS = {
    "JPEG": ("PIL.JpegImagePlugin", "JpegImageFile"),
    "PNG": ("PIL.PngImagePlugin", "PngImageFile"),
    "WebP": ("PIL.WebPImagePlugin", "WebPImageFile"),
    "GIF": ("PIL.GifImagePlugin", "GifImageFile"),
    "BMP": ("PIL.BmpImagePlugin", "BmpImageFile"),
    "AVIF": ("PIL.AvifImagePlugin", "AvifImageFile"),
    "HEIC": ("pillow_heif.as_plugin", "HeifImageFile"),
    "JPEG 2000": ("PIL.Jpeg2KImagePlugin", "Jpeg2KImageFile"),
    "PNM": ("PIL.PpmImagePlugin", "PpmImageFile"),
}
# For files that viewers show and Pillow refuses. Each gives other bytes to try, or None.
_MENDERS = {"JPEG": ("visum.media.jpeg", "with_end_marker"), "PNG": ("visum.media.png", "without_metadata")}

Result = TypeVar("Result")

# Two requests may hold the same PIL image, and Pillow's lazy loading is not thread-safe.
_CALLERS_IMAGE_LOCK = threading.Lock()


def read_image(source: ImageSource, name: str | None = None) -> Pixels:
    """Upright, opaque [height, width, 3] sRGB. `name` is what an ImageError calls the picture.

    An array that already has this form is returned without a copy.
    """
    name = display_name(source, name)
    if isinstance(source, np.ndarray):
        return from_array(source, name)
    if isinstance(source, Image.Image):
        with _CALLERS_IMAGE_LOCK:
            _check_loadable(source, name)
            return from_pil(source, name)
    with open_file(source, name) as stream:
        return read_stream(stream, name)


def read_stream(stream: BinaryIO, name: str) -> Pixels:
    """Like read_image, for a file that is already open."""
    file_format = detect_format(stream, name)
    check_readable(file_format, name)
    if file_format == "PDF":
        raise ImageError(f"{name} is a PDF, which has pages. {_READ_PAGES}")
    if file_format == "TIFF":
        from visum.media.tiff import TiffPages

        pages = TiffPages(stream, name)
        if pages.count > 1:
            raise ImageError(f"{name} is a TIFF of {pages.count} pages. {_READ_PAGES}")
        return pages.render(0, 0, name)
    return _read(stream, file_format, name, from_pil)


def read_size(stream: BinaryIO, name: str) -> tuple[int, int]:
    """The width and height in the header of a picture that is no PDF or TIFF."""
    return _read(stream, detect_format(stream, name), name, shown_size)


def _read(stream: BinaryIO, file_format: str, name: str, use: Callable[[Image.Image, str], Result]) -> Result:
    try:
        return use(_open(stream, file_format, name), name)
    except ImageError as error:
        if file_format not in _MENDERS or error.__cause__ is None:
            raise
        refusal = str(error)  # the error itself holds the half-decoded picture
    module, mend = _MENDERS[file_format]
    stream.seek(0)
    if (mended := getattr(import_module(module), mend)(stream.read())) is None:
        raise ImageError(refusal)
    return use(_open(io.BytesIO(mended), file_format, name), name)


def _open(stream: BinaryIO, file_format: str, name: str) -> Image.Image:
    module, reader = _READERS[file_format]
    try:
        open_image: Callable[[BinaryIO], Image.Image] = getattr(import_module(module), reader)
    except ModuleNotFoundError as error:  # pillow-heif may be left out for its licence
        package = module.partition(".")[0].replace("_", "-")
        raise ImageError(f"{name} is {file_format}, which needs {package}. Install that package.") from error
    with decoding(name):
        if file_format == "GIF":
            width, height = struct.unpack("<6xHH", stream.read(10))
            check_size(max(width, 1), max(height, 1), name, MAX_GIF_PIXELS)
            stream.seek(0)
        return open_image(stream)


def _check_loadable(image: Image.Image, name: str) -> None:
    if not getattr(image, "tile", None):
        return
    if image.format == "EPS":
        raise ImageError(f"{name} is PostScript, which is a program. Convert it to PNG or PDF.")
    if getattr(image, "fp", None) is None:
        raise ImageError(f"{name} was closed before its pixels were read. Call load() while it is open.")
