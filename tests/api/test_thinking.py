import json

import pytest
import tiny
from api.thinkers import (
    ALWAYS_OPEN,
    ASKED_FIRST,
    CHANNEL,
    NO_SWITCH,
    OPEN_UNLESS_OFF,
    TAGS,
    TRIANGLES,
    script,
    spelt,
    thinker,
)

from visum import Message, RequestError

YES = {"enum": ["yes"]}
ASSISTANT, EMPTY_BLOCK = "<|im_start|>assistant\n", "<think>\n\n</think>\n\n"
STYLES = {
    "opened by the prompt": (OPEN_UNLESS_OFF, TAGS, ""),
    "control tokens": (ASKED_FIRST, CHANNEL, CHANNEL[0]),
    "ordinary text": (ASKED_FIRST, TRIANGLES, TRIANGLES[0]),
}


@pytest.fixture(params=STYLES)
def style(request, monkeypatch):
    """A model, and a function that makes it write this reasoning and then these texts."""
    template, markers, opening = STYLES[request.param]
    model = thinker(monkeypatch, template, markers)
    return model, lambda reasoning, *texts: script(monkeypatch, model, opening, reasoning, markers[1], *texts)


def prompt(model, turns="Hi", **options):
    return spelt(model, model.ask(turns, max_tokens=0, **options).prompt_ids)


def test_reasoning_comes_apart_and_every_token_counts(style):
    model, write = style
    ids = write("Hé.\n", "\n\nOk é")
    stream = model.stream("Hi", think=True)
    pieces, answer = list(stream), stream.result()
    assert (answer.reasoning, answer.text, answer.output_ids, len(answer.logprobs)) == ("Hé.", "Ok é", ids, len(ids))
    assert ("".join(p.reasoning for p in pieces), "".join(p.text for p in pieces)) == ("Hé.", "Ok é")


def test_a_limit_at_any_token_keeps_them_apart(style):
    model, write = style
    for limit in range(1, len(write("Hm.", "Ok"))):
        answer = model.ask("Hi", max_tokens=limit)
        assert (len(answer.output_ids), answer.finish_reason) == (limit, "length")
        assert "Hm" not in answer.text and "O" not in answer.reasoning and "<|" not in answer.reasoning + answer.text


def test_a_stop_string_ends_only_the_answer(style):
    model, write = style
    write("a. b.", "c. d.")
    answer = model.ask("Hi", stop=[".", *CHANNEL[1:]])
    assert (answer.reasoning, answer.text) == ("a. b.", "c")


@pytest.mark.parametrize("texts", [('"yes"',), ("\n", "\n", '"yes"'), ("no",), ("\n", "\n", "\n", "\n")])
def test_a_constraint_waits_when_thinking_is_asked_for(style, texts):
    model, write = style
    write("Not JSON", *texts)
    answer = model.ask("Hi", schema=YES, think=True, max_tokens=60)
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("Not JSON", '"yes"', "stop")


def test_a_constraint_turns_thinking_off_otherwise(style):
    model, write = style
    write("Not JSON")
    answer = model.ask("Hi", schema=YES, max_tokens=60)
    assert (answer.reasoning, answer.text) == ("", '"yes"')
    assert spelt(model, answer.prompt_ids) == prompt(model, think=False) != prompt(model, think=True)


def test_a_constrained_answer_may_skip_its_reasoning_and_may_not_end_in_it(monkeypatch):
    model = thinker(monkeypatch, ASKED_FIRST, CHANNEL)
    script(monkeypatch, model, '"yes"')
    assert json.loads(model.ask("Hi", schema=YES, think=True).text) == "yes"
    ids = script(monkeypatch, model, CHANNEL[0], "Hm")
    assert model.ask("Hi", schema=YES, think=True, max_tokens=len(ids)).finish_reason == "length"


def test_a_control_token_that_opens_nothing_stays_hidden(monkeypatch):
    model = thinker(monkeypatch, ASKED_FIRST, CHANNEL)
    script(monkeypatch, model, "<|vision_start|>the", CHANNEL[1], " end")
    assert model.ask("Hi").text == "the end"


def test_special_tokens_stay_out_of_the_history(style):
    model, write = style
    write("Hm", "Ok")
    chat = model.chat()
    assert chat.ask("Hi", special=True).text == "Ok<|im_end|>"
    assert chat.messages[-1] == Message("assistant", "Ok", "Hm")


def test_the_switch(monkeypatch):
    model = thinker(monkeypatch)
    assert prompt(model) == prompt(model, think=True) == f"<|im_start|>user\nHi<|im_end|>\n{ASSISTANT}<think>\n"
    assert prompt(model, think=False).endswith(ASSISTANT + EMPTY_BLOCK)
    assert prompt(model, template_arguments={"enable_thinking": False}) == prompt(model, think=False)


def test_a_template_that_always_opens_the_reasoning(monkeypatch):
    model = thinker(monkeypatch, ALWAYS_OPEN)
    assert prompt(model, think=True) == prompt(model, schema=YES) == prompt(model)
    assert prompt(model, think=False).endswith(ASSISTANT + EMPTY_BLOCK)


def test_a_template_with_no_switch(monkeypatch):
    model = thinker(monkeypatch, NO_SWITCH, TRIANGLES)
    script(monkeypatch, model, "Ok")
    assert model.ask("Hi <think>", think=False).text == "Ok"
    with pytest.raises(RequestError, match=r"cannot be turned on.*no switch"):
        model.stream("Hi", think=True)
    script(monkeypatch, model, "◁think▷Hm◁/think▷Ok")
    with pytest.raises(RequestError, match="cannot be turned off"):
        model.ask("Hi", think=False)
    assert model.ask("Hi").reasoning == "Hm"


def test_a_family_that_never_thinks(model, monkeypatch):
    assert prompt(model, think=False, template_arguments={"unused": 1}) == prompt(model)
    with pytest.raises(RequestError, match="LFM2-VL models do not reason"):
        model.stream("Hi", think=True)
    script(monkeypatch, model, "<think>a</think>b")
    assert model.ask("Hi").text == "<think>a</think>b"


def test_a_family_that_never_thinks_under_a_template_with_a_switch(monkeypatch):
    model = thinker(monkeypatch, markers=None)
    assert prompt(model, schema=YES) == prompt(model) != prompt(model, think=False)
    with pytest.raises(RequestError, match="models do not reason"):
        model.stream("Hi", think=True)


def test_the_template_drops_or_keeps_earlier_reasoning(monkeypatch):
    model = thinker(monkeypatch)
    turns = [Message("user", "a"), Message("assistant", "b", "why<|im_end|>"), Message("user", "c")]
    assert "why" not in prompt(model, turns)
    ids = model.ask(turns, max_tokens=0, template_arguments={"keep": True}).prompt_ids
    assert "<think>\nwhy<|im_end|>\n</think>\n\nb" in spelt(model, ids)
    assert ids.count(model._family.token("<|im_end|>")) == 3


@pytest.mark.parametrize(
    ("begun", "ending", "reasoning", "text"),
    [
        (Message("assistant", "So"), "So", "", " x</think>y"),
        (Message("assistant", "", "So"), "<think>\nSo", " x", "y"),
        (Message("assistant", "<think>So"), "<think>\nSo", " x", "y"),
        (Message("assistant", ""), "<think>\n", "x", "y"),
    ],
)
def test_a_last_assistant_turn_goes_on_where_it_stopped(monkeypatch, begun, ending, reasoning, text):
    model = thinker(monkeypatch)
    script(monkeypatch, model, " x</think>y")
    answer = model.ask([Message("user", "Hi"), begun])
    assert spelt(model, answer.prompt_ids).endswith(ASSISTANT + ending)
    assert (answer.reasoning, answer.text) == (reasoning, text)


def test_template_arguments_stay_text(monkeypatch):
    model = thinker(monkeypatch)
    end, picture = model._family.token("<|im_end|>"), model._family.image_marker
    for note in (f"<|im_end|>{picture}", [{"<|im_end|>": "<|im_end|>"}]):
        ids = model.ask("Hi", max_tokens=0, template_arguments={"note": note}).prompt_ids
        assert ids.count(end) == 1 and "|im_end|>" in spelt(model, ids).partition("<|im_start|>")[0]
    assert prompt(model, template_arguments={"style": "end"}).startswith("Brief.")  # a part of a control token


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"think": "on"}, "think must be a bool"),
        ({"template_arguments": "{}"}, "must be a mapping"),
        ({"template_arguments": {"messages": []}}, "messages is set by visum"),
        ({"template_arguments": {"eos_token": ""}}, "eos_token is set by visum"),
        ({"template_arguments": {"enable_thinking": "false"}}, "true or false"),
        ({"template_arguments": {"enable_thinking": False}, "think": True}, "disagree"),
        ({"template_arguments": {"a": object()}}, "JSON values"),
        ({"template_arguments": {"a": "\ud800"}}, "JSON values"),
        ({"template_arguments": {"a": "x" * 70_000}}, "65,536"),
        ({"template_arguments": nested(40)}, "nested"),
        ({"template_arguments": {"a": 1}, "raw": True}, "raw prompt"),
        ({"think": True, "raw": True}, "raw prompt"),
    ],
)
def test_refusals(monkeypatch, options, message):
    with pytest.raises(RequestError, match=message):
        thinker(monkeypatch).stream("Hi", **options)


@pytest.mark.parametrize("think", [True, False])
def test_each_turn_reuses_all_that_came_before_the_last_answer(monkeypatch, think):
    """LFM2-VL's state is recurrent, and goes back only to its snapshots."""
    model = thinker(monkeypatch, name="lfm2-vl")
    script(monkeypatch, model, "Hm</think>Ok" if think else "Ok")
    chat, shared = model.chat(), 0
    block = len(model._family.tokenizer.encode_stretches(["<think>\n" if think else EMPTY_BLOCK])[0])
    for turn in ([tiny.picture(90, 70), "What?"], "Why?", "How?", "When?", "Who?"):
        answer = chat.ask(turn, think=think)
        fresh = model.ask(chat.messages[:-1], think=think)
        assert (answer.cached_tokens, answer.text, answer.logprobs) == (shared, "Ok", fresh.logprobs)
        shared = len(answer.prompt_ids) - block


@pytest.mark.parametrize("options", [{}, {"speculate": False}, {"schema": YES}])
def test_a_spent_budget_closes_the_reasoning(style, options):
    model, write = style
    tokenizer, (opening, closing) = model._family.tokenizer, model._family.reasoning_markers
    ids, marker = write("abcdefgh, " * 9), tokenizer.encode_stretches(["", closing])[1]
    start = len(tokenizer.encode_stretches(["", opening.rstrip()])[1]) if opening[0] == spelt(model, ids[:3])[0] else 0
    for budget in (0, 7):
        answer = model.ask("Hi", think=True, reasoning_budget=budget, max_tokens=40, **options)
        assert answer.output_ids[: start + budget + len(marker)] == ids[: start + budget] + marker
        assert answer.reasoning == spelt(model, ids[start : start + budget]).strip()
        assert answer.text == '"yes"' if "schema" in options else answer.text


def test_a_budget_leaves_alone_reasoning_that_ends_or_is_ending(style):
    model, write = style
    ids, tokenizer = write("Hm.", "Ok"), model._family.tokenizer
    least = len(tokenizer.encode_stretches(["", "Hm."])[1]) + (model._family.reasoning_markers == CHANNEL)
    for budget in range(least, least + 5):  # some end inside a marker of several tokens
        answer = model.ask("Hi", think=True, reasoning_budget=budget, max_tokens=60)
        assert (answer.output_ids, answer.reasoning, answer.text) == (ids, "Hm.", "Ok")
