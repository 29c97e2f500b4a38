import csv
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from batch.jobs import PATIENCE, count_lines, read, save_document, save_pictures, start, wait_for_lines, words

import visum
from visum.cli import main

SCHEMA = {
    "type": "object",
    "properties": {"total": {"enum": [-5]}, "shop": {"enum": ["=1+1"]}},
    "required": ["total", "shop"],
    "additionalProperties": False,
}


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(visum, "load", lambda *_, **__: pytest.fail("the model was loaded"))


def test_each_picture_and_page_gets_the_answer_of_visum_run(capsys):
    save_pictures("in", 3)
    save_document("in/Scan, März.PDF", 2)
    shutil.copy(Path(__file__).parents[1] / "media/turned.heic", "in/IMG.HEIC")
    Path("in/cut.png").write_bytes(Path("in/000.png").read_bytes()[:900])
    assert main(words("in")) == 1
    assert "6 answered, 1 failed" in capsys.readouterr().err

    *good, cut = read()
    assert [(line["file"], line["page"]) for line in good] == [
        *((f"in/00{number}.png", 1) for number in range(3)),
        ("in/IMG.HEIC", 1),
        ("in/Scan, März.PDF", 1),
        ("in/Scan, März.PDF", 2),
    ]
    assert cut.keys() == {"file", "page", "error", "path"} and "in/cut.png" in cut["error"]
    assert len({line["text"] for line in good}) > 2
    for line in good:
        main(["run", *words()[1:-2], "--json", "--image", line["file"], "--pages", str(line["page"])])
        assert line["text"] == json.loads(capsys.readouterr().out)["text"].removeprefix(" ")


@pytest.mark.parametrize("prompt", ["Look: <__media__> Well?", "User:<image>What?\\nAssistant:"])
def test_markers_mean_what_they_mean_in_visum_run(prompt, capsys):
    save_pictures("in", 1)
    assert main(words("in", "-p", prompt)) == 0
    main(["run", *words()[1:-2], "-p", prompt, "--json", "--image", "in/000.png"])
    assert read()[0]["text"] == json.loads(capsys.readouterr().out)["text"].removeprefix(" ")


def test_killed_at_twenty_moments_a_job_ends_with_every_item_once():
    save_pictures("in", 150)
    save_document("in/scan.pdf", 3)
    Path("in/000.jpg").write_text("no picture")
    assert main(words("in", output="whole.jsonl")) == 1
    moments = random.Random(8)
    for _ in range(20):
        with start(words("in")) as job:
            try:
                if moments.random() < 0.7:
                    wait_for_lines(job, min(count_lines() + moments.randint(1, 5), 154))
                    job.wait(moments.uniform(0, 0.005))
                else:
                    job.wait(moments.uniform(0, 0.4))  # while it starts, or repairs the file
            except subprocess.TimeoutExpired:
                job.kill()
    assert main(words("in")) == 1
    assert read() == read("whole.jsonl")


def test_a_second_process_is_refused_and_ctrl_c_keeps_whole_lines(capsys):
    save_pictures("in", 40)
    arguments = words("in", "-n", "300", "--ignore-eos", "-np", "2")
    with start(arguments) as job:
        wait_for_lines(job, 1)
        job.send_signal(signal.SIGSTOP)
        try:
            Path("link.jsonl").symlink_to("out.jsonl")
            assert main([*arguments, "-o", "link.jsonl"]) == 1
        finally:
            job.send_signal(signal.SIGINT)
            job.send_signal(signal.SIGCONT)
        assert (job.communicate(timeout=PATIENCE)[1], job.returncode) == ("", 130)
    assert "another visum batch" in capsys.readouterr().err
    assert 1 <= len(read()) < 40


def test_a_full_disk_loses_nothing(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would keep a module's file that the limit cut short
    save_pictures("in", 20)
    with start(words("in"), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))) as job:
        message = job.communicate(timeout=PATIENCE)[1]
    assert job.returncode == 1 and message.startswith("visum: out.jsonl cannot be written") and message.count("\n") == 1
    kept = Path("out.jsonl").read_bytes()
    assert 0 < len(read()) < 20
    assert main(words("in")) == 0
    assert Path("out.jsonl").read_bytes().startswith(kept) and len(read()) == 20


def test_resuming_from_elsewhere_with_a_moved_model_retries_only_the_errors(capsys, monkeypatch):
    save_pictures("in", 2)
    save_pictures("other", 1)
    for name in ("in/mended.png", "in/removed.png", "in/still.png", "other/bad.png"):
        Path(name).write_text("no picture")
    assert main(words("in", "other")) == 1
    shutil.copy("in/000.png", "in/mended.png")
    Path("in/removed.png").unlink()
    moved = shutil.copytree(tiny.checkpoint("smolvlm"), Path("renamed").absolute())
    monkeypatch.chdir("in")
    assert main(words(".", "-t", "2", "-np", "3", output="../out.jsonl", model=moved)) == 1
    assert "1 answered, 1 failed, 2 done before" in capsys.readouterr().err
    outcomes = sorted((Path(line["path"]).name, "text" in line) for line in read("../out.jsonl"))
    answered = [(name, True) for name in ("000.png", "000.png", "001.png", "mended.png")]
    assert outcomes == sorted([*answered, ("bad.png", False), ("still.png", False)])


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:-9],
        lambda whole: whole[:5],
        lambda whole: whole[:-1],
        lambda whole: whole[:-9] + bytes(300),
        lambda whole: whole[: whole.index(b"\n")],
        lambda whole: b"\xef\xbb\xbf" + whole[: whole.index(b"\n")] + b"\r\n\r\n",
    ],
)
def test_a_torn_or_edited_end_is_repaired(damage):
    save_pictures("in", 3)
    main(words("in"))
    expected = read()
    Path("out.jsonl").write_bytes(damage(Path("out.jsonl").read_bytes()))
    assert main(words("in")) == 0
    lines = map(json.loads, filter(None, Path("out.jsonl").read_text("utf-8-sig").splitlines()))
    assert sorted(lines, key=lambda line: line["file"]) == expected


def test_other_settings_are_refused_before_the_model_loads(capsys, request):
    save_pictures("in", 1)
    assert main(words("in")) == 0
    before = Path("out.jsonl").read_bytes(), Path("out.jsonl.settings.json").read_bytes()
    tuned = shutil.copytree(tiny.checkpoint("smolvlm"), Path("tuned"))
    weights = bytearray((tuned / "model.safetensors").read_bytes())
    weights[len(weights) // 2] ^= 1
    (tuned / "model.safetensors").write_bytes(weights)
    request.getfixturevalue("no_model")
    changes = {
        "model": ["-m", tuned],
        "prompt": ["-p", "Read."],
        "system": ["-sys", "Be brief."],
        "max_tokens": ["-n", "7"],
        "precision": ["--precision", "fast"],
        "dpi": ["--dpi", "72"],
        "context": ["-c", "999"],
        "schema": ["-j", "{}"],
        "temperature": ["--temp", "0.5"],
    }
    for name, change in changes.items():
        assert main(words("in", *change)) == 1
        assert f"other settings ({name})" in capsys.readouterr().err
    assert main(words("in")) == 0  # and with nothing to do, no model loads either
    assert (Path("out.jsonl").read_bytes(), Path("out.jsonl.settings.json").read_bytes()) == before


@pytest.mark.parametrize(
    ("files", "more", "message"),
    [
        ({"out.jsonl": '{"file": "mine"}\n'}, [], "cannot continue it"),
        ({"out.jsonl.settings.json": "{}"}, [], "did not write it"),
        ({"out.jsonl.settings.json": '{"format": "visum-batch", "version": 2}'}, [], "newer visum"),
        ({"table.csv": "my,table\n"}, ["--csv", "table.csv"], "not an unchanged export"),
        ({}, ["--csv", "out.jsonl"], "where the results"),
        ({}, ["--csv", "nowhere/table.csv"], "does not exist"),
        ({}, ["-o", "in"], "is a folder"),
        ({}, ["-o", "-"], "standard output"),
        ({}, ["--csv", "/dev/stdout"], "standard output"),
        ({}, ["-o", "table.CSV"], "-o holds JSON Lines"),
        ({}, ["--csv", "table.xlsx"], "comma-separated"),
        ({}, ["in/*.{png,jpg}"], "Braces are not expanded"),
        ({}, ["-o", "in/000.png"], "cannot continue it"),
        ({}, ["missing.png"], "no such file"),
        ({}, ["--pages", "0"], "no page 0"),
        ({}, ["--dpi", "0"], "dpi is 0"),
        ({}, ["-np", "0"], "--parallel"),
        ({}, ["-p", "<image><image>"], "2 markers"),
    ],
)
def test_a_bad_request_changes_nothing_and_loads_no_model(files, more, message, capsys, no_model):
    save_pictures("in", 1)
    for name, content in files.items():
        Path(name).write_text(content)

    def visible_files():
        return {path: path.read_bytes() for path in Path().rglob("[!.]*.*")}

    before = visible_files()
    assert main(words("in", *more)) == 1
    assert message in capsys.readouterr().err
    assert visible_files() == before


@pytest.mark.parametrize("content", ["my notes", '{"name": "mine"}', '{"name": "mine"}\n'])
def test_a_stale_record_does_not_make_another_file_ours(content):
    save_pictures("in", 1)
    main(words("in"))
    Path("out.jsonl").write_text(content)
    assert main(words("in")) == 1
    assert Path("out.jsonl").read_text() == content


def test_a_fault_of_the_whole_job_is_one_message(capsys):
    save_pictures("in", 2)
    assert main(["batch", "-m", str(tiny.checkpoint("smolvlm")), "--locate", "cat", "-o", "out.jsonl", "in"]) == 1
    assert capsys.readouterr().err.count("gives no boxes") == 1
    assert not Path("out.jsonl").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems normalise or refuse these names")
def test_odd_names_survive_and_outputs_are_not_inputs():
    names = [os.fsdecode(b"\xff\xfe.png"), "Ma\u0308rz.png", "März.png", "a\nb\u2028[*].png", "=cmd.png"]
    save_pictures("source", 1)
    Path("in").mkdir()
    for name in names:
        shutil.copy("source/000.png", Path("in", name))
    for _ in range(2):
        assert main(words(*Path("in").iterdir(), "--csv", "in/out.csv", output="in/out.jsonl")) == 0
    assert [line["file"] for line in read("in/out.jsonl")] == sorted(f"in/{name}" for name in names)


def test_schema_fields_become_columns_and_a_cut_answer_is_an_error():
    save_pictures("in", 1)
    job = words("in", "-j", json.dumps(SCHEMA), "--csv", "out.csv")

    def table():
        with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))

    assert main([*job, "-n", "3"]) == 1
    (line,) = read()
    assert "text" not in line and line["partial"].startswith("{")
    assert table()[1] == ["in/000.png", "1", "", "", line["error"]] and "limit of 3 tokens" in line["error"]

    assert main([*job, "-n", "80"]) == 0  # with no answer on record, the settings may change
    headings, row = table()
    assert headings[:5] == ["file", "page", "total", "shop", "error"] and row[:5] == [
        "in/000.png",
        "1",
        "-5",
        "'=1+1",
        "",
    ]
    assert headings[5:] == ["confidence.total", "confidence.shop", "lowest_confidence"]
    assert list(map(float, row[5:])) == pytest.approx([1, 1, 1])  # the schema left no choice


@pytest.mark.filterwarnings("ignore:LocateAnything's weights")
def test_locating_gives_what_model_locate_gives():
    save_pictures("in", 12)
    folder = tiny.checkpoint("locate-anything")
    job = ["batch", "-m", str(folder), "--precision", "exact", "-n", "40", "-t", "1", "-o", "out.jsonl", "in"]
    assert main([*job, "--locate", "cat", "--locate", "dog", "--coco", "coco.json"]) == 0
    model = visum.load(folder, precision="exact", threads=1)
    for line in read():
        findings = model.locate(line["file"], ["cat", "dog"], max_tokens=40)
        assert (line["text"], line["width"], line["height"]) == (findings.answer.text, *findings.size)
        assert line["objects"] == [finding.as_json() for finding in findings]
    coco = json.loads(Path("coco.json").read_text())
    assert [image["file_name"] for image in coco["images"]] == [line["file"] for line in read()]
    assert [(kind["id"], kind["name"]) for kind in coco["categories"][:2]] == [(1, "cat"), (2, "dog")]


def test_a_table_is_in_reading_order_whatever_order_the_answers_came_in():
    save_document("Scan 10.tif", 1)
    save_document("scan 2.tif", 11)
    main(words("scan 2.tif", "--pages", "10-"))
    assert main(words("Scan 10.tif", "scan 2.tif", "--csv", "out.csv")) == 0
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        places = [(row["file"], int(row["page"])) for row in csv.DictReader(file)]
    assert places == [*(("scan 2.tif", page) for page in range(1, 12)), ("Scan 10.tif", 1)]


def test_a_list_can_be_piped_in():
    save_pictures("in", 3)
    process = start(words("--files-from", "-"), stdin=subprocess.PIPE)
    process.communicate("in/002.png\r\n\nin/000.png", timeout=PATIENCE)
    assert [(line["file"], "text" in line) for line in read()] == [("in/000.png", True), ("in/002.png", True)]


def test_the_limit_may_rise_while_every_answer_has_ended_by_itself(capsys):
    save_pictures("in", 2)
    job = words("-j", json.dumps(SCHEMA))
    assert main([*job, "-n", "3", "in"]) == 1
    assert all(line["error"].endswith("3 tokens. Raise -n.") for line in read())
    assert main([*job, "-n", "80", "in/000.png"]) == 0
    assert main([*job, "-n", "90", "in"]) == 0
    assert main([*job, "-n", "90", "-o", "fresh.jsonl", "in"]) == 0
    assert read() == read("fresh.jsonl")
    assert main([*job, "-n", "80", "in"]) == 1
    assert "other settings (max_tokens)" in capsys.readouterr().err


def test_the_limit_may_not_rise_once_it_has_cut_an_answer(capsys):
    save_pictures("in", 1)
    main(words("in", "--ignore-eos"))
    assert main(words("in", "--ignore-eos", "-n", "7")) == 1
    assert "other settings (max_tokens)" in capsys.readouterr().err
