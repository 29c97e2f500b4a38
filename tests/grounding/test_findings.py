"""Task prompts, the parser and COCO output."""

import io
import json
import random

import pytest

from visum import Finding, RequestError
from visum.api.coco import write_coco
from visum.api.grounding import read_findings, task_prompt

SQUARE = 1000, 1000
BOX = "<box><1><2><3><4></box>"


def box(label):
    return Finding(label, box=(1, 2, 3, 4))


@pytest.mark.parametrize(
    ("task", "phrases", "prompt"),
    [
        ("detect", ["a", " b c\n"], "Locate all the instances that matches the following description: a</c>b c."),
        ("detect", "a {red} cat", "Locate all the instances that matches the following description: a {red} cat."),
        ("one", ("cat",), "Locate a single instance that matches the following description: cat."),
        ("all", "cat", "Locate all the instances that match the following description: cat."),
        ("text", "total", "Please locate the text referred as total."),
        ("ocr", (), "Detect all the text in box format."),
        ("gui", "title", "Locate the region that matches the following description: title."),
        ("point", "the button", "Point to: the button."),
    ],
)
def test_task_prompts(task, phrases, prompt):
    assert task_prompt(task, phrases) == prompt


@pytest.mark.parametrize(
    ("task", "phrases", "message"),
    [
        ("detect", [], "detect needs a phrase"),
        ("gui", (), "gui needs a phrase"),
        ("ocr", "total", "takes no phrase"),
        *((task, ["red", "car"], f"{task} takes one phrase, not 2") for task in ("one", "all", "text", "gui", "point")),
        ("detect", ["cat", " "], "a phrase is empty"),
        ("one", "", "a phrase is empty"),
        ("detect", ["cat", 3], "list of strings"),
        ("detect", None, "list of strings"),
        ("segment", "cat", "no task 'segment'. The tasks are detect, one"),
    ],
)
def test_bad_requests(task, phrases, message):
    with pytest.raises(RequestError, match=message):
        task_prompt(task, phrases)


def test_a_label_covers_its_shapes_and_each_axis_has_its_own_scale():
    findings = read_findings(
        "<box><500><250></box><ref>cat</ref><box><42><88><611><934></box><box><0><0><1000><1000></box>"
        "<ref>dog</ref><box>None</box><ref>cup</ref><box><1000><1></box>",
        (451, 300),
    )
    assert [finding.as_json() for finding in findings] == [
        {"label": "", "point": [225.5, 75]},
        {"label": "cat", "box": [18.942, 26.4, 275.561, 280.2]},
        {"label": "cat", "box": [0, 0, 451, 300]},
        {"label": "cup", "point": [451, 0.3]},
    ]
    assert (findings.size, findings.skipped) == ((451, 300), [])


@pytest.mark.parametrize(
    ("text", "found", "skipped"),
    [
        ("", [], []),
        ("<ref>dog</ref><box>None</box><box>none</box>", [], []),
        ("There is no dog.", [], ["There is no dog."]),
        ("<box><3><4><1><2></box><box><1><4><3><2></box>", [box("")] * 2, []),
        (f"<ref> a\nb </ref> {BOX}\n{BOX}", [box("a\nb")] * 2, []),
        (f"<ref>x <5> in a <box></ref>{BOX}", [box("x <5> in a <box>")], []),
        (f"<ref>a</ref>{BOX}<ref>b{BOX}<ref>c</ref>{BOX}", [box("a"), box("b"), box("c")], []),
        (f"<ref>a<ref>b</ref></ref>{BOX}", [box("b")], ["<ref>a", "</ref>"]),
        (f"<ref>a</ref>{BOX}<ref>b", [box("a")], ["<ref>b"]),
        (f"<ref>a</ref>{BOX}<ref>b</ref><box><5><6>", [box("a")], ["<ref>b</ref>", "<box><5><6>"]),
        (f"<ref>a</ref><box><1><2><3></box>{BOX}", [box("a")], ["<box><1><2><3></box>"]),
        (f"<box><1><2><3><4><5><box><1></box>{BOX}", [box("")], ["<box><1><2><3><4><5>", "<box><1></box>"]),
        ("<box><1><2><3><4><5><6></box>", [], ["<box><1><2><3><4><5><6></box>"]),
        ("<box><1><null><null><4></box>", [], ["<box><1><null><null><4></box>"]),
        ("<box><1001><2></box><box><٣><2></box>", [], ["<box><1001><2></box>", "<box><٣><2></box>"]),
    ],
)
def test_irregular_answers(text, found, skipped):
    findings = read_findings(text, SQUARE)
    assert (findings, findings.skipped) == (found, skipped)


def test_an_answer_cut_anywhere_keeps_its_whole_shapes_and_reports_the_rest():
    text = f"<ref>a</ref>{BOX}{BOX}<ref>b</ref>{BOX}"
    for end in range(len(text) + 1):
        findings = read_findings(text[:end], SQUARE)
        assert findings == [box("a"), box("a"), box("b")][: text[:end].count(BOX)]
        assert "".join(findings.skipped) == text[:end].rpartition(BOX)[2]


def test_no_litter_hides_a_whole_box():
    choose = random.Random(0).choices
    for _ in range(500):
        litter = ["".join(choose(["<ref>", "</ref>", "<box>", "<7>", "None", "x", "<null>"], k=5)) for _ in range(4)]
        assert [finding.box for finding in read_findings(BOX.join(litter), SQUARE)] == [(1, 2, 3, 4)] * 3


@pytest.mark.parametrize(("unit", "skips"), [("<ref>", 100_000), ("<box><1>", 100_000), ("<1>", 1), (" ", 0)])
def test_a_long_run_of_unclosed_parts(unit, skips):
    """A parser that scanned to the end from each of them would take hours."""
    findings = read_findings(unit * 100_000, SQUARE)
    assert (findings, len(findings.skipped)) == ([], skips)


def test_coco():
    file = io.StringIO()

    def pictures():
        yield "a.jpg", (451, 300), [Finding("cat", (18.942, 26.4, 275.561, 280.2)), Finding("", point=(5, 6))]
        assert "256.619" in file.getvalue()  # written before the next picture is asked for
        yield "empty.png", (2, 3), []
        yield 'é "b".png', (10, 20), [box("cat")]

    write_coco(file, pictures())
    data = json.loads(file.getvalue())
    assert data["images"] == [
        {"id": 1, "file_name": "a.jpg", "width": 451, "height": 300},
        {"id": 2, "file_name": "empty.png", "width": 2, "height": 3},
        {"id": 3, "file_name": 'é "b".png', "width": 10, "height": 20},
    ]
    assert data["categories"] == [
        {"id": 1, "name": "cat"},
        {"id": 2, "name": "object", "keypoints": ["point"], "skeleton": []},
    ]
    assert [annotation.pop("iscrowd") for annotation in data["annotations"]] == [0, 0, 0]
    point = {"bbox": [5, 6, 0, 0], "area": 0, "keypoints": [5, 6, 2], "num_keypoints": 1}
    assert data["annotations"] == [
        {"id": 1, "image_id": 1, "category_id": 1, "bbox": [18.942, 26.4, 256.619, 253.8], "area": 65129.902},
        {"id": 2, "image_id": 1, "category_id": 2, **point},
        {"id": 3, "image_id": 3, "category_id": 1, "bbox": [1, 2, 2, 2], "area": 4},
    ]


def test_coco_of_no_pictures():
    write_coco(file := io.StringIO(), [])
    assert json.loads(file.getvalue()) == {
        "info": {},
        "licenses": [],
        "annotations": [],
        "images": [],
        "categories": [],
    }
