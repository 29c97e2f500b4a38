"""Good files that Pillow alone would refuse or misread."""

import numpy as np
import pytest
from media.samples import encode, noise, pillow, raw_tiff
from numpy.testing import assert_array_equal
from PIL import Image, PngImagePlugin

from visum.documents.inputs import Inputs
from visum.errors import ImageError
from visum.media.images import read_image
from visum.media.pages import Document, read_pages

PHOTO = noise(40, 56, 3)


@pytest.mark.parametrize("file_format", ["TIFF", "PNG", "JPEG", "BMP"])
@pytest.mark.parametrize(
    ("dpi", "size"),
    [
        ((204, 98), (56, 83)),
        ((204, 196), (56, 42)),
        ((100, 200), (112, 40)),
        ((300, 299), (56, 40)),
        ((72, 1), (56, 40)),
    ],
)
def test_pixels_are_made_square(file_format, dpi, size):
    data = encode(PHOTO, file_format, dpi=dpi)
    assert_array_equal(read_image(data), Image.fromarray(pillow(data)).resize(size, Image.BICUBIC))
    assert Document(data).size(1) == size


@pytest.mark.parametrize("file_format", ["TIFF", "PNG"])
def test_a_turned_fax_is_stretched_along_its_own_rows(file_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    expected = Image.fromarray(np.rot90(PHOTO, -1)).resize((80, 56), Image.BICUBIC)
    assert_array_equal(read_image(encode(PHOTO, file_format, dpi=(200, 100), exif=exif)), expected)


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("channels", "tags"),
    [
        (1, {262: [1]}),
        (1, {262: [0]}),
        (2, {262: [1], 338: [2]}),
        (3, {262: [2]}),
        (3, {262: [8]}),
        (4, {262: [2], 338: [0]}),
        (4, {262: [2], 338: [1]}),
        (4, {262: [2], 338: [2]}),
        (4, {262: [5]}),
    ],
)
def test_planar_tiffs_equal_interleaved_ones_or_are_refused_by_name(depth, channels, tags):
    samples = noise(9, 11, channels, dtype=depth)
    try:
        pixels = read_image(raw_tiff(samples, tags, planar=True))
    except ImageError as error:
        assert "TIFF layout" in str(error) and "planar" in str(error)
        assert channels == 2 or tags[262] == [8]
    else:
        assert_array_equal(pixels, read_image(raw_tiff(samples, tags)))


@pytest.mark.parametrize("compression", [1, 8])
def test_big_endian_floats(compression):
    data = raw_tiff((PHOTO[:, :, :1] / 255).astype(">f4"), {262: [1], 259: [compression]})
    assert_array_equal(read_image(data), PHOTO[:, :, [0, 0, 0]])


def test_big_endian_bigtiff_is_named():
    with pytest.raises(ImageError, match="big-endian BigTIFF"):
        read_image(b"MM\0+\0\x08\0\0" + (16).to_bytes(8) + bytes(16))


def test_uncompressed_ycbcr():
    stored = np.asarray(Image.fromarray(PHOTO).convert("YCbCr"))
    assert np.abs(read_image(raw_tiff(stored, {262: [6], 530: [1, 1]})) - PHOTO.astype(int)).max() <= 3


@pytest.mark.parametrize(
    ("samples", "tags", "layout"),
    [
        (np.zeros((4, 4, 3), np.float32), {262: [2]}, "32-bit float RGB"),
        (np.zeros((4, 4, 1), np.float64), {262: [1]}, "64-bit float grey"),
        (np.zeros((4, 4, 1), np.int8), {262: [1]}, "8-bit signed grey"),
        (np.zeros((4, 4, 9), np.uint8), {262: [1]}, "9 channels"),
        (np.zeros((4, 4, 3), np.uint8), {262: [2], 259: [50002]}, "compression 50002"),
        (np.zeros((4, 4, 3), np.uint8), {262: [2], 259: [50001]}, "compression 50001"),
    ],
)
def test_other_layouts_are_named_and_not_called_damaged(samples, tags, layout):
    with pytest.raises(ImageError, match=f"TIFF layout .*{layout}") as refusal:
        read_image(raw_tiff(samples, tags))
    assert "damaged" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["iTXt", "plain iTXt", "zTXt", "iCCP", "checksum"])
def test_a_pngs_metadata_does_not_stop_it(kind):
    text, exif, long = PngImagePlugin.PngInfo(), Image.Exif(), "x" * 2**21
    exif[0x0112] = 3
    text.add_text("Comment", "harbour")
    if kind.endswith("iTXt"):
        text.add_itxt("XML:com.adobe.xmp", long, zip=kind == "iTXt")
    if kind == "zTXt":
        text.add_text("Raw profile type xmp", long, zip=True)
    data = encode(PHOTO, "PNG", pnginfo=text, exif=exif, icc_profile=long.encode() if kind == "iCCP" else None)
    data = data.replace(b"harbour", b"harbor!") if kind == "checksum" else data
    assert_array_equal(read_image(data), np.rot90(PHOTO, 2))
    with pytest.raises(ImageError, match="truncated"):
        read_image(data[:-900])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"optimize": True}])
@pytest.mark.parametrize("photo", [PHOTO, np.pad(PHOTO[:16], ((0, 24), (0, 0), (0, 0)))], ids=["busy", "plain foot"])
def test_a_jpeg_needs_its_pixels_but_not_its_end_marker(options, photo):
    data = encode(photo, "JPEG", **options)
    for cut in (1, 2):
        assert_array_equal(read_image(data[:-cut]), pillow(data))
    for end in (data.rindex(b"\xff\xda"), data.rfind(b"\xff\xd3"), len(data) - 30, len(data) * 3 // 4):
        if end > 0:
            with pytest.raises(ImageError, match="truncated"):
                read_image(data[:end])


@pytest.mark.parametrize("head", [b"\xff\x0a\xb8\x03", b"\0\0\0\x0cJXL \r\n\x87\n\0\0\0\x14ftypjxl "])
def test_jpeg_xl_is_refused_by_name_even_in_a_folder(head, tmp_path):
    (tmp_path / "photo").write_bytes(head + bytes(99))
    for read in (read_image, read_pages):
        with pytest.raises(ImageError, match="JPEG XL"):
            read(tmp_path / "photo")
    inputs = Inputs()
    inputs.add(tmp_path)
    (item,) = inputs
    assert "JPEG XL" in item.error
