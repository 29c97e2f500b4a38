"""The resampler against digests of torchvision's output."""

import numpy as np
import pytest
import tiny

from visum.backends.cpu import CpuBackend, abi
from visum.backends.numpy import NumpyBackend
from visum.media.resample import resize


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
