from typing import get_args

import pytest
import tiny
from server.harness import bits, data_url, encoded, expected, load, refusal, serving, uncached, writing_boxes

from visum.api.grounding import TASKS
from visum.server.requests import LocateRequest


@pytest.fixture(scope="module")
def server():
    with serving(load("locate-anything")) as client:
        yield client


def test_boxes_and_points_are_in_the_pictures_pixels():
    request = {"image": data_url(encoded(tiny.picture(200, 100))), "phrases": ["cat", "dog"]}
    with serving(uncached("locate-anything"), defaults=writing_boxes()) as server:
        found = server.post("/v1/locate", json=request).json()
    assert found["objects"] == [
        {"label": "cat", "box": [8, 9, 120, 93]},
        {"label": "cat", "box": [130, 12, 200, 70]},
        {"label": "dog", "point": [100, 25]},
    ]
    assert (found["width"], found["height"], found["skipped"]) == (200, 100, [])


def test_the_decoding_mode_is_set_per_request(server):
    slow, fast = (bits(server.chat("What does a box hold?", decode=mode)) for mode in ("slow", "fast"))
    assert fast == expected("What does a box hold?", "locate-anything", decode="fast") != slow


@pytest.mark.parametrize(
    ("fields", "param"), [({"phrases": []}, "phrases"), ({"task": "draw"}, "task"), ({"image": "AAAA"}, "image")]
)
def test_a_bad_field_is_named(server, fields, param):
    request = {"image": data_url(encoded(tiny.picture(30, 30))), "phrases": ["cat"]} | fields
    assert refusal(server.post("/v1/locate", json=request))["param"] == param


def test_every_task_is_offered():
    assert get_args(LocateRequest.model_fields["task"].annotation) == tuple(TASKS)
