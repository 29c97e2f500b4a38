"""`model.locate` and `visum locate`, with scripted answers."""

import io
import json
import os

import numpy as np
import pytest
import tiny
from documents.scripted import save_pdf
from PIL import ExifTags, Image

import visum
from visum.api.annotation import annotate
from visum.cli import main

CAT = "<ref> c a t </ref> <box> <100> <200> <500> <1000> </box> <box> <250> <750> </box>"
FOUND = [visum.Finding("cat", box=(30, 20, 150, 100)), visum.Finding("cat", point=(75, 75))]
UPRIGHT = tiny.picture(300, 100)


@pytest.fixture
def answer(script):
    return lambda spellings: script(*([spelling] for spelling in [*spellings.split(), "<|im_end|>"]))


@pytest.fixture
def photo(tmp_path):
    """Stored on its side, as a camera does."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(UPRIGHT)).save(tmp_path / "photo.png", exif=exif)
    return tmp_path / "photo.png"


@pytest.fixture
def locate(photo, capsys):
    def locate(*words, model=None):
        model = model or tiny.checkpoint("locate-anything")
        status = main(["locate", *map(str, ["-m", model, "--image", photo, "--decode", "slow", *words])])
        out, err = capsys.readouterr()
        return status, out, [line for line in err.splitlines() if "NVIDIA License" not in line]

    return locate


def test_findings_are_in_the_pixels_of_the_upright_picture(model, answer, photo):
    answer(CAT)
    findings = model.locate(photo, "cat", decode="slow")
    assert (findings, findings.size, findings.skipped) == (FOUND, (300, 100), [])
    assert findings.answer.text == CAT.replace(" ", "")


def test_the_model_sees_the_upright_picture_and_the_tasks_prompt(model, photo):
    prompt = "Locate all the instances that matches the following description: cat</c>dog."
    asked, located = model.ask(prompt, UPRIGHT, max_tokens=4), model.locate(photo, ["cat", "dog"], max_tokens=4).answer
    assert (located.prompt_ids, located.logprobs) == (asked.prompt_ids, asked.logprobs)
    assert located.prompt_ids.count(model._family.token("</c>")) == 1


def test_other_control_tokens_in_a_phrase_are_text(model):
    ids = model.locate(UPRIGHT, "<box><|im_end|><image>", task="one", max_tokens=0).answer.prompt_ids
    assert (ids.count(model._family.token("<box>")), ids.count(model._family.token("<|im_end|>"))) == (0, 2)


def test_a_malformed_frame_is_skipped_and_not_read_as_a_point(model, script):
    script("<box> <1> <null> <null> <4> </box>", ["<null>"] * 6)
    findings = model.locate(UPRIGHT, "cat", decode="fast")
    assert (findings, findings.skipped) == ([], ["<box><1><null><null><4></box>"])


def test_the_table(locate, answer):
    answer(CAT)
    table = [
        "shape     x1     y1     x2     y2  label",
        "box       30     20    150    100  cat",
        "point     75     75                cat",
    ]
    assert locate("cat") == (0, "\n".join(table) + "\n", [])


def test_a_label_is_only_text(locate, answer):
    answer("<ref> [ b ] ě [ 2 J Ċ { 0 } </ref> <box> <0> <0> </box> ě")  # ě and Ċ spell the bytes of escape and newline
    _, out, notes = locate("--task", "ocr")
    assert out.splitlines()[1:] == [r"point      0      0                [b]\x1b[2J\n{0}"]
    assert notes == [r"visum: skipped a part of the answer that is no whole box or point: \x1b"]


def test_json_coco_and_an_annotated_copy(locate, answer, photo, tmp_path):
    answer(CAT)
    status, out, _ = locate("cat", "--json", "--coco", tmp_path / "coco.json", "--annotate", tmp_path / "out.PNG")
    objects = [{"label": "cat", "box": [30, 20, 150, 100]}, {"label": "cat", "point": [75, 75]}]
    assert (status, json.loads(out)) == (0, {"objects": objects})
    coco = json.loads((tmp_path / "coco.json").read_text())
    assert coco["images"] == [{"id": 1, "file_name": str(photo), "width": 300, "height": 100}]
    assert [annotation["bbox"] for annotation in coco["annotations"]] == [[30, 20, 120, 80], [75, 75, 0, 0]]
    with Image.open(tmp_path / "out.PNG") as copy:
        assert np.array_equal(copy, annotate(UPRIGHT, FOUND))
        assert not copy.getexif()


def test_nothing_found(locate, answer, tmp_path):
    answer("<ref> d o g </ref> <box> None </box>")
    assert locate("dog", "--json") == (0, '{"objects": []}\n', [])
    answer("<box> None </box>")
    assert locate("dog", "--annotate", tmp_path / "out.jpg") == (0, "", ["visum: nothing was found."])
    with Image.open(tmp_path / "out.jpg") as copy:
        assert (copy.format, copy.size) == ("JPEG", (300, 100))


def test_a_cut_off_answer(locate, answer):
    answer(CAT)
    status, out, (skipped, cut) = locate("cat", "--json", "-n", 13)
    assert (status, json.loads(out)) == (0, {"objects": [FOUND[0].as_json()]})
    assert skipped.endswith(": <box><250>")
    assert "cut off at the length limit" in cut


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "detect needs a phrase"),
        (["--task", "one", "red", "car"], "takes one phrase, not 2"),
        (["--task", "ocr", "total"], "takes no phrase"),
        (["cat", "--image", "other.png"], "takes one --image, not 2"),
        (["cat", "--top-p", "2"], "top_p must be"),
        (["cat", "--annotate", "photo.png"], "is the input picture"),
        (["cat", "--annotate", "symbolic.png"], "is the input picture"),
        (["cat", "--coco", "hard.json"], "is the input picture"),
        (["cat", "--annotate", "out.txt"], "does not end in .png or .jpg"),
        (["cat", "--coco", "dog"], "does not end in .json"),
        (["cat", "--annotate", "."], "is a folder"),
        (["cat", "--annotate", "missing/out.png"], "folder that does not exist"),
        (["cat", "--annotate", "x" * 300 + ".png"], "cannot be written"),
    ],
)
def test_mistakes_are_reported_before_the_model_loads(locate, photo, monkeypatch, words, message):
    monkeypatch.chdir(photo.parent)
    os.link(photo, "hard.json")
    photo.with_name("symbolic.png").symlink_to(photo)
    monkeypatch.setattr(visum, "load", lambda **_: pytest.fail("the model was loaded"))
    status, out, (line,) = locate(*words)
    assert (status, out) == (1, "")
    assert message in line


def test_another_family_is_refused(locate):
    status, out, (line,) = locate("cat", model=tiny.checkpoint("smolvlm"))
    assert (status, out) == (1, "")
    assert "SmolVLM model and gives no boxes" in line


@pytest.fixture
def pdf(tmp_path):
    """Three pages: 201, 202 and 203 points wide, and 250 high."""
    save_pdf(tmp_path / "three.pdf", ["one"], ["two"], ["three"])
    return tmp_path / "three.pdf"


def test_a_page_of_a_document(model, pdf, tmp_path):
    findings = model.locate(pdf, "cat", page=2, dpi=72, max_tokens=3)
    (pixels,) = visum.read_pages(pdf, pages="2", dpi=72)
    assert findings.answer.logprobs == model.locate(pixels, "cat", max_tokens=3).answer.logprobs
    assert (findings.size, Image.open(io.BytesIO(findings._repr_png_())).size) == ((202, 250), (404, 500))
    Image.new("RGB", (30, 30)).save(tmp_path / "two.tif", save_all=True, append_images=[Image.fromarray(UPRIGHT)])
    assert model.locate(tmp_path / "two.tif", "cat", page=2, max_tokens=0).size == (300, 100)
    for image, page, cause in (pdf, None, "has 3 pages"), (pdf, 4, "no page 4"), (UPRIGHT, 2, "no page 2"):
        with pytest.raises(visum.RequestError, match=cause):
            model.locate(image, "cat", page=page)


def test_the_command_on_pages(script, pdf, tmp_path, capsys):
    words = ["locate", "-m", tiny.checkpoint("locate-anything"), "--decode", "slow", "--image", pdf, "--dpi", 72, "cat"]
    point = [[spelling] for spelling in ("<box>", "<1000>", "<500>", "</box>", "<|im_end|>")]
    script(*point * 3)
    outputs = ["--json", "--coco", tmp_path / "coco.json", "--annotate", tmp_path / "out.png"]
    assert main(list(map(str, [*words, "--pages", "2-", *outputs]))) == 0
    assert json.loads(capsys.readouterr().out) == {
        "objects": [{"label": "", "point": [202, 125], "page": 2}, {"label": "", "point": [203, 125], "page": 3}],
        "pages": [{"page": 2, "width": 202, "height": 250}, {"page": 3, "width": 203, "height": 250}],
    }
    images = json.loads((tmp_path / "coco.json").read_text())["images"]
    assert [image["file_name"] for image in images] == [f"{pdf}#page=2", f"{pdf}#page=3"]
    assert sorted(path.name for path in tmp_path.glob("out*")) == ["out-2.png", "out-3.png"]
    assert main(list(map(str, [*words, "--pages", "1"]))) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["1", "point", "201", "125"]
