"""From a picture's size to views and tokens."""

import re
from dataclasses import replace

import numpy as np
import pytest
import tiny
from PIL import Image
from tiny.variants import family, load

from visum.backends.numpy import NumpyBackend
from visum.errors import ImageError, RequestError
from visum.preprocessing.plan import plan_within


def preprocessing(name):
    return family(tiny.checkpoint(name)).preprocessing


@pytest.mark.parametrize(
    ("size", "whole", "grid", "tokens"),
    [
        ((24, 15), (352, 224), None, 77),
        ((451, 300), (448, 288), None, 126),
        ((600, 400), (608, 384), None, 228),
        ((640, 480), (576, 416), None, 234),
        ((720, 720), (512, 512), None, 256),
        ((736, 736), (512, 512), (2, 2), 1280),
        ((1600, 1067), (608, 416), (3, 2), 1783),
        ((1920, 1080), (672, 384), (4, 2), 2300),
        ((10000, 20), (11424, 32), None, 357),
    ],
)
def test_lfm2(size, whole, grid, tokens):
    plan = plan_within(preprocessing("lfm2-vl"), size, None)
    columns, rows = grid or (0, 0)
    assert plan.views == ((512, 512),) * (columns * rows) + (whole,)
    assert plan.tokens == tokens
    assert not grid or f"<|img_row_{rows}_col_{columns}|>" in plan.layout


@pytest.mark.parametrize(
    ("size", "tiles", "tokens"),
    [
        ((24, 15), 1, 1205),
        ((384, 384), 1, 1485),
        ((451, 300), 2, 1836),
        ((130, 700), 2, 1377),
        ((1610, 1109), 9, 5239),
        ((384, 3840), 10, 8289),
    ],
)
def test_granite(size, tiles, tokens):
    plan = plan_within(preprocessing("granite-vision"), size, None)
    assert (len(plan.views), plan.tokens) == (1 + tiles, tokens)


@pytest.mark.parametrize(
    ("size", "view", "tokens"),
    [
        ((24, 15), (28, 28), 1),
        ((448, 448), (448, 448), 256),
        ((640, 480), (644, 504), 414),
        ((1920, 1080), (1932, 1092), 2691),
        ((3840, 2160), (2996, 1708), 6527),
        ((4032, 3024), (2604, 1960), 6510),
        ((7140, 28), (7140, 28), 255),
    ],
)
def test_locate_anything(size, view, tokens):
    plan = plan_within(preprocessing("locate-anything"), size, None)
    assert (plan.views, plan.tokens) == ((view,), tokens)


def test_locate_anythings_longest_side():
    with pytest.raises(ImageError, match="up to 7140 pixels"):
        plan_within(preprocessing("locate-anything"), (7141, 28), None)


def test_smolvlm_cuts_the_views_that_transformers_cuts():
    usual = preprocessing("smolvlm")
    for entry in tiny.stored("smolvlm-views"):
        plan = plan_within(replace(usual, long_side=entry["long_side"], split=entry["split"]), entry["size"], None)
        last_tile = re.findall(r"<row_(\d+)_col_(\d+)>", str(plan.layout))[-1:] or [(0, 0)]
        assert list(map(int, last_tile[0])) == entry["grid"], entry
        assert tiny.digest(np.stack(plan.cut(tiny.noise(*entry["size"]), NumpyBackend()))) == entry["views"], entry


@pytest.mark.parametrize(
    "size", [(1, 1), (384, 384), (384, 100), (99, 384), (701, 530), (31, 900), (1201, 3), (24, 15)]
)
def test_nanollavas_padding_in_bands_equals_plain_pillow(size, monkeypatch):
    monkeypatch.setattr("visum.preprocessing.square._BAND_PIXELS", 5000)
    pixels, side = tiny.noise(*size), max(size)
    square = Image.new("RGB", (side, side), (127, 127, 127))
    square.paste(Image.fromarray(pixels), ((side - size[0]) // 2, (side - size[1]) // 2))
    (view,) = plan_within(preprocessing("nanollava"), size, None).cut(pixels, NumpyBackend())
    np.testing.assert_array_equal(view, square.resize((384, 384), Image.BICUBIC))


# What is enough for any picture.
ENOUGH = {"smolvlm": 16, "lfm2-vl": 1, "llava-1.5": 576, "llava-1.6": 1752, "nanollava": 729, "granite-vision": 1485}
ENOUGH["locate-anything"] = 1


@pytest.mark.parametrize("name", ENOUGH)
def test_the_budget_is_never_exceeded(name):
    settings, random = preprocessing(name), np.random.RandomState(0)
    sizes = [
        (1, 1),
        (7000, 1),
        (1, 7000),
        (5000, 10),
        (30, 7000),
        *np.exp(random.uniform(0, 8.8, (150, 2))).astype(int),
    ]
    for size in (tuple(map(int, size)) for size in sizes):
        if name == "lfm2-vl" and max(size) > 2000 * min(size):
            continue  # see the next test
        unlimited = plan_within(settings, size, None)
        assert plan_within(settings, size, unlimited.tokens).views == unlimited.views
        for budget in [ENOUGH[name], *np.exp(random.uniform(0, 8.5, 3)).astype(int).tolist()]:
            try:
                assert 0 < plan_within(settings, size, budget).tokens <= budget
            except RequestError as error:
                least = int(re.search(r"at least (\d+) tokens", str(error))[1])
                assert budget < least <= ENOUGH[name], (size, budget)


@pytest.mark.parametrize("size", [(1, 200_000), (200_000, 1), (2001, 1)])
@pytest.mark.parametrize("budget", [None, 64])
def test_lfm2_refuses_a_picture_so_thin_that_its_view_would_outgrow_the_limit(size, budget):
    with pytest.raises(ImageError, match=f"{size[0]}x{size[1]} picture is too thin.*2000 to 1"):
        load(tiny.checkpoint("lfm2-vl")).ask("Read.", np.zeros((*size[::-1], 3), np.uint8), image_max_tokens=budget)
    assert plan_within(preprocessing("lfm2-vl"), (200_000, 100), None).views[-1] == (715 * 32, 32)


@pytest.mark.parametrize(
    ("name", "budget"),
    [("smolvlm", 80), ("lfm2-vl", 20), ("llava-1.6", 1400), ("granite-vision", 1500), ("locate-anything", 20)],
)
@pytest.mark.parametrize("size", [(900, 700), (3000, 9)])
def test_a_reduced_picture_is_answered(name, budget, size):
    answer = load(tiny.checkpoint(name)).ask("Read.", [tiny.picture(*size)], max_tokens=1, image_max_tokens=budget)
    placeholder = family(tiny.checkpoint(name)).placeholder
    assert budget / 3 < answer.image_tokens == answer.prompt_ids.count(placeholder) <= budget
