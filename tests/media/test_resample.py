"""The resampler against digests of torchvision's output."""

import tracemalloc

import numpy as np
import pytest
import tiny
from PIL import Image

from visum.backends.cpu import CpuBackend, abi
from visum.backends.numpy import NumpyBackend
from visum.media import resample
from visum.media.resample import resize, resize_strip_with_pillow


@pytest.fixture(params=["numpy", *abi.instruction_sets()])
def backend(request):
    return NumpyBackend() if request.param == "numpy" else CpuBackend("exact", 1, request.param)


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
def test_equals_torchvision_bit_for_bit(name, backend):
    for entry in tiny.stored("resampling"):
        assert tiny.digest(resize(tiny.noise(*entry["from"]), tuple(entry["to"]), name, backend)) == entry[name], entry


@pytest.mark.parametrize("size", [(51, 20), (20, 77), (37, 23), (20, 20)])
def test_a_crop_equals_the_centre_of_the_whole(size, backend):
    pixels = tiny.noise(37, 23)
    left, top = (size[0] - 20) // 2, (size[1] - 20) // 2
    whole = resize(pixels, size, "bicubic", backend)
    np.testing.assert_array_equal(resize(pixels, size, "bicubic", backend, (20, 20)), whole[top:, left:][:20, :20])


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
def test_bands_change_nothing(name, monkeypatch):
    monkeypatch.setattr(resample, "_BAND_PIXELS", 5000)
    test_equals_torchvision_bit_for_bit(name, CpuBackend("exact", 1))


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(1, 9), (9, 1), (7, 96), (96, 7), (1, 2001), (1500, 2), (130, 1201), (1100, 131)])
def test_a_strip_equals_pillow_on_its_square(size, name):
    pixels, side, colour = tiny.noise(*size), max(size), (122, 116, 104)
    square = Image.new("RGB", (side, side), colour)
    square.paste(Image.fromarray(pixels), ((side - size[0]) // 2, (side - size[1]) // 2))
    expected = square.resize((96, 96), Image.Resampling[name.upper()])
    np.testing.assert_array_equal(resize_strip_with_pillow(pixels, 96, name, colour), expected)


@pytest.mark.parametrize(
    ("size", "cut"),
    [
        ((1, 200_000), lambda pixels, host: resize(pixels, (336, 336), "bilinear", host)),
        ((1, 10_000), lambda pixels, host: resize(pixels, (336, 3_360_000), "bicubic", host, (336, 336))),
        ((1, 200_000), lambda pixels, host: resize_strip_with_pillow(pixels, 384, "bicubic", (9, 9, 9))),
        ((200_000, 1), lambda pixels, host: resize_strip_with_pillow(pixels, 384, "bicubic", (9, 9, 9))),
    ],
)
def test_thin_pictures_take_little_memory(size, cut):
    pixels, host = np.full((size[1], size[0], 3), 9, np.uint8), CpuBackend("exact", 1)
    tracemalloc.start()
    try:
        assert (cut(pixels, host) == 9).all()
        assert tracemalloc.get_traced_memory()[1] < 128 * 2**20
    finally:
        tracemalloc.stop()
