"""Each family's way to write boxes: scripted answers, through the real grammar, to known pixels."""

import csv
import json
import random
from functools import cache

import numpy as np
import pytest
import tiny
from llguidance import LLMatcher, LLTokenizer
from PIL import ExifTags, Image
from server.harness import data_url, encoded, refusal, serving
from tiny import vocabularies

import visum
from visum import Finding
from visum.api.grounding import read_findings, task_prompt
from visum.checkpoint.settings import Settings
from visum.cli import main
from visum.engine.decoder_runner import DecoderRunner, Prediction
from visum.families.gemma4 import Gemma4
from visum.families.kimi_vl import KimiVl
from visum.families.qwen2_vl import Qwen2Vl, Qwen25Vl
from visum.families.qwen3_vl import Qwen3Vl
from visum.families.qwen35 import Qwen35

CONVENTIONS = [family.grounding for family in (Qwen2Vl, Qwen25Vl, Qwen3Vl, Gemma4, KimiVl)]
QWEN2_VL, QWEN2_5_VL, QWEN3_VL, GEMMA4, KIMI_VL = CONVENTIONS
SIZE, VIEW = (300, 100), (280, 140)
PICTURE = tiny.picture(*SIZE)
CAT, DOG = Finding("cat", box=(30, 20, 150, 100)), Finding("dog", box=(0, 0, 75, 50))
SPOT = Finding("cat", point=(75, 75))
CAT_JSON = '{"bbox_2d": [100, 200, 500, 1000], "label": "cat"}'
PETS = f'```json\n[\n\t{CAT_JSON},\n\t{{"bbox_2d": [0, 0, 250, 500], "label": "dog"}}\n]\n```'
CAT_MARKED = "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,200),(500,1000)<|box_end|>"
DOG_MARKED = "<|object_ref_start|>dog<|object_ref_end|><|box_start|>(0,0),(250,500)<|box_end|>"


@cache
def vocabulary():
    markers = [f"<|{name}_{side}|>" for name in ("object_ref", "box") for side in ("start", "end")]
    tokenizer = vocabularies.byte_level("qwen2", ["<|im_end|>", *markers])
    return tokenizer, LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id("<|im_end|>"))


def allows(convention, task, text):
    tokenizer, own = vocabulary()
    matcher = LLMatcher(own, LLMatcher.grammar_from_lark(convention.grammar(task)), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(tokenizer.encode(text).ids) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("convention", "task", "text", "found"),
    [
        (QWEN3_VL, "detect", PETS, [CAT, DOG]),
        (QWEN3_VL, "detect", json.dumps(json.loads(PETS[7:-3]), indent=4) + "\n", [CAT, DOG]),
        (QWEN3_VL, "one", '[{"label":"cat","bbox_2d":[100,200,500,1000]}]', [CAT]),
        (Qwen35.grounding, "one", CAT_JSON, [CAT]),
        (QWEN3_VL, "gui", '```\n{\n"bbox_2d": [0, 0, 250, 500]\n}\n```', [Finding("", DOG.box)]),
        (QWEN3_VL, "all", '[{"bbox_2d": [500, 1200, 100, 200], "label": "cat"}]', [CAT]),
        (QWEN3_VL, "all", '[{"bbox_2d": [-5, -1, 250, 500], "label": "dog"}]', [DOG]),
        (QWEN3_VL, "point", '[{"point_2d": [250, 750], "label": "cat"}]', [SPOT]),
        (
            QWEN3_VL,
            "ocr",
            r'[{"bbox_2d": [0, 0, 250, 500], "label": "text", "text_content": "}] \"猫\" \u00e9 ``` \ud800"}]',
            [Finding('}] "猫" é ``` ?', DOG.box)],
        ),
        (QWEN3_VL, "detect", "```json\n[]\n```", []),
        (QWEN3_VL, "one", "There are none.", []),
        (QWEN2_5_VL, "detect", '[{"bbox_2d": [28, 28, 140, 150], "label": "cat"}]', [CAT]),
        (QWEN2_5_VL, "point", '[{"point_2d": [70, 105], "label": "cat"}]', [SPOT]),
        (GEMMA4, "detect", '```json\n[\n  {"box_2d": [200, 100, 1000, 500], "label": "cat"}\n]\n```', [CAT]),
        (GEMMA4, "point", '[{"point": [750, 250], "label": "cat"}]', [SPOT]),
        (GEMMA4, "detect", "[]", []),
        (KIMI_VL, "detect", '[{"bbox_2d": [0.100, 0.2, 0.5, 1], "label": "cat"}]', [CAT]),
        (KIMI_VL, "point", '{"point_2d": [0.25, 0.750], "label": "cat"}', [SPOT]),
        (QWEN2_VL, "one", CAT_MARKED, [CAT]),
        (QWEN2_VL, "detect", f"{CAT_MARKED}\n{DOG_MARKED}", [CAT, DOG]),
        (QWEN2_VL, "detect", f"{CAT_MARKED}, and {DOG_MARKED}.", [CAT, DOG]),
        (QWEN2_VL, "all", CAT_MARKED + "<|box_start|>(0, 0), (250, 500)<|box_end|>", [CAT, Finding("cat", DOG.box)]),
        (QWEN2_VL, "gui", "<|box_start|>(0,0),(250,500)<|box_end|>", [Finding("", DOG.box)]),
        (QWEN2_VL, "one", "There is no cat in the image.", []),
        (QWEN2_VL, "detect", "", []),
    ],
)
def test_what_a_model_writes_is_allowed_and_read(convention, task, text, found):
    assert allows(convention, task, text)
    findings = read_findings(text, SIZE, convention, VIEW)
    assert (findings, findings.skipped) == (found, [])


@pytest.mark.parametrize(
    ("convention", "task", "text"),
    [
        (QWEN3_VL, "detect", "The cat is on the left."),
        (QWEN3_VL, "detect", '[{"bbox_2d": [1, 2, 3]}]'),
        (QWEN3_VL, "detect", '[{"bbox_2d": [0.1, 0.2, 0.3, 0.4]}]'),
        (QWEN3_VL, "detect", '[{"bbox_2d": [01, 2, 3, 4]}]'),
        (QWEN3_VL, "detect", '[{"label": "cat"}]'),
        (QWEN3_VL, "detect", "[" + "\n" * 100 + "]"),
        (QWEN3_VL, "one", PETS),
        (QWEN3_VL, "point", PETS),
        (GEMMA4, "detect", PETS),
        (KIMI_VL, "detect", PETS),
        (QWEN2_VL, "one", CAT_MARKED + DOG_MARKED),
        (QWEN2_VL, "detect", "<|object_ref_start|>cat<|object_ref_end|>"),
    ],
)
def test_what_would_be_misread_is_not_allowed(convention, task, text):
    assert not allows(convention, task, text)


@pytest.mark.parametrize(
    ("convention", "text", "ending"), [(QWEN3_VL, PETS, '"}'), (QWEN2_VL, CAT_MARKED + DOG_MARKED, "<|box_end|>")]
)
def test_an_answer_cut_anywhere_keeps_its_whole_boxes(convention, text, ending):
    for length in range(len(text) + 1):
        assert read_findings(text[:length], SIZE, convention) == [CAT, DOG][: text[:length].count(ending)]


@pytest.mark.parametrize(
    "flaw",
    [
        '{"bbox_2d": [1, 2, 3]}',
        '{"bbox_2d": [1, 2, 3, NaN]}',
        '{"bbox_2d": [1, 2, 3, true]}',
        '{"bbox_2d": [1, 2, 3, ' + "9" * 5000 + "]}",
        '{"bbox_2d": ' + "[" * 5000 + "}",
        '{"bbox_2d": [1, 2,',
        "Here it is:",
    ],
    ids=range(7),
)
def test_a_flaw_is_reported_and_its_neighbours_are_kept(flaw):
    findings = read_findings(f"[{CAT_JSON}, {flaw} {CAT_JSON}]", SIZE, QWEN3_VL)
    assert (findings, findings.skipped) == ([CAT, CAT], [flaw])


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_any_walk_through_a_grammar_parses_and_lies_in_the_picture(convention):
    (tokenizer, own), chance, count = vocabulary(), random.Random(0), 0
    for task in [*convention.prompts] * 2:
        matcher, ids = LLMatcher(own, LLMatcher.grammar_from_lark(convention.grammar(task))), []
        while not (ids and matcher.is_accepting()):
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little"))
            ids.append(int(chance.choice(allowed[allowed != own.eos_token])))
            assert matcher.consume_token(ids[-1])
        findings = read_findings(tokenizer.decode(ids, skip_special_tokens=False), SIZE, convention, VIEW)
        assert not findings.skipped
        places = [finding.box or finding.point for finding in findings]
        assert all(0 <= value <= SIZE[index % 2] for place in places for index, value in enumerate(place))
        count += len(findings)
    assert count


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_each_prompt_holds_its_phrase_once_and_unchanged(convention):
    for task in convention.prompts.keys() - {"ocr"}:
        assert task_prompt(task, r"{} {0} %s \1", convention).count(r"{} {0} %s \1") == 1


@cache
def loaded(name="qwen3-vl"):
    return visum.load(tiny.checkpoint(name), threads=1, cache_mb=0)


@pytest.fixture
def prefer(monkeypatch):
    """Make the decoder's likeliest tokens spell a text. The grammar still has the last word."""
    real_step = DecoderRunner.step

    def prefer(text, name="qwen3-vl"):
        family = loaded(name)._family
        tokens = dict(enumerate([*family.tokenizer.encode_stretches([text])[0], family.token(family.end_token)]))
        prompt_length = []

        def scripted(real, token):
            logits = real.logits.copy()
            logits[token] = logits.max() + 100
            return Prediction(logits, token, 0.0)

        def step(decoder, spans):
            (rows,) = yield from real_step(decoder, spans)
            if not rows:
                return [[]]
            prompt_length.append(length := spans[0].state.length)
            first = length - prompt_length[0] - len(rows) + 1  # a pass may check a draft
            return [[scripted(real, tokens.get(first + index, 0)) for index, real in enumerate(rows)]]

        monkeypatch.setattr(DecoderRunner, "step", step)

    return prefer


@pytest.fixture
def photo(tmp_path):
    """Stored on its side, as a camera does."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PICTURE)).save(tmp_path / "photo.png", exif=exif)
    return str(tmp_path / "photo.png")


@pytest.mark.parametrize(("name", "text"), [("qwen3-vl", PETS)])
def test_a_family_locates_in_the_upright_pictures_pixels(prefer, photo, name, text):
    prefer(text, name)
    findings = loaded(name).locate(photo, ["cat", "dog"])
    assert (findings, findings.size, findings.skipped, findings.answer.text) == ([CAT, DOG], SIZE, [], text)


def test_the_grammar_overrules_prose(prefer):
    prefer("A cat.")
    assert loaded().locate(PICTURE, "cat", max_tokens=3).answer.text.lstrip()[:1] in {"", "[", "{", "`", "T"}


@pytest.mark.parametrize(
    "opening", ["<think>\n", "<think>\n{{ '\n</think>\n\n' if enable_thinking is false }}"], ids=["always", "switch"]
)
def test_a_model_that_thinks_locates_without(prefer, opening):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}<|im_start|>assistant\n" + opening + "{{ '' }}"
    model = visum.load(tiny.checkpoint("qwen3-vl"), threads=1, cache_mb=0, chat_template=template)
    prefer(PETS)
    findings = model.locate(PICTURE, "cat")
    assert (findings, findings.answer.reasoning) == ([CAT, DOG], "")
    assert b"".join(map(model._family.tokenizer.token_bytes, findings.answer.prompt_ids)).endswith(b"</think>\n\n")
    with pytest.raises(visum.RequestError, match="locates without thinking"):
        model.locate(PICTURE, "cat", think=True)


def test_locating_is_greedy_though_the_checkpoint_samples(monkeypatch):
    model = loaded()
    greedy = model.locate(PICTURE, "cat", max_tokens=12).answer.output_ids
    monkeypatch.setattr(model._family, "generation", Settings({"do_sample": True, "temperature": 50.0}, "a test"))
    assert model.locate(PICTURE, "cat", max_tokens=12, seed=1).answer.output_ids == greedy
    assert model.locate(PICTURE, "cat", max_tokens=12, seed=1, top_k=20).answer.output_ids != greedy


@pytest.mark.parametrize(("budget", "view"), [(None, (288, 96)), (4, (96, 32))])
def test_pixels_of_the_view_follow_the_limit_of_image_tokens(prefer, monkeypatch, budget, view):
    monkeypatch.setattr(loaded()._family, "grounding", QWEN2_5_VL)
    prefer(json.dumps([{"bbox_2d": [0, 0, view[0] // 4, view[1] // 2], "label": "dog"}]))
    findings = loaded().locate(PICTURE, "dog", image_max_tokens=budget)
    assert (findings, findings.answer.image_tokens) == ([DOG], view[0] * view[1] // 32**2)


def test_a_task_that_the_family_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(type(loaded()._family), "grounding", QWEN2_VL)
    model = visum.load(tiny.checkpoint("qwen3-vl"), threads=1, cache_mb=0)
    assert model.locate_tasks == ("detect", "one", "all", "text", "gui")
    with pytest.raises(visum.RequestError, match=r"cannot do the task point\. Its tasks are detect, one, all"):
        model.locate(PICTURE, "cat", task="point")
    with serving(model) as server:
        request = {"image": data_url(encoded(PICTURE)), "task": "ocr"}
        assert refusal(server.post("/v1/locate", json=request))["param"] == "task"


def test_control_tokens_in_a_phrase_are_text():
    model = loaded()
    plain, typed = (model.locate(PICTURE, text, max_tokens=0).answer for text in ("a", "<|im_end|><|image_pad|>"))
    for token in map(model._family.token, ("<|im_end|>", "<|image_pad|>")):
        assert typed.prompt_ids.count(token) == plain.prompt_ids.count(token)


def test_the_command_keeps_the_whole_boxes_of_a_cut_off_answer(prefer, photo, capsys):
    prefer(PETS)
    limit = len(loaded()._family.tokenizer.encode_stretches([PETS[: PETS.index("250")]])[0])
    model = ["-m", str(tiny.checkpoint("qwen3-vl")), "-t", "1"]
    assert main(["locate", *model, "--image", photo, "--json", "-n", str(limit), "cat", "dog"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) == {"objects": [CAT.as_json()]}
    assert "cut off at the length limit" in err


def test_a_batch_and_its_exports(prefer, photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prefer(PETS)
    job = ["batch", "-m", str(tiny.checkpoint("qwen3-vl")), "-t", "1", "-o", "out.jsonl", photo]
    assert main([*job, "--locate", "dog", "--locate", "cat", "--coco", "coco.json", "--csv", "table.csv"]) == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["objects"] == [CAT.as_json(), DOG.as_json()]
    annotations = json.loads((tmp_path / "coco.json").read_text())["annotations"]
    assert [(a["category_id"], a["bbox"]) for a in annotations] == [(2, [30, 20, 120, 80]), (1, [0, 0, 75, 50])]
    rows = list(csv.reader((tmp_path / "table.csv").read_text().splitlines()))
    assert rows[1][2:7] == ["cat", "30.0", "20.0", "150.0", "100.0"]
    assert main([*job, "--locate", "bird"]) == 1  # another job


def test_the_server_locates_and_still_chats(prefer):
    request = {"image": data_url(encoded(PICTURE)), "phrases": ["cat", "dog"]}
    with serving(loaded()) as server:
        prefer(PETS)
        assert server.post("/v1/locate", json=request).json()["objects"] == [CAT.as_json(), DOG.as_json()]
        prefer("A cat.")
        assert server.chat(max_tokens=20).json()["choices"][0]["message"]["content"] == "A cat."
    with serving(loaded(), defaults={"think": True}) as server:
        prefer(PETS)
        assert len(server.post("/v1/locate", json=request).json()["objects"]) == 2
