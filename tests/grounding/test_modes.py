"""The decoding modes, against the reference's answers and against scripted predictions."""

import json
from collections import Counter
from pathlib import Path

import pytest
import tiny

import visum
from visum.backends.numpy import functions
from visum.ops.program import Linear

MODES = "slow", "fast", "hybrid", "verified"
# What NVIDIA's `generate` gives for the tiny model, greedy and in float32. The pictures are drawn.
REFERENCE = Path(__file__).parent / "reference"
CASES = {case["name"]: case for case in json.loads((REFERENCE / "answers.json").read_text())}
STOP = "<|im_end|> <null> <null> <null> <null> <null>"
WHOLE = "<box> <1> <2> <3> <4> </box>"
DOUBTED = ["<box>", "<1>", {"<100>": 0.6, "<900>": 0.4}, "<3>", "<4>", "</box>"]


def ask(model, name, **options):
    return model.ask(CASES[name]["prompt"], [REFERENCE / image for image in CASES[name]["images"]], **options)


@pytest.mark.parametrize("mode", ["slow", "fast", "hybrid"])
@pytest.mark.parametrize("name", CASES)
def test_ids_and_passes_are_the_references(model, name, mode):
    answer = ask(model, name, decode=mode)
    assert (answer.output_ids, answer.forward_passes) == (CASES[name]["ids"][mode], CASES[name]["passes"][mode])


@pytest.mark.parametrize("name", CASES)
def test_the_default_gives_slows_answer_in_no_more_passes_than_hybrid(model, name):
    answer = ask(model, name)
    assert answer.output_ids == CASES[name]["ids"]["slow"]
    assert answer.forward_passes <= CASES[name]["passes"]["hybrid"]


@pytest.mark.parametrize("mode", MODES)
def test_every_limit_cuts_the_same_answer(load, mode):
    model, ids = load(precision="exact", cache_mb=64), CASES["receipt"]["ids"]
    whole = ids.get(mode, ids["slow"])
    for limit in range(len(whole) + 2):
        answer = ask(model, "receipt", max_tokens=limit, decode=mode)
        assert answer.output_ids == whole[:limit]
        assert answer.finish_reason == ("length" if limit < len(whole) else "stop")


@pytest.mark.parametrize("mode", ["fast", "hybrid"])
def test_a_frame_is_cut_at_the_end_of_the_context(load, model, script, mode):
    prompt_length = len(model.ask("Hi", max_tokens=0).prompt_ids)
    script(WHOLE, WHOLE)
    answer = load(context=prompt_length + 8).ask("Hi", decode=mode)
    assert (answer.text, answer.finish_reason) == ("<box><1><2><3><4></box><box><1>", "length")


@pytest.mark.parametrize(
    ("mode", "passes", "text"),
    [
        ("fast", [DOUBTED, STOP], "<box><1><100><3><4></box>"),
        ("hybrid", [DOUBTED, "<7>", "<8>", "<9>", "</box>", STOP], "<box><1><7><8><9></box>"),
        ("hybrid", ["<box> a a a a a", "None", "</box>", STOP], "<box>None</box>"),
        ("hybrid", [DOUBTED, "<7>", "a"], "<box><1><7>a"),
        ("hybrid", [DOUBTED, "<|im_end|>"], "<box><1>"),
        ("fast", ["<box> <1> <null> <null> <4> </box>", STOP], "<box><1><null><null><4></box>"),
        ("fast", ["a <|im_end|> b <null> c d", "e <null> <null> <null> <null> <null>", STOP], "abe"),
        ("hybrid", ["<ref> a b c d e", "f </ref> </ref> <null> <null> <null>", STOP], "<ref>abcdef</ref>"),
        ("fast", [WHOLE, ["<null>", *[{"<null>": 0.99, "<5>": 0.01}] * 5]], "<box><1><2><3><4></box>"),
    ],
)
def test_scripted_passes(model, script, mode, passes, text):
    script(*passes)
    answer = model.ask("Hi", decode=mode)
    assert (answer.text, answer.finish_reason, answer.forward_passes) == (text, "stop", len(passes))


def test_a_box_costs_one_pass_of_twelve_rows(model, script):
    spans = script(WHOLE, STOP)
    box, mask = model.ask("Hi", decode="fast").output_ids[:6], model._family.box_tokens.mask
    assert spans[1].ids == [*box, box[-1], *[mask] * 5]
    copied = spans[1].positions[5, 0]  # the block sees itself, and everything but the row that it copies
    assert spans[1].positions[6:, 0].tolist() == list(range(copied, copied + 6))
    assert spans[1].visible[5:].tolist() == [[0, copied + 1, -1], *[[0, copied + 7, copied]] * 6]


def test_verified_mode_keeps_its_guesses_after_one_wrong_coordinate(model, script, trusting):
    spans = script(
        f"<box> {WHOLE}",
        "<1> <20> a a a a <box> <5> <6> <7> <8> </box>",
        f"<3> <4> </box> <box> <5> <6> <7> <8> </box> <|im_end|> {STOP}",
    )
    answer = model.ask("Hi")
    assert answer.text == "<box><1><20><3><4></box><box><5><6><7><8></box>"
    assert spans[2].ids[:-6] == answer.output_ids[2:-1]


def test_verified_mode_runs_at_most_two_frames_ahead(model, script, trusting):
    rows = 1, 6, 11, 10, 9, 8, 7, 6, 11
    wrong = [f"<{10 + number}>" for number in range(len(rows))]
    script(*([wrong[number]] * count + ["<1>"] * 6 for number, count in enumerate(rows)))
    assert model.ask("Hi", stop=wrong[-1]).text == "".join(wrong[:-1])


@pytest.mark.parametrize("mode", ["fast", "hybrid"])
def test_slots_are_sampled_each_on_its_own(model, script, mode):
    def sample(seed):
        script([{"a": 0.8, "b": 0.2}, {"c": 0.5, "d": 0.5}, *["<null>"] * 4])
        return model.ask("Hi", decode=mode, temperature=1, seed=seed, max_tokens=2).text

    texts = [sample(seed) for seed in range(400)]
    shares = {text: count / 400 for text, count in Counter(texts).items()}
    assert shares == pytest.approx({"ac": 0.4, "ad": 0.4, "bc": 0.1, "bd": 0.1}, abs=0.075)  # three deviations
    assert [sample(seed) for seed in range(10)] == texts[:10]


@pytest.mark.parametrize(
    ("options", "second"),
    [
        ({"temperature": 1}, "<7>"),
        ({"temperature": 0.15}, "<100>"),  # 0.6 against 0.4 becomes 0.94
        ({"temperature": 1, "top_p": 0.5}, "<100>"),
        ({"temperature": 1, "top_k": 1}, "<100>"),
    ],
)
def test_the_rules_see_chances_after_the_sampling_settings(model, script, options, second):
    script(DOUBTED, "<7>")
    assert model.ask("Hi", decode="hybrid", seed=0, max_tokens=3, **options).text == f"<box><1>{second}"


def test_the_repeat_penalty_covers_every_slot(model, script):
    script(WHOLE, ["<box>", *({f"<{n}>": 0.51, f"<{n}0>": 0.49} for n in range(1, 5)), "</box>"], STOP)
    assert model.ask("Hi", decode="fast", repeat_penalty=1.1).text.endswith("<box><10><20><30><40></box>")


@pytest.mark.parametrize("mode", ["fast", "hybrid"])
@pytest.mark.parametrize("option", [{"ignore_eos": True}, {"schema": {}}, {"grammar": 'root ::= "a"'}])
def test_unchecked_modes_refuse_what_they_cannot_honour(model, mode, option):
    with pytest.raises(visum.RequestError, match=f"{mode} decoding cannot honour {min(option)}"):
        model.ask("Hi", decode=mode, **option)


@pytest.mark.parametrize("name", sorted(set(tiny.NAMES) - {"locate-anything"}))
def test_other_families_refuse_by_name(load, name):
    other = load(tiny.checkpoint(name))
    for mode in MODES[1:]:
        with pytest.raises(visum.RequestError, match=f"{other.family} has no {mode} decoding"):
            other.ask("Hi", decode=mode)


@pytest.mark.parametrize("name", ["smolvlm", "lfm2-vl", "llava-1.5", "nanollava", "granite-vision", "gemma-3"])
def test_families_with_no_convention_for_boxes_refuse_by_name(load, name):
    other = load(tiny.checkpoint(name))
    assert not other.locates
    with pytest.raises(visum.RequestError, match=f"{other.family} model and gives no boxes"):
        other.locate(tiny.picture(8, 8), "cat")


@pytest.mark.parametrize(
    ("mode", "passes"),
    [
        ("slow", ["a", "<|im_end|>"]),
        ("fast", [WHOLE, STOP]),
        ("hybrid", [DOUBTED, "</box>", STOP]),
        ("verified", [f"<box> {WHOLE}", f"<1> <2> <3> <4> </box> <|im_end|> {STOP}"]),
    ],
)
def test_only_wanted_rows_reach_the_output_head(load, script, monkeypatch, mode, passes):
    model, rows = load(backend="numpy"), []

    def watch(op, *rest):
        result = functions.evaluate(op, *rest)
        if isinstance(op, Linear) and op.out.width == model._decoder.vocabulary:
            rows.append(len(result))
        return result

    monkeypatch.setattr("visum.backends.numpy.evaluate", watch)
    script(*passes)
    model.ask("Hi", tiny.picture(56, 56), decode=mode)
    assert rows == [len(each.split() if isinstance(each, str) else each) for each in passes]
