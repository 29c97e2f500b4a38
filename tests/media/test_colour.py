"""Colour profiles, and the background behind transparency."""

import struct
from itertools import product

import numpy as np
import pytest
from media.samples import encode, noise
from PIL import Image, ImageCms, ImageDraw

from visum.media.images import read_image

D50 = (0.9642, 1, 0.8249)
# The XYZ of each primary under D50, as columns.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
ADOBE_RGB = np.array([[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]])


def fixed(*values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def profile(space, tags, kind=b"mntr", connection=b"XYZ "):
    tags = tags | {b"wtpt": b"XYZ " + bytes(4) + fixed(*D50)}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, value in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(value))
        body += value + bytes(-len(value) % 4)
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(body), 0x02100000, kind, space, connection, b"acsp")
    return (header + fixed(*D50)).ljust(128, b"\0") + table + body


def gamma(value):
    return b"curv" + struct.pack(">4xIH", 1, round(value * 256))


WIDE = profile(
    b"RGB ",
    {name + b"XYZ": b"XYZ " + bytes(4) + fixed(*xyz) for name, xyz in zip([b"r", b"g", b"b"], ADOBE_RGB.T, strict=True)}
    | {name + b"TRC": gamma(2.2) for name in (b"r", b"g", b"b")},
)
COLOUR = (180, 90, 60)


def srgb(linear):
    return 255 * (1.055 * np.asarray(linear) ** (1 / 2.4) - 0.055)


def check_colour(source, expected, tolerance=1.5):
    assert np.abs(read_image(source) - np.asarray(expected, float)).max() <= tolerance


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_wide_gamut(file_format):
    expected = srgb(np.linalg.solve(SRGB, ADOBE_RGB @ (np.array(COLOUR) / 255) ** 2.2))
    assert np.abs(expected - COLOUR).max() > 15
    options = {} if file_format == "TIFF" else {"quality": 100}
    check_colour(encode(Image.new("RGB", (8, 8), COLOUR), file_format, icc_profile=WIDE, **options), expected, 3)


def test_a_profile_with_a_palette_or_transparency():
    expected = srgb(np.linalg.solve(SRGB, ADOBE_RGB @ (np.array(COLOUR) / 255) ** 2.2))
    check_colour(encode(Image.new("P", (2, 2), COLOUR), "PNG", icc_profile=WIDE), expected)
    check_colour(encode(Image.new("RGBA", (2, 2), (*COLOUR, 102)), "PNG", icc_profile=WIDE), expected * 0.4 + 153)
    check_colour(encode(Image.new("RGB", (2, 2), COLOUR), "PNG", icc_profile=WIDE, transparency=COLOUR), 255, 0)


@pytest.mark.parametrize(("mode", "value"), [("L", 64), ("LA", (64, 255)), ("I;16", 64 * 257)])
def test_a_grey_profile(mode, value):
    linear = profile(b"GRAY", {b"kTRC": gamma(1)})
    check_colour(encode(Image.new(mode, (2, 2), value), "PNG", icc_profile=linear), srgb(64 / 255))


@pytest.mark.parametrize("file_format", ["JPEG", "TIFF"])
def test_a_cmyk_profile(file_format):
    # A press whose inks are all grey: cyan alone gives a lightness of 60, and black gives 0.
    corners = b"".join(bytes([0 if k else 153 if c else 255, 128, 128]) for c, _, _, k in product((0, 1), repeat=4))
    ramp = bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + fixed(*np.eye(3).flat) + ramp * 4 + corners + ramp * 3
    press = profile(b"CMYK", {b"A2B0": table}, b"prtr", b"Lab ")
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    check_colour(encode(cyan, file_format, icc_profile=press), srgb((76 / 116) ** 3), 3)


@pytest.mark.parametrize(
    "icc",
    [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), WIDE[:150], profile(b"GRAY", {})],
    ids=["sRGB", "damaged", "for other channels"],
)
def test_profiles_that_change_nothing(icc):
    np.testing.assert_array_equal(read_image(encode(noise(30, 30, 3), "PNG", icc_profile=icc)), noise(30, 30, 3))


def artwork(*inks, card=None, size=(200, 90), **style):
    image = Image.new("RGBA", size)
    draw = ImageDraw.Draw(image)
    if card:
        draw.rounded_rectangle((20, 0, 150, 60), 9, card)
    for line, ink in enumerate(inks):
        draw.text((30, 5 + 26 * line), "DOCK 14", ink, font_size=24, **style)
    return image


@pytest.mark.parametrize(
    ("image", "background"),
    [
        (artwork("white"), 0),
        (artwork("#f0f0e0"), 0),
        (artwork("white", size=(2500, 1100)), 0),
        (artwork("white", "red"), 0),
        (artwork("white", "black"), 128),
        (artwork("black"), 255),
        (artwork("orange"), 255),
        (artwork("black", "black", card="white"), 255),
        (artwork("white", card="navy"), 255),
        (artwork("white", stroke_width=2, stroke_fill="black"), 255),
        (artwork("black", stroke_width=2, stroke_fill="white"), 255),
        (artwork(), 255),
    ],
)
def test_the_background_hides_nothing(image, background):
    expected = np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, (background,) * 3), image))[:, :, :3]
    for source in (image, np.asarray(image), image.convert("RGBa")):
        check_colour(source, expected, 1)


def test_white_letters_in_every_form_of_transparency():
    letters = np.asarray(artwork("white"))[:, :, 3] > 127
    grey = letters * np.uint8(255)
    indexed = Image.frombytes("P", (200, 90), letters.tobytes().replace(b"\xff", b"\1"))
    indexed.putpalette([255] * 6)
    for source in (
        encode(np.dstack([np.full_like(grey, 255), grey]), "PNG"),
        encode(indexed, "GIF", transparency=0, optimize=False),
        encode(indexed, "PNG", transparency=0),
        encode(grey, "PNG", transparency=0),
        encode(letters * np.uint16(65535), "PNG", transparency=0),
        encode(np.dstack([grey] * 4), "WEBP", lossless=True),
    ):
        check_colour(source, grey[:, :, None], 0)
