"""The annotated copy."""

import numpy as np
import pytest

from visum import Finding
from visum.api.annotation import annotate

RED, BLUE = (0xC6, 0x28, 0x28), (0x15, 0x65, 0xC0)


def drawn(size, *findings):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    result = np.asarray(annotate(pixels, findings))
    assert not pixels.any()
    return result


def bounds(mask):
    rows, columns = np.nonzero(mask)
    return columns.min(), rows.min(), columns.max(), rows.max()


def label_of(size, label, **shape):
    """The smallest crop that holds all that a label adds."""
    labelled = drawn(size, Finding(label, **shape))
    left, top, right, bottom = bounds((labelled != drawn(size, Finding("", **shape))).any(axis=2))
    return labelled[top : bottom + 1, left : right + 1]


def test_shapes_are_where_they_were_found():
    assert bounds((drawn((400, 300), Finding("", (50.2, 60, 199.7, 250))) == RED).all(axis=2)) == (50, 60, 200, 250)
    assert bounds((drawn((400, 300), Finding("", (0, 0, 400, 300))) == RED).all(axis=2)) == (0, 0, 399, 299)
    assert bounds((drawn((400, 300), Finding("", (10, 20, 10, 90))) == RED).all(axis=2)) == (10, 20, 10, 90)
    assert bounds((drawn((400, 300), Finding("", point=(100, 200))) == RED).all(axis=2)) == (96, 196, 104, 204)


def test_a_small_picture_is_enlarged_with_its_shapes():
    result = drawn((32, 16), Finding("", (4, 2, 20, 10)))
    assert result.shape == (128, 256, 3)
    assert bounds((result == RED).all(axis=2)) == (32, 16, 160, 80)


def test_with_no_findings_the_copy_is_the_picture():
    pixels = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
    assert np.array_equal(annotate(pixels, []), pixels)


@pytest.mark.parametrize("size", [(1, 1), (24, 15), (640, 480), (1024, 88), (3000, 2), (2, 900)])
def test_a_label_is_whole_at_every_edge(size):
    def letters(size, **shape):
        """Only text has shades between the label's colour and white."""
        green = drawn(size, Finding("Quay gj", **shape))[..., 1]
        shades = np.where((green > RED[1]) & (green < 255), green, 0)
        left, top, right, bottom = bounds(shades)
        return shades[top : bottom + 1, left : right + 1]

    whole = letters((640, 480), point=(320, 240))
    assert len(whole) >= 12
    shapes = [{"point": (x, y)} for x in (0, size[0]) for y in (0, size[1])] + [{"box": (0, 0, *size)}]
    for shape in shapes:
        assert np.array_equal(letters(size, **shape), whole), shape


def test_a_label_grows_with_the_picture():
    assert len(label_of((2400, 400), "cat", point=(9, 9))) >= 2400 / 50


@pytest.mark.parametrize("label", ["word " * 5000, "größe\n\x1b[2J猫\0" * 99])
def test_a_long_label_is_shortened_to_the_picture(label):
    height, width, _ = label_of((300, 300), label, point=(150, 150)).shape
    assert height == 20
    assert 280 < width <= 300


def test_two_labels_of_one_box_both_show():
    shape = 100, 100, 300, 250
    both = drawn((400, 300), Finding("cat", shape), Finding("pet", shape))
    assert np.array_equal(both[:99], drawn((400, 300), Finding("cat", shape))[:99])
    assert (both[103:120, 103:120] == BLUE).all(axis=2).mean() > 0.5
