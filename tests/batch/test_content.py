"""An item is known by its content as well as by its name."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
from batch.jobs import read, save_document, save_pictures, words

import visum
from visum.batch.identity import job_settings
from visum.batch.job import Job
from visum.batch.results import Results
from visum.checkpoint.ollama import OllamaPair
from visum.checkpoint.ollama_preset import Preset
from visum.checkpoint.sources import open_model
from visum.cli import main
from visum.media.pages import Document


def edit(change):
    Path("out.jsonl").write_text("".join(f"{json.dumps(change(line))}\n" for line in read()))


def first_run(*paths, digests=True):
    """Each answer is then marked with its item, which shows whether it is kept and where it goes."""
    assert main(words(*paths)) == 0
    edit(lambda line: line | {"text": f"was {line['file']} {line['page']}"})
    if not digests:
        edit(lambda line: {key: value for key, value in line.items() if key != "sha256"})


def table(*paths):
    assert main(words(*paths, "--csv", "out.csv")) == 0
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        return [(row["file"], row["text"] if row["text"][:4] == "was " else "new") for row in csv.DictReader(file)]


@pytest.mark.parametrize(("move", "digests"), [(shutil.move, True), (shutil.copytree, True), (shutil.move, False)])
def test_a_project_that_moved_is_not_answered_again(move, digests, monkeypatch):
    save_pictures("project/in", 1)
    shutil.copy("project/in/000.png", "project/in/twin.png")
    save_document("project/in/scan.pdf", 2)
    top = Path.cwd()
    monkeypatch.chdir("project")
    first_run("in", digests=digests)
    move(top / "project", top / "renamed")
    monkeypatch.chdir(top / "renamed")
    monkeypatch.setattr(visum, "load", lambda **_: pytest.fail("the model was loaded"))
    items = [("in/000.png", 1), ("in/scan.pdf", 1), ("in/scan.pdf", 2), ("in/twin.png", 1)]
    assert table("in", "--pages", "2") == [(file, f"was {file} {page}") for file, page in items]
    assert all(Path(line["path"]).is_file() and "renamed" in line["path"] for line in read())


def test_answers_follow_files_that_are_renamed_or_swapped():
    save_pictures("in", 3)
    first_run("in")
    for old, new in [("000", "x"), ("001", "000"), ("x", "001"), ("002", "z")]:
        Path(f"in/{old}.png").rename(f"in/{new}.png")
    expected = [("001", "000"), ("000", "001"), ("z", "002")]
    assert table("in") == sorted((f"in/{new}.png", f"was in/{old}.png 1") for new, old in expected)


def test_an_overwritten_file_loses_all_its_answers_whatever_its_date():
    save_pictures("in", 2)
    save_document("in/scan.tif", 3)
    first_run("in")
    before = Path("in/000.png").stat()
    shutil.copy("in/001.png", "in/000.png")
    os.utime("in/000.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    save_document("in/scan.tif", 2)
    expected = [("in/000.png", "new"), ("in/001.png", "was in/001.png 1"), *[("in/scan.tif", "new")] * 2]
    assert table("in") == expected
    main(words("in/001.png", output="fresh.jsonl"))
    assert read()[0]["text"] == read("fresh.jsonl")[0]["text"]


def test_a_file_that_changed_in_a_project_that_moved_has_one_row(monkeypatch):
    save_pictures("project/in", 2)
    monkeypatch.chdir("project")
    first_run("in/000.png")
    Path.cwd().rename(Path.cwd().with_name("renamed"))
    Path("in/001.png").replace("in/000.png")
    assert table("in") == [("in/000.png", "new")]


def test_answers_about_other_and_deleted_files_stay():
    save_pictures("in", 3)
    first_run("in")
    Path("in/001.png").unlink()
    assert table("in/000.png") == [(f"in/00{number}.png", f"was in/00{number}.png 1") for number in range(3)]


def test_answers_without_digests_are_judged_by_date_once_and_then_by_content():
    save_pictures("in", 3)
    first_run("in", digests=False)
    later = Path("out.jsonl").stat().st_mtime + 60
    os.utime("in/000.png", (later, later))
    assert [text for _, text in table("in")] == ["new", "was in/001.png 1", "was in/002.png 1"]
    os.utime("in/001.png", (later, later))
    shutil.copy("in/000.png", "in/002.png")
    assert [text for _, text in table("in")] == ["new", "was in/001.png 1", "new"]


def test_the_back_end_may_change_only_where_it_changes_no_answer(capsys):
    save_pictures("in", 1)
    fast = ["in", "--precision", "fast", "-o", "fast.jsonl"]
    assert main(words("in")) == main(words(*fast, "--backend", "cpu")) == 0
    assert main(words("in", "--backend", "numpy")) == 0
    assert main(words(*fast, "--backend", "numpy")) == 1
    assert "other settings (backend)" in capsys.readouterr().err
    record = json.loads(Path("fast.jsonl.settings.json").read_text())
    del record["settings"]["backend"]  # as visum 0.1.0 wrote it
    Path("fast.jsonl.settings.json").write_text(json.dumps(record))
    assert main(words(*fast, "--backend", "numpy")) == 0


def test_an_ollama_modelfile_is_part_of_the_job():
    pair = open_model(*tiny.gguf_pair("smolvlm"))

    def settings(**preset):
        return job_settings(
            Job((None, "Read.")), OllamaPair(**vars(pair), preset=Preset(**preset)), {"precision": "exact"}
        )

    with Results(Path("out.jsonl")) as results:
        results.begin(settings(system="Be brief."), lambda line: line)
        results.write({"file": "a", "page": 1, "text": "", "path": "/a"})
    with Results(Path("out.jsonl")) as results:
        results.check_settings(settings(system="Be brief.", has_template=True))
        for other in (settings(), settings(system="Be brief.", generation={"repetition_penalty": 1.2})):
            with pytest.raises(visum.RequestError, match=r"other settings \(modelfile\)"):
                results.check_settings(other)


def test_a_page_that_cannot_be_drawn_is_named_and_retried(monkeypatch, capsys):
    save_document("scan.pdf", 3)
    render = Document.render

    def failing(document, page, dpi):
        if page == 2:
            raise visum.ImageError("it takes too long to draw.")
        return render(document, page, dpi)

    with monkeypatch.context() as patch:
        patch.setattr(Document, "render", failing)
        assert main(words("scan.pdf")) == 1
    assert "scan.pdf, page 2: it takes too long" in capsys.readouterr().err
    assert ["text" in line for line in read()] == [True, False, True]
    assert main(words("scan.pdf")) == 0
    assert ["text" in line for line in read()] == [True] * 3


def test_the_leading_space_is_dropped_and_special_keeps_control_tokens(capsys):
    save_pictures("in", 1)
    assert main(words("in", "--grammar", 'root ::= "  a"')) == 0
    assert main(words("in", "--grammar", 'root ::= "  a"', "--special", output="special.jsonl")) == 0
    assert (read()[0]["text"], read("special.jsonl")[0]["text"]) == (" a", " a<end_of_utterance>")
    assert main(words("in", "--grammar", 'root ::= "  a"', "--special")) == 1
    assert "other settings (special)" in capsys.readouterr().err
