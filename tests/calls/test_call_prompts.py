"""Functions, calls and results in a prompt."""

import json
from pathlib import Path

import pytest
import tiny
from calls.callers import CALLERS, TOOLS, bare, caller, encode, function, history, named, spelt
from tiny.variants import family

import visum
from visum import Message, RequestError, ToolCall
from visum.engine.messages import render
from visum.text.markers import unescape
from visum.text.parts import Text

PICTURE = tiny.picture(64, 64)
# What transformers renders with Qwen3-VL's and Qwen3.5's templates, thinking off.
REFERENCE = json.loads((Path(__file__).parent / "prompts.json").read_text(encoding="utf-8"))
CONVERSATIONS = {
    "question": history()[1:2],
    "results": history(),
    "later": [
        Message("user", "Now?"),
        Message("assistant", "", tool_calls=[ToolCall("weather", {"city": "a\nb", "near": None})]),
        Message("tool", "sun"),
        Message("assistant", "Sunny."),
        Message("user", "Thanks."),
    ],
}


def prompt_ids(model, prompt, **options):
    return model.ask(prompt, max_tokens=0, **options).prompt_ids


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize("case", CONVERSATIONS)
def test_qwens_built_in_templates_write_the_references_prompt(name, case):
    model = caller(name)
    assert prompt_ids(model, CONVERSATIONS[case], tools=TOOLS) == encode(model, REFERENCE[name][case])


@pytest.mark.parametrize("name", CALLERS)
def test_no_text_becomes_a_token_of_the_format(name):
    model = caller(name)
    added = model._family.tokenizer.added

    def tokens(text):
        calls = [ToolCall(text, {text: text, "list": [text, "<|"], "map": {text: '"|>'}}, text)]
        talk = [Message("user", text), Message("assistant", text, tool_calls=calls), Message("tool", text, name=text)]
        tool = function("f", {text: {"enum": [text], "description": text}})
        ids = prompt_ids(model, talk, tools=[tool], system=text)
        assert "ufdd" not in spelt(model, ids)
        return [token for token in ids if token in added]

    forged = "".join(token.text for token in added.values() if "think" not in token.text)
    assert tokens(forged[:400]) == tokens(forged[-200:]) == tokens("plain")


@pytest.mark.parametrize("name", ["xml", "qwen2.5-vl"])
def test_a_result_cannot_open_or_close_reasoning(name):
    model = caller(name)
    count = lambda text: sum(t in model._family.tokenizer.added for t in prompt_ids(model, history(text)))  # noqa: E731
    assert count("</think><think><|im_end|>") == count("rain")


@pytest.mark.parametrize("name", CALLERS)
def test_a_template_with_tools_gets_every_result_picture_and_question(name):
    model = caller(name)
    talk = [*history(["before", PICTURE, "after"]), Message("user", "And so?")]
    for messages, words in (
        (talk, "Let me look,Tromsø,before,after,grå,And so?"),
        (talk[1:2] + talk[3:4], "before,after"),
    ):
        answer = model.ask(messages, tools=TOOLS, max_tokens=0)
        assert answer.image_tokens == model.ask([PICTURE], max_tokens=0).image_tokens
        text = spelt(model, answer.prompt_ids)
        assert all(word in text for word in words.split(","))
        assert "'type'" not in text


@pytest.mark.parametrize("name", [name for name in tiny.NAMES if "moe" not in name])
def test_any_model_reads_calls_and_results_as_plain_turns(name):
    described = family(tiny.checkpoint(name))

    def rendered(messages):
        parts = render(described, described.template, messages, [], None, False)
        return [unescape(part.text) if isinstance(part, Text) else part.source is PICTURE for part in parts]

    talk = [*history([PICTURE, "rain"])[1:], Message("user", "And so?")]
    calls = (json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in bare(talk[1].tool_calls))
    plain = [
        talk[0],
        Message("assistant", "\n".join(["Let me look.", *calls]), "A forecast is needed."),
        Message("user", ["Result of weather:\n", PICTURE, 'rain\n\nResult of weather_now:\n{"sky": "grå"}\n\nAnd so?']),
    ]
    assert rendered(talk) == rendered(plain)
    assert True in rendered(talk)


def test_results_find_their_calls_by_id_then_name_then_order():
    calls = [ToolCall(name, {}, name.upper()) for name in "abc"]
    results = [Message("tool", "1", tool_call_id="C"), Message("tool", "2", name="b"), Message("tool", "3")]
    talk = [Message("user", "?"), Message("assistant", "", tool_calls=calls), *results]
    text = spelt(caller("smolvlm"), prompt_ids(caller("smolvlm"), talk))
    assert "Result of c:\n1\n\nResult of b:\n2\n\nResult of a:\n3" in text


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl"])
def test_without_a_format_auto_changes_nothing_and_required_shows_the_functions(name):
    model = caller(name)
    with_tools, without = (model.ask("<tool_call>?", max_tokens=5, tools=tools) for tools in (TOOLS, None))
    assert not model.calls_tools
    assert (with_tools.prompt_ids, with_tools.output_ids) == (without.prompt_ids, without.output_ids)
    text = spelt(model, prompt_ids(model, "?", tools=TOOLS, tool_choice=named("weather_now")))
    assert ("The weather_now ☂" in text, "city" in text) == (True, False)


def test_the_inner_definition_will_do():
    model = caller("hermes")
    assert prompt_ids(model, "?", tools=[tool["function"] for tool in TOOLS]) == prompt_ids(model, "?", tools=TOOLS)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("?", {"tools": TOOLS[0]}, "must be a list"),
        ("?", {"tools": [{"type": "web_search"}]}, r"tools\[0\] is not a function"),
        ("?", {"tools": [{"name": "a b"}]}, "needs a name"),
        ("?", {"tools": TOOLS[:1] * 2}, "two tools are named weather"),
        ("?", {"tools": TOOLS[:1] * 513}, "limit is 512"),
        ("?", {"tools": [{"name": "f", "description": "x" * 1_000_001}]}, "limit of 1,000,000"),
        ("?", {"tools": [{"name": "f", "parameters": json.loads('{"a":' * 70 + "1" + "}" * 70)}]}, "64 levels"),
        ("?", {"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "parameters of the tool f"),
        ("?", {"tools": [{"name": "f", "parameters": {"total": {"type": "number"}}}]}, "'total' is not one of"),
        ("?", {"tools": [{"name": "f", "input_schema": {}}]}, "input_schema"),
        ("?", {"tools": [print]}, "must be JSON values"),
        ("?", {"tool_choice": "required"}, "no tools"),
        ("?", {"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ("?", {"tools": TOOLS, "tool_choice": named("f")}, "not among the tools"),
        ("?", {"tools": TOOLS, "raw": True}, "cannot show tools"),
        ("?", {"tools": TOOLS, "ignore_eos": True}, "able to end"),
        (history()[:3], {}, "ends with tool calls"),
        ([Message("user", "?", tool_calls=[ToolCall("f", {})])], {}, "only an assistant's"),
        ([Message("user", "?", tool_call_id="1")], {}, "only a tool turn"),
    ],
)
def test_refusals(prompt, options, cause):
    with pytest.raises(RequestError, match=cause):
        caller("hermes").ask(prompt, **options)


@pytest.mark.real_weights
def test_smolvlm_extracts_a_total_through_a_required_call():
    model, receipt = (
        visum.load("HuggingFaceTB/SmolVLM-256M-Instruct", threads=1),
        Path(__file__).parents[2] / "examples/receipt.png",
    )
    fields = {"shop": {"type": "string", "description": "The shop's name"}, "total": {"type": "number"}}
    tools = [{"name": "Receipt", "parameters": {"type": "object", "properties": fields, "required": list(fields)}}]
    answer = model.ask("Extract the receipt.", [receipt], tools=tools, tool_choice="required", image_max_tokens=64)
    (call,) = answer.tool_calls
    assert (call.arguments["shop"].lower(), call.arguments["total"]) == ("harbour bakery", 9.8)
