"""Whatever a model samples, a call fits its function's schema."""

import threading

import pytest
from calls.callers import CALLERS, bare, caller, encode, function, named, wish

from visum import RequestError
from visum.engine.options import check_options
from visum.engine.tools.grammar import MOST_CONTAINERS

jsonschema = pytest.importorskip("jsonschema")

FORMATS = ["hermes", "xml", "gemma", "pythonic", "mistral-ids", "smolvlm", "llava-1.5"]
SHORT = {"type": "string", "maxLength": 3}
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}}}
VALUES = {
    "text": SHORT | {"minLength": 1},
    "pattern": {"type": "string", "pattern": r"^\d{2}/[a-c]$"},
    "date": {"type": "string", "format": "date"},
    "enum": {"enum": ["it's", 'a "b"', "", "é", 1.5, None, [1, "x"], {"k": True}]},
    "dc:title=": {"const": "<b>"},
    "range": {"type": "integer", "exclusiveMinimum": 3, "maximum": 40, "multipleOf": 3},
    "share": {"type": "number", "minimum": 0, "maximum": 1},
    "optional": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
    "kinds": {"type": ["boolean", "number"]},
    "list": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2},
    "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {"enum": [7]}], "minItems": 2, "maxItems": 2},
    "node": {"$ref": "#/$defs/Node"},
    "both": {
        "allOf": [
            {"properties": {"a": {"type": "integer", "minimum": 5}}},
            {"properties": {"a": {"maximum": 6}}, "required": ["a"]},
        ]
    },
    "tagged": {"oneOf": [{"properties": {"kind": {"const": k}, k: SHORT}, "required": ["kind", k]} for k in "xy"]},
}
EVERYTHING = function("everything", VALUES, VALUES, **{"$defs": {"Node": NODE}})
OPTIONAL = function("optional", {"a": SHORT, "b": {"type": "boolean"}, "never": False}, additionalProperties=False)
# What real clients send, and worse.
ODD = [
    {"name": "no-parameters"},
    {"name": "mcp.server/tool", "description": None, "parameters": None, "strict": True},
    {"name": "empty", "parameters": {}},
    function(
        "zod", {"n": {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}}, ["n"], **{"$schema": "x"}
    ),
    function("look", {"s": SHORT | {"pattern": "^(?!a)b", "format": "odd"}, "t": SHORT | {"pattern": "(["}}, "st"),
    function(
        "keywords", {"u": {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True, "not": {}}}, "u"
    ),
    function(
        "crossed", {"n": {"type": "integer", "minimum": 5, "maximum": 1}, "e": {"type": "null", "enum": []}}, "ne"
    ),
    function("draft4", {"n": {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "required": True}}, "n"),
    function("wrong", {"a": {"type": "str"}, "b": 5, "c": {"$ref": "other.json"}, "d": {"properties": [], "items": 3}}),
    function("loop", {"a": {"$ref": "#/properties/a"}, "b": {"anyOf": [{"$ref": "#/properties/b"}] * 9}}),
    function("wide", {f"p{n}": {"const": n} for n in range(70)}, ["p69", "p1"]),
]


@pytest.mark.parametrize("name", FORMATS)
def test_sampled_calls_fit(name):
    model = caller(name)
    for seed, tool in enumerate([EVERYTHING, OPTIONAL] * 2):
        options = {"tool_choice": named(tool["function"]["name"]), "temperature": 3, "seed": seed, "max_tokens": 1500}
        answer = model.ask("Go.", tools=[EVERYTHING, OPTIONAL], **options)
        (call,) = answer.tool_calls
        assert (answer.finish_reason, answer.text, call.name) == ("stop", "", tool["function"]["name"])
        jsonschema.validate(call.arguments, tool["function"]["parameters"])


@pytest.mark.parametrize("name", ["xml", "gemma"])
def test_odd_schemas_are_no_error(name, monkeypatch):
    model = caller(name)
    caller("smolvlm").ask("Go.", tools=ODD, tool_choice="required", max_tokens=0)
    wish(monkeypatch, encode(model, CALLERS[name][1][0]))
    assert model.ask("Go.", tools=ODD, max_tokens=30).output_ids[0] == model._family.token(CALLERS[name][1][0])
    for tool, kinds in (
        (ODD[0], {}),
        (ODD[3], {"n": int}),
        (ODD[4], {"s": str, "t": str}),
        (ODD[6], {"n": int, "e": type(None)}),
    ):
        (call,) = model.ask("Go.", tools=[tool], tool_choice="required", parallel_tool_calls=False).tool_calls
        assert {key: type(value) for key, value in call.arguments.items()} == kinds


@pytest.mark.parametrize(
    ("more", "arguments", "fits"),
    [
        ({}, '{"b": 2, "a": 1}', True),
        ({}, '{"b": 2}', False),
        ({}, '{"a": 1, "a": 1}', False),
        ({}, '{"a": 1, "c": 1}', False),
        ({}, '{"a":1}', False),
        ({"additionalProperties": {"type": "null"}}, '{"a": 1, "c": null}', True),
        ({"additionalProperties": {"type": "null"}}, '{"a": 1, "b": null}', False),
        ({"anyOf": [{"required": ["b"]}]}, '{"a": 1}', False),
    ],
)
def test_which_keys_may_come(more, arguments, fits, monkeypatch):
    model, tool = caller("mistral"), function("f", {key: {"type": "integer"} for key in "ab"}, "a", **more)
    wish(monkeypatch, ids := encode(model, f"[TOOL_CALLS]f[ARGS]{arguments}</s>"))
    assert (model.ask("Go.", tools=[tool], max_tokens=len(ids)).output_ids == ids) == fits


def test_a_long_chain_of_references_is_cut_short(monkeypatch):
    links = {str(n): {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(10 * MOST_CONTAINERS)}
    tool = function("f", {"a": {"$ref": "#/$defs/0"}}, **{"$defs": links})
    model = caller("mistral")
    monkeypatch.setattr("visum.engine.tools.turns.ToolPrompt._escaped", lambda self, values: {})  # for a short prompt
    wish(monkeypatch, encode(model, '[TOOL_CALLS]f[ARGS]{"a": {"a": {}}}</s>'))
    assert bare(model.ask("Go.", tools=[tool]).tool_calls) == [("f", {"a": {"a": {}}})]


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma", "smolvlm"])
def test_speculation_changes_no_call(name, monkeypatch):
    model, own = caller(name), name in CALLERS
    wish(monkeypatch, encode(model, "Now ", CALLERS[name][1][0]) if own else [])
    options = {"tools": [EVERYTHING], "tool_choice": "auto" if own else "required", "parallel_tool_calls": False}
    options |= {"temperature": 3, "seed": 1}
    plain, drafted = (model.ask("Go.", speculate=on, max_tokens=1500, **options) for on in (False, True))
    assert len(plain.tool_calls) == 1
    assert (drafted.tool_calls, drafted.output_ids, drafted.logprobs) == (
        plain.tool_calls,
        plain.output_ids,
        plain.logprobs,
    )
    assert drafted.accepted_tokens["grammar"] > 20


def test_patterns_that_are_too_intricate_are_let_go_with_a_warning(monkeypatch):
    tool = function("f", {"a": {"type": "string", "pattern": "((a{900}){900}){900}", "maxLength": 9000}}, "a")
    call = "<tool_call>\n<function=f>\n<parameter=a>\nb\n</parameter>\n</function>\n</tool_call><|im_end|>"
    wish(monkeypatch, encode(model := caller("xml"), call))
    with pytest.warns(UserWarning, match="too intricate"):
        assert bare(model.ask("Go.", tools=[tool]).tool_calls) == [("f", {"a": "b"})]


def test_the_server_tries_only_tools_that_can_be_called():
    pytest.importorskip("fastapi")
    from visum.server.trial import try_tools

    options = check_options({"tools": [EVERYTHING]})
    try_tools(options, False, 0.001)
    with pytest.raises(RequestError, match=r"the tools' schema takes over 0\.001 s"):
        try_tools(options, True, 0.001)
    try_tools(options, True, 60)


@pytest.mark.parametrize("name", ["gemma-3", "glm-ocr", "granite-vision", "kimi-vl", "locate-anything", "paddleocr-vl"])
@pytest.mark.filterwarnings("ignore:.*non-commercial")
def test_a_family_with_no_format_makes_a_required_call(name):
    tools = [function(word, {"a": {"const": word}}, "a") for word in ("left", "right")]
    (call,) = caller(name).ask("Go.", tools=tools, tool_choice="required").tool_calls
    assert call.arguments == {"a": call.name}


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma", "mistral"])
def test_a_schemas_own_text_may_spell_a_token(name):
    text = "".join(CALLERS[name][1][:3])
    tools, options = [function("f", {text: {"const": text}}, [text])], {"parallel_tool_calls": False}
    answer = caller(name).ask("Go.", tools=tools, tool_choice="required", **options)
    assert bare(answer.tool_calls) == [("f", {text: text})]


def test_the_grammar_is_ready_before_the_answer_begins_and_serves_later_turns(monkeypatch):
    from visum.engine.tools import compiled

    threads, write = [], compiled.call_grammar
    monkeypatch.setattr(
        compiled, "call_grammar", lambda *a, **k: threads.append(threading.get_ident()) or write(*a, **k)
    )
    call = "<tool_call>\n<function=once>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call><|im_end|>"
    wish(monkeypatch, encode(model := caller("xml"), call))
    streams = [model.stream(text, tools=[function("once", {"a": {"type": "integer"}})]) for text in "AB"]
    assert threads == [threading.get_ident()]
    assert [bare(stream.result().tool_calls) for stream in streams] == [[("once", {"a": 1})]] * 2
    assert len(threads) == 1
