"""What each recipe asks, and what it makes of the answers. The models are scripted."""

import threading

import numpy as np
import pytest
import tiny
from batch.jobs import PATIENCE
from documents.scripted import ScriptedStream, doctags, read, save_pdf, tag
from PIL import Image, ImageDraw

import visum
from visum.api import reading
from visum.documents.recipes import choose_recipe

BOXES = {"heading": (100, 50, 300, 90), "text": (100, 150, 700, 250), "table": (100, 300, 600, 500)}
BOXES |= {"formula": (200, 550, 500, 620), "list_item": (100, 650, 450, 690)}
MARGIN = 4


class Scripted:
    """`answer` gets the picture and the texts of a prompt."""

    def __init__(self, family, answer, name="model"):
        self.family, self.name, self._answer, self.asked = family, name, answer, []

    def has_token(self, text):
        return self.family == "SmolVLM"

    def stream(self, prompt, system=None, draft=(), **options):
        def result():
            self.asked.append((["<picture>" if not isinstance(p, str) else p for p in prompt], system, options))
            turn = self._answer(
                next(p for p in prompt if not isinstance(p, str)), *(p for p in prompt if isinstance(p, str))
            )
            text, reason = (turn, "stop") if isinstance(turn, str) else turn
            return visum.Answer(text, reason, [1], 1, 0, [3], [-0.5], 1, {}, {})

        return ScriptedStream(result)

    def read(self, recipe=None, layout=None, **options):
        (page,) = reading.read(self, "page.png", None, None, recipe, None, options, layout).pages
        return page


@pytest.fixture(autouse=True)
def page():
    """Each box has a bar of its own grey, by which a crop is known."""
    pytest.importorskip("docling_core", reason="needs the documents extra")
    picture = Image.new("RGB", (800, 1000), "white")
    for index, (left, top, right, _) in enumerate(BOXES.values()):
        ImageDraw.Draw(picture).rectangle((left, top, right - 1, top + 9), (10 * index,) * 3)
    picture.save("page.png")


def kind_of(crop):
    return list(BOXES)[crop.min() // 10]


def layout(pixels):
    others = [visum.Block("picture", "", (0, 700, 99, 799)), visum.Block("text", "invented", (300, 800, 500, 900))]
    blocks = [visum.Block(kind, "", tuple(map(float, box))) for kind, box in BOXES.items()]
    return [*blocks, *others, visum.Block("page_footer", "7", (0, 950, 50, 990))]


@pytest.mark.parametrize(
    ("family", "name", "recipe"),
    [
        ("Qwen2-VL", "olmOCR-7B-0225-preview", "qwen"),
        ("Qwen2.5-VL", "allenai/olmOCR-2-7B-1025", "olmocr"),
        ("Qwen2.5-VL", "Nanonets-OCR2-3B-Q4_K_M.gguf", "nanonets"),
        ("Qwen2.5-VL", "Qwen/Qwen2.5-VL-3B-Instruct", "qwen"),
        ("Qwen3-VL", "m", "qwen3-vl"),
        ("Qwen3.5", "m", "qwen"),
        ("LightOnOCR", "m", "lightonocr"),
        ("PaddleOCR-VL", "m", "paddleocr-vl"),
        ("GLM-OCR", "m", "glm-ocr"),
        ("LLaVA", "olmOCR-2", "plain"),
    ],
)
def test_each_model_gets_its_recipe(family, name, recipe):
    assert choose_recipe(Scripted(family, None, name), None).name == recipe


def test_lighton_is_sent_a_picture_of_its_size_and_no_text():
    Image.fromarray(tiny.picture(2000, 1000)).save("page.png")
    model = Scripted("LightOnOCR", lambda picture: str(picture.shape))
    assert model.read().markdown == "(770, 1540, 3)"
    assert model.asked == [(["<picture>"], None, {"temperature": 0.2, "top_p": 0.9, "max_tokens": 4096, "seed": 0})]


def test_olmocr_turns_the_page_and_retries_an_answer_without_its_fields():
    upright = np.rot90(np.asarray(Image.open("page.png")))
    fields = "---\nprimary_language: en\nis_rotation_valid: {}\nrotation_correction: {}\nis_table: False\n---\n{}"

    def answer(picture, text):
        if len(model.asked) == 1:
            return "No fields."
        return fields.format(*((True, 0, "Read.") if np.array_equal(picture, upright) else (False, 90, "Junk")))

    model = Scripted("Qwen2.5-VL", answer)
    page = model.read("olmocr")
    assert (page.markdown, page.problem, page.attempts, len(model.asked)) == ("Read.", None, 2, 3)
    assert model.asked[0][0][1] == "<picture>"

    model = Scripted("Qwen2.5-VL", lambda *_: fields.format(False, 180, "Junk"))
    with pytest.warns(UserWarning, match="does not parse"):
        model.read("olmocr")
    assert [options["temperature"] for *_, options in model.asked[::2]] == [0.1, 0.1, 0.2, 0.3, 0.5, 0.8, 0.9, 1.0]


@pytest.mark.parametrize(
    ("family", "text_prompt", "table", "formula"),
    [
        ("PaddleOCR-VL", "OCR:", "<fcel>a<fcel>\\(b\\)<nl><fcel>1<fcel>2<nl>", "\\[ x^2 \\]"),
        ("GLM-OCR", "Text Recognition:", "<table><tr><td>a<td>$b$<tr><td>1<td>2</table>", "$$\nx^2\n$$"),
    ],
)
def test_regions_are_read_together_each_by_its_prompt(family, text_prompt, table, formula):
    answers = {
        "heading": "## Title",
        "text": "See \\(n\\) <b>",
        "table": table,
        "formula": formula,
        "list_item": "2. b",
    }
    together, seen = threading.Barrier(len(BOXES)), {}

    def answer(crop, prompt):
        together.wait(PATIENCE)
        seen[kind_of(crop)] = prompt, crop.shape[:2]
        return answers[kind_of(crop)]

    page = Scripted(family, answer).read(layout=layout)
    assert page.problem is None and page.markdown.split("\n\n") == [
        "## Title",
        "See $n$ \\<b>",
        "| a   | $b$ |\n| --- | --- |\n| 1   | 2   |",
        "$$x^2$$",
        "2. b",
        "<!-- image -->",
    ]
    assert [block.box for block in page.blocks[:5]] == list(BOXES.values()) and page.blocks[-1].text == "7"
    assert seen["text"] == (text_prompt, (100 + 2 * MARGIN, 600 + 2 * MARGIN))
    assert seen["table"][0] == "Table Recognition:"
    assert seen["formula"] == ("Formula Recognition:", (10, 300) if family == "PaddleOCR-VL" else (78, 308))


def test_only_a_region_that_looped_is_read_again():
    def answer(picture, prompt):
        if picture.shape == (1000, 800, 3):
            return doctags(tag("title", "?", (62, 25, 188, 45)), tag("text", "?", (62, 75, 438, 125)))
        asked.append(kind_of(picture))
        looping = asked == ["heading", "text"]
        return ("la la", "loop") if looping else doctags(tag("text", f"The {kind_of(picture)}"))

    asked = []
    model = Scripted("SmolVLM", answer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("visum.api.model.Model", Scripted)
        patch.setattr("visum.documents.sheet._TOGETHER", 1)
        page = model.read("granite-docling-regions", image_max_tokens=64)
    assert (page.markdown, page.problem, asked) == ("# The heading\n\nThe text", None, ["heading", "text", "text"])
    assert [options.get("image_max_tokens") for *_, options in model.asked] == [None, 64, 64, 64]


@pytest.mark.parametrize("bad", ["table", "text"])
def test_a_region_without_a_usable_answer_marks_the_page(bad):
    answers = dict.fromkeys(BOXES, "x") | {"table": "<fcel>a<nl>"} | {bad: "words" if bad == "table" else ""}
    with pytest.warns(UserWarning, match="does not parse"):
        Scripted("GLM-OCR", lambda crop, _: answers[kind_of(crop)]).read(layout=layout)


def test_the_command_loads_a_layout_model_and_never_runs_two_models_at_once(monkeypatch, capsys):
    save_pdf("a.pdf", *[["Text in a line that is long"]] * 6)
    running, overlaps = [], []
    tiny_layout = str(tiny.gguf_pair("smolvlm")[0])

    def stream(model, prompt, system=None, **options):
        def result():
            running.append(model)
            threading.Event().wait(0.02)
            overlaps.append(len(set(running)))
            running.remove(model)
            found = doctags(tag("text", "?", (10, 10, 490, 60))) if model.name.endswith(".gguf") else "Read."
            return visum.Answer(found, "stop", [1], 1, 0, [3], [-0.5], 1, {}, {})

        return ScriptedStream(result)

    monkeypatch.setattr(visum.Model, "stream", stream)
    assert read("a.pdf", "--layout", tiny_layout) == read("a.pdf", "--layout", tiny_layout, "--recipe", "glm-ocr") == 1
    refusals = capsys.readouterr().err
    assert "takes no layout" in refusals and "writes no DocTags" in refusals
    monkeypatch.setattr(visum.Model, "has_token", lambda model, text: model.name.endswith(".gguf"))
    assert read("a.pdf", "--layout", tiny_layout, "--recipe", "glm-ocr", "-np", "1") == 0
    assert capsys.readouterr().out.split() == ["Read."] * 6 and overlaps == [1] * 12
