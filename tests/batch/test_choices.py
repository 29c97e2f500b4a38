"""Labels' probabilities and fields' confidences, in lines, tables and rows."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from batch.jobs import read, save_document, save_pictures, words
from batch.test_format import FAILED, table

import visum
from visum.batch import Answerer, answer_files
from visum.batch.job import Job
from visum.cli import build_parser, main
from visum.cli.choices import take_choices

LOAD = {"precision": "exact", "threads": 1}
LABELS = ["cat", "sea lion", "=1"]
SCHEMA = {
    "properties": {"paid": {"type": "boolean"}, "tags": {"const": ["a", "b"]}},
    "required": ["paid", "tags"],
    "additionalProperties": False,
    "type": "object",
}


@pytest.fixture(scope="module")
def model():
    return visum.load(tiny.checkpoint("smolvlm"), cache_mb=0, **LOAD)


def rows():
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def choosing(*more):
    return words("-n", "-1", *more)


def test_each_picture_and_page_gets_what_model_choose_gives(model, capsys, monkeypatch):
    save_pictures("in", 11)
    save_document("in/scan.tif", 2)
    assert main(choosing("in/00*", "--choices", *LABELS)) == 0
    assert main(choosing("--csv", "out.csv", "--sidecar", "--choices", "cat, sea lion,=1", "in")) == 0
    assert "3 answered, 0 failed, 10 done before" in capsys.readouterr().err
    for line, row in zip(read(), rows(), strict=True):
        choice = model.choose(
            "Describe.", next(visum.read_pages(line["file"], pages=str(line["page"]))), choices=LABELS
        )
        assert line["text"] == line["best"] == choice.best
        assert (line["probabilities"], line["coverage"]) == (choice.probabilities, choice.coverage)
        assert list(row) == ["file", "page", "best", "coverage", "cat", "sea lion", "'=1", "error"]
        assert list(map(float, list(row.values())[3:-1])) == [choice.coverage, *choice.probabilities.values()]
    assert Path("in/000.txt").read_text() == f"{read()[0]['best']}\n"

    first = {key: value for key, value in read()[0].items() if key != "sha256"}
    assert list(answer_files(model, "in/000.png", "Describe.", choices=LABELS)) == [first]
    answered = Answerer(tiny.checkpoint("smolvlm"), "Describe.", load=LOAD, choices=LABELS)({"path": ["in/000.png"]})
    assert (json.loads(answered["probabilities"][0]), answered["text"][0]) == (first["probabilities"], first["best"])

    monkeypatch.setattr(visum, "load", None)
    for other in (["--choices", "cat,dog"], []):
        assert main(choosing("in", *other)) == 1
        assert "other settings (choices)" in capsys.readouterr().err


def parsed(typed):
    for folder in ("photos", "dog"):
        Path(folder).mkdir()
    Path("a.jpg").touch()
    arguments = build_parser("batch").parse_args(["batch", "-m", "m", "-o", "o", *typed.split("|")])
    return take_choices(arguments), arguments.paths


@pytest.mark.parametrize(
    ("typed", "labels", "paths"),
    [
        ("--choices|cat,dog|photos", ["cat", "dog"], ["photos"]),
        ("--choices|cat, dog|photos|dog", ["cat", "dog"], ["photos", "dog"]),
        ("--choices=cat,dog|photos", ["cat", "dog"], ["photos"]),
        ("--choices|cat,|sea|lion,|fox|photos", ["cat", "sea lion", "fox"], ["photos"]),
        ("--choices|cat|fox|photos", ["cat", "fox"], ["photos"]),
        ("--choices|dog|and/or|a.jpg|photos/|**/*.png|.", ["dog", "and/or"], ["a.jpg", "photos/", "**/*.png", "."]),
        ("photos|--choices|yes, clearly|no", ["yes, clearly", "no"], ["photos"]),
        ("--choices|(A),(B)|photos", ["(A)", "(B)"], ["photos"]),
        ("--choices|-1|0|1|-t|1|photos", ["-1", "0", "1"], ["photos"]),
        ("--choices|dog|--choices|cat|photos", ["dog", "cat"], ["photos"]),
    ],
)
def test_labels_as_people_type_them(typed, labels, paths):
    assert parsed(typed) == (labels, paths)


@pytest.mark.parametrize(
    "typed",
    [
        "--choices|cat|fox|dog|photos",
        "a.jpg|--choices|cat|fox|dog",
        "--choices|cat,fox|potos|a.jpg",
        '--choices|["cat", "fox"]|photos',
        "--choices|[cat,|fox]|photos",
    ],
)
def test_a_word_that_may_not_be_meant_as_a_label_is_refused(typed, capsys):
    with pytest.raises(SystemExit):
        parsed(typed)
    assert "as one word with commas" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["a,b", "-j", "{}"], "schema"),
        (["a,b", "--grammar", 'root ::= "a"'], "grammar"),
        (["yes/no"], "too few choices: 'yes/no' is one label"),
        (["a,,b"], "empty"),
        (["a,b,a"], "twice"),
    ],
)
def test_bad_choices_are_refused_before_the_model_loads(more, message, capsys, monkeypatch):
    save_pictures("in", 1)
    monkeypatch.setattr(visum, "load", None)
    assert main(choosing("in", "--choices", *more)) == 1
    assert message in capsys.readouterr().err


def test_a_schema_gives_confidences_and_showing_it_is_part_of_the_job(model, capsys):
    save_pictures("in", 1)
    job = words("in", "-n", "80", "-j", json.dumps(SCHEMA), "--csv", "out.csv")
    assert main(job) == 0
    confidence = model.ask("Describe.", "in/000.png", schema=SCHEMA).confidence
    assert read()[0]["confidence"] == confidence and 0 < confidence["paid"] < 1
    assert float(rows()[0]["confidence.paid"]) == confidence["paid"]
    assert main([*job, "--show-schema"]) == 1
    assert "other settings (show_schema)" in capsys.readouterr().err

    answerer = Answerer(tiny.checkpoint("smolvlm"), "Describe.", load=LOAD, schema=SCHEMA)
    answered = answerer({"path": ["in/000.png"], "confidence": np.array([7])})
    assert (answered["confidence"][0], json.loads(answered["answer.confidence"][0])) == (7, confidence)


def test_new_columns_give_way_to_the_users_fields():
    answer = {"start": 1, "a": [{"b": 2}, 3], "a.b": 4, "confidence.a": 5, "page": 6, "answer.page": 7}
    confidence = {"start": 0.1, "a[0].b": 0.3, "a[1]": 0.2, "a.b": 0.4, "confidence.a": 0.5, "page": 0.6}
    line = {"file": "v", "page": 1, "start": 0.0, "end": 2.5, "text": json.dumps(answer), "confidence": confidence}
    headings, row, failed = table(Job((None, ""), {"schema": {}}), [line, FAILED])
    assert list(zip(headings, row, strict=True)) == [
        *[("file", "v"), ("page", "1"), ("video.start", "0.0"), ("end", "2.5")],
        *[("start", "1"), ("a", '[{"b": 2}, 3]'), ("a.b", "4"), ("confidence.a", "5")],
        *[("answer.answer.page", "6"), ("answer.page", "7"), ("error", "")],
        *[("confidence.start", "0.1"), ("answer.confidence.a", "0.2"), ("confidence.a.b", "0.4")],
        *[("confidence.confidence.a", "0.5"), ("confidence.page", "0.6"), ("confidence.answer.page", "")],
        ("lowest_confidence", "0.1"),
    ]
    assert failed[10:] == [FAILED["error"], *[""] * 7]


def test_an_answer_that_is_no_object_and_labels_named_as_columns():
    line = {"file": "a", "page": 1, "text": "[1, 2]", "confidence": {"[0]": 0.9, "[1]": 0.8}}
    assert table(Job((None, ""), {"schema": {}}), [line])[1] == ["a", "1", "[1, 2]", "", "0.8", "0.8"]
    line = {
        "file": "a",
        "page": 1,
        "text": "",
        "best": "file",
        "coverage": 0.5,
        "probabilities": {"best": 0, "file": 1},
    }
    assert table(Job((None, ""), choices=["best", "file"]), [line]) == [
        ["file", "page", "best", "coverage", "answer.best", "answer.file", "error"],
        ["a", "1", "file", "0.5", "0", "1", ""],
    ]
