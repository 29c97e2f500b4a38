import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from batch.jobs import read, save_document, save_pictures, words

import visum
from visum.batch.sidecars import Sidecars
from visum.cli import main
from visum.documents.inputs import Inputs


def texts():
    return {str(path): path.read_text(encoding="utf-8") for path in Path("in").rglob("*.txt") if path.is_file()}


def pictures(*names):
    save_pictures("source", 1)
    Path("in").mkdir(exist_ok=True)
    for name in names:
        shutil.copy("source/000.png", Path("in", name))


def planned(name="in", prefix="", limited=True):
    inputs = Inputs()
    inputs.add(name)
    items = list(inputs)
    return Sidecars(items, Path("ledger.jsonl"), prefix, limited=limited), items


def caption(text="A cat.", finish_reason="stop", **settings):
    sidecars, items = planned(**settings)
    for item in items:
        sidecars.write({"path": item.path, "text": text, "finish_reason": finish_reason})
    return "\n".join(sidecars.outcomes.messages()), sidecars.outcomes.failed


def test_a_job_writes_captions_and_later_runs_mend_them_without_the_model(capsys, monkeypatch):
    def expected(prefix):
        return {line["file"].replace(".png", ".txt"): f"{prefix}{line['text']}\n" for line in read()}

    save_pictures("in", 4)
    job = words("in", "--grammar", "root ::= [a-zä]{3}", "-n", "12")
    assert main([*job[:-5], "in/000.png", *job[-4:]]) == 0 and not texts()
    assert main([*job, "--sidecar"]) == 0
    assert texts() == expected("") and "captions: 4 written." in capsys.readouterr().err

    monkeypatch.setattr(visum, "load", None)
    monkeypatch.chdir("in")
    Path("000.txt").unlink()
    Path("001.txt").write_text("Mended by me")
    assert main([*job[:-5], ".", *job[-4:], "-o", "../out.jsonl", "--sidecar", "--sidecar-prefix", "ohwx, "]) == 0
    monkeypatch.chdir("..")
    assert texts() == expected("ohwx, ") | {"in/001.txt": "Mended by me"}
    said = capsys.readouterr().err
    assert "1 written, 2 replaced." in said and "1 left alone" in said and "001.png" in said
    assert not list(Path("in").glob(".*"))


def test_captions_need_no_output_and_can_be_made_again(capsys, monkeypatch):
    def job(word, *more):
        return main([*words()[:-2], "--grammar", f'root ::= "{word}"', *more])

    save_pictures("in", 2)
    with pytest.raises(SystemExit):
        job("a", "in")
    assert "with -o" in capsys.readouterr().err
    assert job("a", "--sidecar", "inn") == 1 and [*Path().iterdir()] == [Path("in")]
    assert job("a", "--sidecar", "in") == 0 and [*Path().iterdir()] == [Path("in")]
    with monkeypatch.context() as patch:
        patch.setattr(visum, "load", None)
        assert job("a", "--sidecar", "in/*.png") == job("a", "--sidecar", "in/001.png") == 0
    Path("in/001.txt").write_text("Mine")
    assert job("b", "--sidecar", "in") == 1 and "delete this one" in capsys.readouterr().err
    Path("in/.visum-captions.jsonl").unlink()
    assert job("b", "--sidecar", "in") == 0 and texts() == {"in/000.txt": "b\n", "in/001.txt": "Mine"}


def test_a_changed_picture_gets_a_new_caption():
    save_pictures("in", 1)
    job = words("in", "--sidecar", "--grammar", "root ::= [a-z]{3}", "-n", "12")
    assert main(job) == 0
    Path("out.jsonl").write_text(Path("out.jsonl").read_text().replace(read()[0]["text"], "stale", 1))
    assert main(job) == 0 and texts() == {"in/000.txt": "stale\n"}
    Path("in/000.png").write_bytes(Path("in/000.png").read_bytes() + b"\0")
    assert main(job) == 0 and texts() == {"in/000.txt": f"{read()[0]['text']}\n"} != {"in/000.txt": "stale\n"}


def test_nothing_of_the_users_is_overwritten():
    pictures(*(f"{name}.png" for name in ("mine", "empty", "link", "dangling", "folder", "pipe", "upper", "same")))
    Path("in/mine.txt").write_text("Mine")
    Path("in/empty.txt").touch()
    Path("in/link.txt").symlink_to("mine.txt")
    Path("in/dangling.txt").symlink_to("../nowhere")
    Path("in/folder.txt").mkdir()
    os.mkfifo("in/pipe.txt")
    Path("in/upper.TXT").write_text("Mine")
    Path("in/same.txt").write_text("A cat.\n")
    before = texts()
    said, failed = caption()
    assert "1 already there" in said and "7 left alone" in said and "and 4 more" in said and not failed
    assert "8 left alone" in caption("A dog.")[0]  # the same words did not make it the job's
    assert texts() == before and not Path("nowhere").exists()


def test_a_caption_that_is_edited_back_or_becomes_a_link_is_the_users():
    pictures("a.png", "b.png")
    caption()
    assert caption(prefix="ohwx")[0] == "captions: 2 replaced."
    Path("in/a.txt").write_text("A cat.\n")
    Path("in/b.txt").rename("kept.txt")
    Path("in/b.txt").symlink_to("../kept.txt")
    assert "2 left alone" in caption("A dog.")[0]
    assert texts() == {"in/a.txt": "A cat.\n", "in/b.txt": "ohwx A cat.\n"} and Path("in/b.txt").is_symlink()


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_appears_during_the_write_stays(has_links, monkeypatch):
    pictures("a.png", "b.png")
    monkeypatch.setattr(os, "fsync", lambda _: Path("in/a.txt").exists() or Path("in/a.txt").write_text("Mine"))
    if not has_links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    caption()
    assert texts() == {"in/a.txt": "Mine", "in/b.txt": "A cat.\n"} and not list(Path("in").glob(".*"))


@pytest.mark.parametrize("other", ["März.jpg", "MÄRZ.png", "März.PNG", "Ma\u0308rz.webp"])
@pytest.mark.parametrize("name", ["in", "in/März.png"])
def test_pictures_never_share_a_caption(other, name):
    pictures("März.png", other)
    if len(list(Path("in").iterdir())) == 1:
        pytest.skip("this file system takes both names for one")
    assert "would share" in next(planned(name)[0].foreseen.messages())
    assert caption(name=name)[1] and not texts()


def test_a_link_is_captioned_where_it_is_and_a_document_is_not():
    pictures()
    Path("in/v1.2.png").symlink_to("../source/000.png")
    save_document("in/v1.2.pdf", 1)
    save_document("in/scan.tif", 2)
    said, failed = caption(" Ein Bär.\r\n\n  Er  schläft. ")
    assert "2 not written for a PDF" in said and not failed
    assert Path("in/v1.2.txt").read_bytes() == "Ein Bär. Er  schläft.\n".encode()
    assert len(texts()) == 1 and not Path("source/000.txt").exists()


@pytest.mark.parametrize(
    ("text", "finish_reason", "limited", "written"),
    [
        ("A", "length", True, True),
        ("A", "length", False, False),
        ("A A", "loop", True, False),
        (" ", "stop", True, False),
    ],
)
def test_only_a_usable_answer_is_a_caption(text, finish_reason, limited, written):
    pictures("a.png")
    assert caption(text, finish_reason, limited=limited)[1] != written
    assert texts() == ({"in/a.txt": "A\n"} if written else {})


def test_a_full_disk_leaves_the_old_caption_and_a_torn_ledger_only_loses_its_claim(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left")

    pictures("a.png", "b.png")
    caption()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        said, failed = caption("A dog.")
    assert failed and "in/a.png (No space left)" in said and set(texts().values()) == {"A cat.\n"}
    Path("ledger.jsonl").write_bytes(Path("ledger.jsonl").read_bytes()[:-9])
    caption("A dog.")
    caption("A fox.")
    assert texts() == {"in/a.txt": "A fox.\n", "in/b.txt": "A cat.\n"}


def test_a_read_only_folder_is_refused_before_the_model_loads(capsys, monkeypatch):
    pictures("a.png")
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "in")  # file modes do not stop root
    monkeypatch.setattr(visum, "load", None)
    assert main(words("in", "--sidecar")) == 1
    assert "in is read-only" in capsys.readouterr().err and not Path("out.jsonl").exists()
