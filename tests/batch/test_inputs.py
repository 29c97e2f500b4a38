import os
import shutil
from pathlib import Path

import pytest
from batch.jobs import save_document, save_pictures

import visum
from visum.documents.inputs import Inputs


def found(*names, listing=None, **settings):
    inputs = Inputs(**settings)
    for name in names:
        inputs.add(name)
    if listing is not None:
        Path("list.txt").write_bytes(listing)
        inputs.add_list(Path("list.txt"))
    return [(item.file, item.page) for item in inputs]


def copy_picture(*names):
    save_pictures("source", 1)
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("source/000.png", name)


def test_a_folder_gives_its_pictures_and_nothing_else():
    wanted = ["in/B.PNG", "in/a.jpg", "in/deep/er/c.Jpeg", "in/download", "in/photo.jpg_large"]
    copy_picture(*wanted, "in/.hidden.png", "in/.cache/d.png", "in/__MACOSX/e.png", "in/@eaDir/f.png", "in/Thumbs.db")
    Path("in/notes.txt").write_text("P1 is the first priority")
    Path("in/mail.eml").write_text("Content-Type: application/pdf\n\n%PDF-1.4")
    Path("in/zero.png").touch()
    os.mkfifo("in/pipe")
    os.mkfifo("in/pipe.png")
    assert found("in") == [*((name, 1) for name in wanted), ("in/pipe.png", None), ("in/zero.png", None)]


def test_pages_are_chosen_in_documents_only():
    copy_picture("in/a.png")
    save_document("in/b.pdf", 3)
    save_document("in/c.tif", 2)
    save_document("in/d.pdf", 1)
    expected = [("in/a.png", 1), ("in/b.pdf", 2), ("in/b.pdf", 3), ("in/c.tif", 2), ("in/d.pdf", None)]
    assert found("in", pages="2-") == expected


def test_every_spelling_of_a_file_counts_once_and_links_may_loop():
    copy_picture("in/b.png", "elsewhere/c.png")
    Path("in/a.png").symlink_to("b.png")
    Path("in/loop").symlink_to(".")
    Path("in/again").symlink_to("../in")
    Path("in/self").symlink_to("self")
    Path("in/out").symlink_to("../elsewhere")
    names = "in", "./in/../in/b.png", Path("in").absolute(), "in/**/*.png"
    assert found(*names) == [("in/b.png", 1), ("in/out/c.png", 1)]


def test_patterns_match_any_case_and_yield_to_real_names():
    copy_picture("set [1]/a.JPG", "set [1]/sub/b.jpg", "set [1]/.c.jpg", "set [1]/d.png", "x[1].png", "x1.png")
    assert found("set [1]/**/*.jpg") == [("set [1]/a.JPG", 1), ("set [1]/sub/b.jpg", 1)]
    assert found("x[1].png") == [("x[1].png", 1)]
    assert found("x[0-9].png") == [("x1.png", 1)]


@pytest.mark.parametrize("name", ["missing.png", "*.png", "", "a/**b/*", "https://example.invalid/a.png", "x" * 5000])
def test_a_name_that_gives_nothing_is_refused(name):
    with pytest.raises(visum.RequestError):
        Inputs().add(name)


def test_an_unreadable_folder_is_an_item_with_an_error(monkeypatch):
    copy_picture("in/locked/a.png", "in/z.png")
    scandir = os.scandir

    def guarded(folder):  # file modes do not stop root
        if folder == "in/locked":
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", guarded)
    assert found("in") == [("in/locked", None), ("in/z.png", 1)]


def test_a_list_as_people_save_it():
    copy_picture("a, b.png", "März.png", "c*.png", "c1.png")
    listing = '\ufeffa, b.png\r\n\r\n  \r\n"März.png" \r\nc*.png\r\ngone.png\r\na, b.png'.encode()
    assert found(listing=listing) == [("a, b.png", 1), ("März.png", 1), ("c*.png", 1), ("gone.png", None)]


def test_a_listed_path_may_be_relative_to_the_list():
    copy_picture("set/a.png")
    Path("set/list.txt").write_text("a.png\n")
    inputs = Inputs()
    inputs.add_list(Path("set/list.txt"))
    assert [item.file for item in inputs] == ["set/a.png"]


@pytest.mark.parametrize(
    ("listing", "message"),
    [(b"\n\n", "lists no files"), (b"gone.png\n", "none of the paths"), ("a.png".encode("utf-16"), "UTF-8")],
)
def test_a_useless_list_is_refused(listing, message):
    with pytest.raises(visum.RequestError, match=message):
        found(listing=listing)
