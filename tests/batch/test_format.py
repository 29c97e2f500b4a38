"""Version 1 of the files must open in every release, so nothing expected here may ever change."""

import csv
import hashlib
import io
import json
from pathlib import Path

import pytest
import tiny

from visum.batch import identity
from visum.batch.export import export_coco, export_csv
from visum.batch.job import Job, make_job
from visum.batch.results import Results
from visum.batch.tally import Tally
from visum.checkpoint.sources import open_model

LOCATED = [
    {
        "file": "a.jpg",
        "page": 1,
        "objects": [{"label": "cat", "box": [1, 2, 11, 22]}, {"label": "-x", "point": [3, 4]}],
    },
    {"file": "b.tif", "page": 1, "objects": []},
    {"file": "b.tif", "page": 2, "objects": []},
]
LOCATED = [
    line | {"path": line["file"], "text": "", "finish_reason": "stop", "width": 64, "height": 48} for line in LOCATED
]
FAILED = {"file": "c.png", "page": None, "error": "c.png is empty", "path": "/c.png"}


def test_version_1_opens_and_matches_todays_settings():
    Path("model").mkdir()
    Path("model/config.json").write_bytes(b"{}")
    Path("model/model.safetensors").write_bytes(b"weights")
    Path("model/README.md").write_text("no part of the identity")
    parts = [hashlib.sha256(len(data).to_bytes(8, "little") + data).digest() for data in (b"{}", b"weights")]
    settings = {"model": hashlib.sha256(b"".join(parts)).hexdigest(), "precision": "fast", "prompt": [None, "Read."]}
    record = {
        "format": "visum-batch",
        "version": 1,
        "settings": settings | {"dpi": 144.0, "stop": ["."]},
        "exports": [],
    }
    Path("out.jsonl.settings.json").write_text(json.dumps(record))
    Path("out.jsonl").write_text(
        '{"file": "a.pdf", "page": 2, "text": "Hi", "finish_reason": "stop", "path": "/a.pdf"}\n'
    )

    job = Job((None, "Read."), {"stop": (".",), "ignore_eos": False})
    with Results(Path("out.jsonl")) as results:
        results.check_settings(identity.job_settings(job, open_model("model"), {"precision": "fast"}))
        assert list(results.answered) == [["/a.pdf", 2]]


def test_a_large_file_is_known_by_samples_up_to_its_last_byte():
    Path("model").mkdir()
    Path("model/config.json").write_bytes(b"{}")

    def with_change_at(offset, length):
        with Path("model/model.safetensors").open("wb") as file:
            file.truncate(32 << 20)
            file.seek(offset)
            file.write(b"\1" * length)
        return identity.fingerprint(open_model("model"))

    assert len({with_change_at(*change) for change in [(0, 0), (25 << 20, 8192), ((32 << 20) - 1, 1)]}) == 3


def test_a_gguf_pair_is_known_by_both_files_and_not_by_their_names():
    text, projector = tiny.gguf_pair("smolvlm")
    original = identity.fingerprint(open_model(text, projector))
    Path("a.gguf").write_bytes(text.read_bytes())
    Path("b.gguf").write_bytes(projector.read_bytes())
    Path("c.gguf").write_bytes(projector.read_bytes()[:-4] + b"1234")
    assert identity.fingerprint(open_model("a.gguf", "b.gguf")) == original
    assert identity.fingerprint(open_model("a.gguf", "c.gguf")) != original


def table(job, lines):
    file = io.StringIO(newline="")
    export_csv(file, job, lines)
    assert file.getvalue().startswith("\ufefffile,page,") and file.getvalue().endswith("\r\n")
    return list(csv.reader(io.StringIO(file.getvalue()[1:], newline="")))


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *(
            (text, f"'{text}")
            for text in ("=A1", " =A1", "+49 30 1", "-2+3", "@SUM(A1)", "\tx", "\n=A1", "- item", "＝A1")
        ),
        *((text, text) for text in ("-12.50", "-1,234.5", "-3e5", 'a "b",\nc', "März")),
        (-12.5, "-12.5"),
        (False, "false"),
        (None, ""),
        (["ä", {"b": 1}], '["ä", {"b": 1}]'),
    ],
)
def test_a_cell_is_never_a_formula(value, cell):
    job = Job((None, ""), {"schema": {"properties": {"=x": {}}}})
    lines = [{"file": "@a.png", "page": 1, "text": json.dumps({"=x": value})}]
    assert table(job, lines) == [["file", "page", "'=x", "error"], ["'@a.png", "1", cell, ""]]


def test_columns_cover_fields_that_clash_or_that_the_schema_does_not_list():
    job = Job((None, ""), {"schema": {"properties": {"page": {}, "unused": {}}}})
    lines = [{"file": "a", "page": 1, "text": text} for text in ('{"page": 7, "more": "x"}', "[1]")]
    assert table(job, [*lines, FAILED]) == [
        ["file", "page", "answer.page", "unused", "more", "answer", "error"],
        ["a", "1", "7", "", "x", "", ""],
        ["a", "1", "", "", "", "[1]", ""],
        ["c.png", "", "", "", "", "", "c.png is empty"],
    ]


def test_located_objects_as_rows_and_as_coco():
    assert table(make_job((), "ocr", None, 144, {}), LOCATED)[1:4] == [
        ["a.jpg", "1", "cat", "1", "2", "11", "22", "stop", ""],
        ["a.jpg", "1", "'-x", "3", "4", "", "", "stop", ""],
        ["b.tif", "1", "", "", "", "", "", "stop", ""],
    ]
    file = io.StringIO()
    export_coco(file, [*LOCATED, FAILED])
    coco = json.loads(file.getvalue())
    assert [image["file_name"] for image in coco["images"]] == ["a.jpg", "b.tif#page=1", "b.tif#page=2"]
    assert [(found["image_id"], found["bbox"]) for found in coco["annotations"]] == [
        (1, [1, 2, 10, 20]),
        (1, [3, 4, 0, 0]),
    ]


def test_coco_ids_follow_the_phrases_and_not_what_is_found_first():
    export_coco(file := io.StringIO(), LOCATED, ["dog", " cat", "dog"])
    coco = json.loads(file.getvalue())
    assert [(kind["id"], kind["name"]) for kind in coco["categories"]] == [(1, "dog"), (2, "cat"), (3, "-x")]
    assert [found["category_id"] for found in coco["annotations"]] == [2, 3]


def test_the_summary_tells_a_malformed_answer_from_an_empty_picture():
    tally = Tally(2, print, lambda: 0)
    tally.count(LOCATED[1])
    tally.count(LOCATED[2] | {"skipped": ["<box><1></box>"]})
    assert tally.summary(0, 0) == "2 answered, 0 failed, 1 partly malformed (see skipped), in 0:00:00."


def test_a_log_gets_the_rate_and_the_time_left():
    notes, now = [], 0
    tally = Tally(1002, notes.append, lambda: now)
    for now in (30, 60):  # noqa: B007 (the clock reads it)
        tally.count({"file": "a", "text": ""})
    assert notes == ["2 of 1,002, 0 failed, 2.0 a minute, 8:20:00 left"]
