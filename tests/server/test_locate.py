from typing import get_args

import pytest
import tiny
from server.harness import data_url, encoded, load, refusal, serving, uncached

from visum.api.grounding import TASKS
from visum.server.requests import LocateRequest


@pytest.fixture(scope="module")
def server():
    with serving(load("locate-anything")) as client:
        yield client


@pytest.mark.parametrize("decode", [None, "slow", "fast", "hybrid"])
def test_boxes_equal_the_apis(server, decode):
    picture = tiny.picture(451, 300)
    findings = uncached("locate-anything").locate(picture, ["cat", "dog"], decode=decode, max_tokens=64)
    request = {"image": data_url(encoded(picture)), "phrases": ["cat", "dog"], "decode": decode, "max_tokens": 64}
    found = server.post("/v1/locate", json=request).json()
    assert found["objects"] == [finding.as_json() for finding in findings] != []
    assert (found["width"], found["height"], found["skipped"]) == (451, 300, findings.skipped)


@pytest.mark.parametrize(
    ("fields", "param"), [({"phrases": []}, "phrases"), ({"task": "draw"}, "task"), ({"image": "AAAA"}, "image")]
)
def test_a_bad_field_is_named(server, fields, param):
    request = {"image": data_url(encoded(tiny.picture(30, 30))), "phrases": ["cat"]} | fields
    assert refusal(server.post("/v1/locate", json=request))["param"] == param


def test_every_task_is_offered():
    assert get_args(LocateRequest.model_fields["task"].annotation) == tuple(TASKS)
