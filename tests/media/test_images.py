import io
import os
import struct
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from media.samples import encode, noise, pillow
from PIL import Image

from visum.errors import ImageError
from visum.media.images import read_image

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")

# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def png(width, height, depth, colour, rows=b"", key=b""):
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, height, depth, colour)]
    chunks += [b"tRNS" + key] * bool(key) + [b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def grey(values):
    return np.repeat(np.asarray(values, np.uint8)[:, :, None], 3, axis=2)


def on_white(colour, alpha):
    return np.rint(colour * (alpha / 255) + (255 - alpha)).astype(np.uint8)


def check(source, expected):
    pixels = read_image(source)
    assert pixels.flags.c_contiguous
    np.testing.assert_array_equal(pixels, expected, strict=True)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2100), (40, 30)])
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM"])
def test_content_decides_the_format(tmp_path, file_format, shape):
    data = encode(noise(*shape, 3), file_format)
    path = tmp_path / "scan 1, März.JPG"
    path.write_bytes(data)
    for source in (path, str(path), data, bytearray(data), memoryview(data)):
        check(source, pillow(data))


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    ("file_format", "options"),
    [("PNG", {}), ("WEBP", {"lossless": True}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})],
)
def test_orientation(orientation, file_format, options):
    upright = noise(5, 1030, 3)
    data = encode(STORED[orientation](upright), file_format, exif=exif(orientation), **options)
    check(data, upright)
    image = Image.open(io.BytesIO(data))
    check(image, upright)
    check(image, upright)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("file_format", ["JPEG", "AVIF"])
def test_orientation_of_lossy_formats(orientation, file_format):
    data = encode(noise(16, 24, 3), file_format, exif=exif(orientation))
    np.testing.assert_array_equal(STORED[orientation](read_image(data)), pillow(data))


def test_heic_is_turned_once():
    # Lossless, with orientation 6 both in EXIF and as a rotation of the container.
    stored = np.zeros((64, 96, 3), np.uint8)
    stored[:16, :32] = (255, 0, 0)
    check(Path(__file__).with_name("turned.heic"), np.rot90(stored, -1))


def test_heic_without_its_reader(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif.as_plugin", None)
    with pytest.raises(ImageError, match="is HEIC, which needs pillow-heif"):
        read_image(Path(__file__).with_name("turned.heic"))


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("tags", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\0\0", exif(0).tobytes(), exif(9).tobytes()])
def test_damaged_exif_is_ignored(file_format, tags):
    check(encode(noise(8, 9, 3), file_format, exif=tags), pillow(encode(noise(8, 9, 3), file_format)))


@pytest.mark.parametrize("channels", [2, 4])
def test_alpha_goes_on_white(channels):
    array = noise(9, 1030, channels)
    expected = np.broadcast_to(on_white(array[..., :-1], array[..., -1:]), (9, 1030, 3))
    for source in (array, array.astype(np.uint16) * 257, array / 255, Image.fromarray(array), encode(array, "PNG")):
        check(source, expected)


def test_palette_and_premultiplied_alpha():
    indexed = Image.frombytes("P", (2, 1), b"\0\1")
    indexed.putpalette([0, 0, 0, 10, 10, 10])
    check(encode(indexed, "PNG", transparency=0), grey([[255, 10]]))
    check(encode(indexed, "GIF", transparency=0), grey([[255, 10]]))
    check(encode(indexed, "PNG", transparency=bytes([51, 255])), grey([[204, 10]]))
    with_alpha = Image.frombytes("PA", (2, 1), bytes([0, 51, 1, 255]))
    with_alpha.putpalette([0, 0, 0, 10, 10, 10])
    check(with_alpha, grey([[204, 10]]))
    check(Image.new("RGBa", (1, 1), (7, 7, 7, 100)), grey([[162]]))
    check(Image.new("La", (1, 1), (7, 100)), grey([[162]]))


@pytest.mark.parametrize(
    ("depth", "colour", "row", "key", "second"),
    [
        (2, 0, b"\x60", b"\0\1", 170),
        (4, 0, b"\x12", b"\0\1", 34),
        (8, 0, b"\1\2", b"\0\1", 2),
        (16, 0, b"\1\2\1\3", b"\1\2", 1),
        (8, 2, b"\1\2\3\4\4\4", b"\0\1\0\2\0\3", 4),
        (16, 2, b"\1\2\3\4\5\6" + b"\7" * 6, b"\1\2\3\4\5\6", 7),
    ],
)
def test_colour_key(depth, colour, row, key, second):
    check(png(2, 1, depth, colour, b"\0" + row, key), grey([[255, second]]))


def test_deep_grey():
    deep = noise(6, 7, dtype=np.uint16)
    big_endian = Image.frombytes("I;16B", (7, 6), deep.astype(">u2").tobytes())
    floats = ((deep >> 8) / 255).astype(np.float32)
    sources = [deep, deep.astype(">u2"), big_endian, Image.fromarray(deep.astype(np.int32)), floats]
    sources += [encode(image, "TIFF") for image in (deep, big_endian, floats)]
    sources += [encode(deep, "PNG"), encode(deep, "PPM"), Image.fromarray((deep >> 8).astype(np.int32))]
    for source in sources:
        check(source, grey(deep >> 8))
    check(encode(deep, "TIFF", tiffinfo={262: 0}), 255 - grey(deep >> 8))


def test_cmyk_and_one_bit():
    check(encode(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF"), np.array([[[0, 255, 255]]], np.uint8))
    check(encode(Image.new("CMYK", (1, 1), (0, 0, 0, 255)), "JPEG"), grey([[0]]))
    bits = noise(9, 11) > 127
    check(bits, grey(bits * 255))
    check(encode(bits, "TIFF", compression="group4"), grey(bits * 255))


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "MPO"])
def test_first_frame(file_format):
    black, white = Image.new("RGB", (8, 8)), Image.new("RGB", (8, 8), "white")
    check(encode(black, file_format, save_all=True, append_images=[white], lossless=True), np.asarray(black))


def test_callers_image_is_unchanged_and_may_be_shared():
    stored = noise(300, 200, 3)
    image = Image.open(io.BytesIO(encode(stored, "PNG", exif=exif(6))))
    with ThreadPoolExecutor(4) as pool:
        for pixels in pool.map(read_image, [image] * 8):
            np.testing.assert_array_equal(pixels, np.rot90(stored, -1))
    np.testing.assert_array_equal(np.asarray(image), stored)
    assert image.getexif()[0x0112] == 6


def test_pipe(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[encode(noise(200, 200, 3), "PNG")], daemon=True).start()
    check(pipe, noise(200, 200, 3))


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF"])
def test_pillows_own_limit_plays_no_part(monkeypatch, file_format):
    data = encode(noise(1, 3000, 3).repeat(1100, axis=0), file_format)
    expected = pillow(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1_500_000)
    check(data, expected)
    assert Image.MAX_IMAGE_PIXELS == 1_500_000


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE HTML><p>Not found", "web page"),
        (b"<svg/>", "SVG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "not in a format"),
        (b"%PDF-1.7\n", "is a PDF.*visum.read_pages"),
        (png(40000, 30000, 1, 0), "40000x30000 pixels.*250 megapixels"),
        (png(1, 1_000_001, 1, 0), "1x1000001 pixels.*1,000,000 a side"),
        (b"GIF89a" + struct.pack("<HH", 10000, 9000), "10000x9000 pixels.*80 megapixels"),
        ("https://example.invalid/a.png", "URL"),
        (None, "NoneType"),
        (np.zeros((3, 8, 8), np.uint8), "channels last"),
        (np.zeros((1, 8, 8, 3), np.uint8), "one picture"),
        (np.zeros((0, 8, 3), np.uint8), "is empty"),
        (np.zeros((8, 8), np.int64), "int64"),
        (np.full((8, 8), 255.0), "255.*0..1"),
        (np.array([[0, np.nan]]), "NaN"),
        (Image.new("I", (1, 1), 70000), "70000"),
        (Image.new("RGB", (0, 4)), "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_refusals_name_the_input_and_the_cause(source, cause):
    with pytest.raises(ImageError, match=f"^upload 2 .*{cause}"):
        read_image(source, "upload 2")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "file_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "HEIC"]
)
def test_truncated(file_format):
    heic = Path(__file__).with_name("turned.heic")
    data = heic.read_bytes() if file_format == "HEIC" else encode(noise(64, 64, 3), file_format)
    for length in (20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(ImageError, match="truncated or damaged"):
            read_image(data[:length])


def test_unreadable_paths(tmp_path, monkeypatch):
    with pytest.raises(ImageError, match=r"gone\.png does not exist"):
        read_image(tmp_path / "gone.png")
    with pytest.raises(ImageError, match="is a folder"):
        read_image(tmp_path)
    (tmp_path / "a.png").write_bytes(encode(noise(2, 2), "PNG"))
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(ImageError, match="was closed"):
        read_image(image)

    def deny(*_):
        raise PermissionError

    with monkeypatch.context() as patch, pytest.raises(ImageError, match="permission denied"):
        patch.setattr(Path, "open", deny)  # file modes do not stop root
        read_image(tmp_path / "a.png")


def test_a_plain_picture_imports_only_its_own_reader(tmp_path):
    (tmp_path / "a").write_bytes(encode(noise(2, 2), "PNG"))
    code = (
        "import sys; from visum.media.pages import read_pages; list(read_pages(sys.argv[1]));"
        "print(*(m for m in sys.modules if m.endswith('ImagePlugin') or m in ('pillow_heif', 'pypdfium2')))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "a"]).split() == [b"PIL.PngImagePlugin"]
