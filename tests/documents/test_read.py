"""`visum read` and `Model.read`."""

import json
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tiny
from batch.jobs import PATIENCE, save_document, start
from documents.scripted import PARAGRAPH, doctags, read, save_pdf, tag, words
from PIL import Image

import visum
from visum.cli import main
from visum.cli.run import JSON_KEYS
from visum.documents.recipes import PLAIN, choose_recipe
from visum.media.pages import Document

GOOD = doctags(tag("text", PARAGRAPH))
BAD = {
    "loop": (GOOD + "<text>la la la", "loop"),
    "cut short": (GOOD + "<text>The", "length"),
    "does not parse": GOOD + "stray words",
    "misses 100%": doctags(tag("text", "Something else.")),
    "fell into": (GOOD + "".join(tag("text", PARAGRAPH, (1, top, 9, 499)) for top in range(30)), "length"),
    "into a loop": doctags(*[tag("text", PARAGRAPH)] * 9),
}


@pytest.fixture(scope="module")
def model():
    return visum.load(tiny.checkpoint("smolvlm"), threads=1)


def visible(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.*") if "/." not in str(path))


def test_pages_come_in_order_and_as_they_are_read(script, capsys):
    save_pdf("a.pdf", ["one"], ["two"], [], ["four"])
    second_done, printed = threading.Event(), []

    def first():
        assert second_done.wait(PATIENCE)
        return doctags(tag("text", "First."))

    def last():
        while "First." not in "".join(printed) and len(printed) < 100 * PATIENCE:
            printed.append(sys.stdout.getvalue())
            threading.Event().wait(0.01)
        return doctags(tag("text", "Last."))

    script.answers = {1: [first], 2: [lambda: second_done.set() or doctags(tag("text", "Second."))], 4: [last]}
    assert read("a.pdf") == 0
    assert "First." in printed[-1]
    assert capsys.readouterr() == ("First.\n\nSecond.\n\nLast.\n", "")
    assert sorted(script.pages_asked) == [1, 2, 4]  # the blank page costs nothing
    assert script.asked[0][1:] == (
        ["Convert this page to docling."],
        {"temperature": 0, "stop": "</doctag>", "seed": 0},
    )
    assert list(Path("cache").iterdir()) == []


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_page_is_tried_again_and_then_marked(cause, script, capsys):
    save_pdf("a.pdf", [PARAGRAPH], [PARAGRAPH])
    script.answers = {1: [BAD[cause], GOOD], 2: [BAD[cause]]}
    assert read("a.pdf", "--json") == 1
    out, err = capsys.readouterr()
    mended, bad = json.loads(out)["pages"]
    assert (mended["markdown"], mended["problem"], mended["attempts"]) == (PARAGRAPH, None, 2)
    assert cause in bad["problem"] and bad["markdown"].startswith("> Warning: page 2 was not read well")
    assert bad["markdown"].count(PARAGRAPH) <= 2
    assert f"a.pdf, page 2: {bad['problem']}" in err and "page 1" not in err and "1 of 2 pages" in err
    assert [options["temperature"] for page, _, options in script.asked if page == 2] == [0, 0.3, 0.6]
    for form in ("markdown", "html", "text"):
        assert read("a.pdf", "--to", form, "--pages", "2") == 1
        assert "Warning: page 2 was not read well" in capsys.readouterr().out


def test_the_fullest_bad_attempt_is_kept(script, model):
    save_pdf("a.pdf", [PARAGRAPH])
    script.answers = {1: [doctags(), BAD["cut short"], BAD["misses 100%"]]}
    with pytest.warns(UserWarning, match="page 1 of a.pdf was not read well"):
        (page,) = model.read("a.pdf").pages
    assert [block.text for block in page.blocks] == [PARAGRAPH] and page.attempts == 3


def test_json_has_an_object_for_each_document(script, capsys, model):
    save_pdf("in/a.pdf", ["one"], [])
    Path("in/b.pdf").write_text("no document")
    script.answers = {1: [doctags(tag("page_header", "Top", (0, 0, 250, 50)), tag("text", "<b>One</b>"))]}
    assert read("in", "--json") == 1
    out, err = capsys.readouterr()
    document, broken = map(json.loads, out.splitlines())
    assert (broken["file"], broken["pages"]) == ("in/b.pdf", []) and err.count(broken["error"]) == 1
    page, blank = document["pages"]
    assert page["blocks"][0] == {"kind": "page_header", "text": "Top", "box": [0, 0, 201, 50]}
    assert (page["markdown"], page["output_ids"], page["width"]) == ("\\<b>One\\</b>", [3], 402)
    assert (blank["page"], blank["markdown"], blank["blocks"], blank["forward_passes"]) == (2, "", [], 0)
    assert page.keys() == blank.keys() > set(JSON_KEYS)
    assert model.read("in/a.pdf").as_json() == document
    assert model.read(Path("in/a.pdf").read_bytes()).markdown == page["markdown"]
    with pytest.warns(UserWarning, match="in/b.pdf"):
        assert [(page.file, bool(page.problem)) for page in model.read("in").pages[1:]] == [
            ("in/a.pdf", False),
            ("in/b.pdf", True),
        ]
    with pytest.raises(visum.ImageError):
        model.read("in/b.pdf")


def test_files_and_figures_and_a_second_run_that_reads_nothing(script, monkeypatch):
    for name in ("in/a b.pdf", "in/a b.PDF2.pdf", "in/deep/a b.pdf", "other/a b.pdf"):
        save_pdf(name, ["one", name])
    script.answers = {1: [doctags(tag("picture", box=(0, 0, 250, 100)), tag("text", "<script>x</script>"))]}
    assert read("in", "other/a b.pdf", "-o", "in") == 0
    assert [name for name in visible("in") if name.endswith(".md")] == [
        "a b.PDF2.md",
        "a b.md",
        "a b.pdf.md",
        "deep/a b.md",
    ]
    assert Path("in/deep/a b.md").read_text().startswith("![Figure](a%20b-figures/page-1-1.png)\n\n")
    expected = next(visum.read_pages("in/deep/a b.pdf"))[:100, :201]
    assert np.array_equal(Image.open("in/deep/a b-figures/page-1-1.png"), expected) and expected.min() < 200

    monkeypatch.setattr(visum, "load", lambda **_: pytest.fail("the model was loaded"))
    shutil.move("in", "moved")
    assert read("moved", "-o", "moved", "--to", "html", "--review", "review.html") == 0
    html, review = Path("moved/a b.html").read_text(), Path("review.html").read_text()
    assert '<img src="a%20b-figures/page-1-1.png"' in html
    assert review.count('<img class="page" src="data:image/jpeg') == 3 and review.count('class="box"') == 6
    assert all("&lt;script&gt;x" in text and "<script" not in text for text in (html, review))


def test_a_changed_document_is_read_again_and_an_edited_result_is_kept(script, capsys):
    save_pdf("a.pdf", ["one"], ["two"])
    assert read("a.pdf", "-o", "a.txt") == 0
    save_pdf("a.pdf", ["new"])
    assert read("a.pdf", "-o", "a.txt") == 0
    assert (Path("a.txt").read_text(), len(script.asked)) == ("Page 1.\n", 3)
    Path("a.txt").write_text("Page one, corrected.")
    assert read("a.pdf", "-o", "a.txt") == 1
    assert "not an unchanged result" in capsys.readouterr().err and "corrected" in Path("a.txt").read_text()


@pytest.mark.parametrize("output", [[], ["-o", "a.md"]])
def test_a_stopped_job_reads_no_finished_page_again(output, script, capsys):
    save_pdf("a.pdf", *[["text"]] * 3)

    def interrupt():
        while sum(len(path.read_bytes().splitlines()) for path in Path().rglob("*.jsonl")) < 2:
            threading.Event().wait(0.01)
        raise KeyboardInterrupt

    script.answers = {2: [interrupt, doctags(tag("text", "Page 2."))]}
    assert read("a.pdf", *output) == 130
    capsys.readouterr()
    assert read("a.pdf", *output) == 0
    assert sorted(script.pages_asked) == [1, 2, 2, 3]
    assert (Path("a.md").read_text() if output else capsys.readouterr().out) == "Page 1.\n\nPage 2.\n\nPage 3.\n"


def test_a_page_that_cannot_be_drawn_is_named_and_the_others_are_read(script, capsys, monkeypatch):
    save_pdf("a.pdf", *[["text"]] * 3)
    render = Document.render
    monkeypatch.setattr(Document, "render", lambda self, page, dpi: render(self, 9 if page == 2 else page, dpi))
    assert read("a.pdf", "-o", "new", "--review", "new/r.html") == 1
    out, err = Path("new/a.md").read_text(), capsys.readouterr().err
    assert [part[:17] for part in out.split("\n\n")] == ["Page 1.", "> Warning: page 2", "Page 3.\n"]
    assert "a.pdf, page 2: " in err and 'href="#page-1">a.pdf, page 2' in Path("new/r.html").read_text()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["gone.pdf"], "no such file"),
        (["notes.html"], "not in a format"),
        (["a.pdf", "--recipe", "best"], "Choose from granite-docling, "),
        (["a.pdf", "--pages", "5"], "has no page 5"),
        (["a.pdf", "--dpi", "0"], "dpi is 0"),
        (["a.pdf", "-j", "{}"], "takes no schema"),
        (["a.pdf", "-o", "a.docx"], "visum writes .md"),
        (["a.pdf", "b.pdf", "-o", "both.md"], "several documents"),
        (["a.pdf", "--review", "b.pdf"], "End the name with .html"),
        (["a.pdf", "--review", "notes.html"], "did not write it"),
        (["a.pdf", "-o", "notes.html"], "not an unchanged result"),
    ],
)
def test_a_bad_request_is_refused_before_the_model_is_looked_for(more, message, capsys):
    save_pdf("a.pdf", ["one"])
    save_pdf("b.pdf", ["one"])
    Path("notes.html").write_text("mine")
    assert main(["read", "-m", "no-such-model.gguf", *more]) == 1
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["a.pdf", "b.pdf", "notes.html"]


def test_a_missing_extra_is_named_before_the_download(capsys, monkeypatch):
    save_pdf("a.pdf", ["one"])
    monkeypatch.setitem(sys.modules, "docling_core.types.doc", None)
    assert main(["read", "a.pdf"]) == 1
    assert "documents extra" in capsys.readouterr().err


def test_a_real_engine_gives_each_page_the_answer_that_it_gives_alone(model):
    save_document("scan.tif", 3)
    with start(words("scan.tif", "--json", "-n", "6", "--ignore-eos", "-o", "out")) as job:
        assert job.communicate(timeout=PATIENCE)[1].count("cut short") == 3 and job.returncode == 1
    pages = json.loads(Path("out/scan.json").read_text())["pages"]
    for page, pixels in zip(pages, visum.read_pages("scan.tif"), strict=True):
        alone = model.ask(PLAIN.prompt[1], [pixels], max_tokens=6, ignore_eos=True)
        assert (page["prompt_ids"], page["output_ids"]) == (alone.prompt_ids, alone.output_ids)


def test_the_recipe_follows_the_vocabulary_in_a_checkpoint_and_in_gguf(model):
    from visum.api.convert import convert

    tuned = shutil.copytree(tiny.checkpoint("smolvlm"), Path("tuned"))
    for path in tuned.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8").replace("<row_6_col_6>", "<doctag>"), encoding="utf-8")
    Path("pair").mkdir()
    pair = [convert(tuned, "f32", Path("pair"), mmproj=mmproj) for mmproj in (False, True)]
    models = model, visum.load(tuned), visum.load(*pair)
    assert [choose_recipe(each, None).name for each in models] == ["plain", "granite-docling", "granite-docling"]
    assert choose_recipe(models[1], "plain") is PLAIN
