"""Each format's calls, written token by token as a trained model writes them."""

import pytest
from calls.callers import CALLERS, CALLS, TOOLS, WRITTEN, bare, caller, encode, function, named, spelt, wish

from visum import Message
from visum.engine.tools.parser import CallParser
from visum.engine.tools.support import tool_support

each_format = pytest.mark.parametrize("name", CALLERS)


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_are_read_and_leave_the_text(name, choice, monkeypatch):
    model, lead = caller(name), "Let me look.\n\n" * (choice == "auto")
    wish(monkeypatch, ids := encode(model, lead, WRITTEN[name]))
    stream = model.stream("Weather?", tools=TOOLS, tool_choice=choice, stop=["Tromsø", "weather"])
    pieces, answer = list(stream), stream.result()
    assert model.calls_tools
    assert (answer.output_ids, answer.finish_reason, answer.stop_string) == (ids, "stop", None)
    assert (answer.text, bare(answer.tool_calls)) == (lead.strip(), CALLS)
    assert tuple(call for piece in pieces for call in piece.tool_calls) == answer.tool_calls
    assert not pieces[-1].tool_calls
    assert len({call.id for call in answer.tool_calls} - {""}) == 2


@each_format
def test_a_call_split_at_every_byte_comes_whole_or_not_at_all(name):
    model = caller(name)
    form, tokenizer = tool_support(model._family, model._template).form, model._family.tokenizer
    parser, found = CallParser(form, [tool["function"] for tool in TOOLS]), []
    for token in encode(model, WRITTEN[name], spelt_out=True)[:-1]:
        if tokenizer.piece_of(token) in form.tokens:
            parser.push_token(tokenizer.piece_of(token))
        else:
            parser.push(tokenizer.token_bytes(token))
        found += bare(parser.take())
        assert found == CALLS[: len(found)]
    assert found == CALLS


@each_format
def test_a_call_that_is_cut_off_is_not_given(name, monkeypatch):
    model = caller(name)
    wish(monkeypatch, ids := encode(model, WRITTEN[name]))
    for word, whole in ("Troms", 0), ("weather_no", 1):
        limit = next(
            n for n in range(len(ids)) if word.encode() in b"".join(map(model._family.tokenizer.token_bytes, ids[:n]))
        )
        answer = model.ask("Weather?", tools=TOOLS, max_tokens=limit)
        assert (answer.finish_reason, answer.text, bare(answer.tool_calls)) == ("length", "", CALLS[:whole])


@each_format
@pytest.mark.parametrize("options", [{"parallel_tool_calls": False}, {"tool_choice": named("weather")}])
def test_one_call_only(name, options, monkeypatch):
    wish(monkeypatch, encode(model := caller(name), WRITTEN[name]))
    answer = model.ask("Weather?", tools=TOOLS, **options)
    assert (answer.finish_reason, bare(answer.tool_calls)) == ("stop", CALLS[:1])


@each_format
def test_a_marker_in_ordinary_pieces_is_text(name, monkeypatch):
    model, (opening, closing, *_) = caller(name), CALLERS[name][1]
    wish(monkeypatch, encode(model, opening[0], opening[1:], "f ", model._family.end_token))
    answer = model.ask("Weather?", tools=TOOLS)
    assert (answer.text, answer.tool_calls) == (f"{opening}f ", ())

    before, after = WRITTEN[name].split("北")
    wish(monkeypatch, encode(model, before, opening[0], opening[1:] + closing[0], closing[1:] + after))
    city = CALLS[0][1]["city"].replace("北", opening + closing)
    assert bare(model.ask("Weather?", tools=TOOLS).tool_calls) == [("weather", CALLS[0][1] | {"city": city}), CALLS[1]]


@each_format
def test_none_means_the_prompt_without_tools_and_no_call(name, monkeypatch):
    wish(monkeypatch, ids := encode(model := caller(name), WRITTEN[name]))
    answer = model.ask("Weather?", tools=TOOLS, tool_choice="none", max_tokens=4)
    assert answer.prompt_ids == model.ask("Weather?", max_tokens=0).prompt_ids
    assert ids[0] not in answer.output_ids


@each_format
def test_a_conversation_goes_on_from_all_that_was_written(name, monkeypatch):
    model = caller(name)
    lead = {"hermes": "Let me look.\n", "xml": "Let me look.\n\n"}.get(
        name, "" if "pythonic" in name else "Let me look."
    )
    wish(monkeypatch, encode(model, lead + WRITTEN[name]))
    chat = model.chat()
    first = chat.ask("Weather?", tools=TOOLS)
    monkeypatch.undo()
    results = [
        Message("tool", text, tool_call_id=c.id) for c, text in zip(first.tool_calls, ["rain", "sun"], strict=True)
    ]
    second = chat.ask(results, tools=TOOLS, max_tokens=2)
    written = first.prompt_ids + first.output_ids
    assert second.prompt_ids[: len(written)] == written
    assert second.cached_tokens >= len(written) - 1
    rest = spelt(model, second.prompt_ids[len(written) :])
    assert rest.index("rain") < rest.index("sun")
    assert [message.role for message in chat.messages] == ["user", "assistant", "tool", "tool", "assistant"]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_follow_reasoning_and_none_is_made_inside_it(choice, monkeypatch):
    model, thought = caller("xml"), "Use <tool_call>\n<function=weather_now>\n</function>\n</tool_call>"
    wish(monkeypatch, ids := encode(model, f"{thought}\n</think>\n\n", WRITTEN["xml"]))
    answer = model.ask("Weather?", tools=TOOLS, tool_choice=choice, think=True)
    assert (answer.output_ids, answer.reasoning, answer.text, bare(answer.tool_calls)) == (ids, thought, "", CALLS)


def test_gemmas_calls_follow_its_thought_channel(monkeypatch):
    model = caller("gemma")
    wish(monkeypatch, encode(model, "<|channel>thought\nLook it up.\n<channel|>", WRITTEN["gemma"]))
    answer = model.ask("Weather?", tools=TOOLS)
    assert (answer.reasoning, answer.text, bare(answer.tool_calls)) == ("Look it up.", "", CALLS)


def test_with_a_schema_the_answer_is_either_a_call_or_fits_it(monkeypatch):
    model, options = caller("hermes"), {"tools": TOOLS, "schema": {"enum": ["sun", "rain"]}}
    wish(monkeypatch, encode(model, WRITTEN["hermes"]))
    answer = model.ask("Weather?", **options)
    assert (bare(answer.tool_calls), answer.parsed, answer.confidence) == (CALLS, None, {})
    wish(monkeypatch, encode(model, '"', WRITTEN["hermes"]))
    answer = model.ask("Weather?", **options)
    assert (answer.tool_calls, answer.parsed in ("sun", "rain")) == ((), True)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_continued_turn_can_go_on_with_a_call(choice, monkeypatch):
    wish(monkeypatch, encode(model := caller("hermes"), WRITTEN["hermes"]))
    answer = model.ask([Message("user", "Weather?"), Message("assistant", "Well:")], tools=TOOLS, tool_choice=choice)
    assert spelt(model, answer.prompt_ids).endswith("assistant\nWell:")
    assert bare(answer.tool_calls) == CALLS


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "true\n", "true"),
        ({"type": "string"}, "\n", ""),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "\n a </parameter>\n\n", "\n a </parameter>\n"),
        ({"type": ["string", "null"]}, "None\n", None),
        ({"type": ["string", "null"]}, "null\n", None),
        ({"type": ["string", "null"]}, "7\n", "7"),
        ({"type": "boolean"}, "false\n", False),
        ({"type": "number"}, "7\n", 7),
        ({"enum": ["1", 2]}, "1\n", "1"),
        ({"enum": ["1", 2]}, "2\n", 2),
        ({}, '{"a": [1]}\n', {"a": [1]}),
        ({}, "{a\n", "{a"),
    ],
)
def test_bare_values_are_read_by_the_schema(schema, written, value, monkeypatch):
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}</parameter>\n</function>\n</tool_call><|im_end|>"
    wish(monkeypatch, encode(model := caller("xml"), call))
    (found,) = model.ask("?", tools=[function("f", {"a": schema})], max_tokens=99).tool_calls
    assert repr(found.arguments) == repr({"a": value})


def test_python_strings(monkeypatch):
    call = """<|tool_call_start|>[f(a='it\\'s', b="one\ntwo\\n\\d\\ud83d\\ude00")]<|tool_call_end|><|im_end|>"""
    wish(monkeypatch, encode(model := caller("pythonic"), call))
    answer = model.ask("?", tools=[function("f", {key: {"type": "string"} for key in "ab"})], max_tokens=99)
    assert bare(answer.tool_calls) == [("f", {"a": "it's", "b": "one\ntwo\n\\d😀"})]
