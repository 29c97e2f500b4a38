import json
import re
from functools import cache, reduce

import pytest
import tiny

import visum
from visum.engine.constraints import compile_grammar

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RECEIPT = {
    "type": "object",
    "properties": {
        "shop": {"type": "string", "minLength": 3, "maxLength": 8},
        "currency": {"enum": ["€", "円"]},
        "total": {"type": "integer", "minimum": 10, "maximum": 99},
    },
    "required": ["shop", "currency", "total"],
    "additionalProperties": False,
}


@cache
def load(name):
    return visum.load(tiny.checkpoint(name), backend="cpu", precision="exact", threads=1)


def check_receipt(answer):
    receipt = json.loads(answer.text)
    assert answer.finish_reason == "stop" and list(receipt) == ["shop", "currency", "total"]
    assert 3 <= len(receipt["shop"]) <= 8 and receipt["currency"] in ("€", "円") and 10 <= receipt["total"] <= 99


@pytest.mark.parametrize("name", tiny.NAMES)
def test_even_a_random_model_follows_a_schema(name):
    streams = [
        load(name).stream("Read it.", schema=RECEIPT, temperature=2 * (seed > 0), seed=seed) for seed in range(8)
    ]
    for stream in streams:
        check_receipt(stream.result())


@pytest.mark.parametrize("name", ["smolvlm", "llava-1.5"])
def test_a_gguf_files_tokenizer_follows_a_schema(name):
    check_receipt(visum.load(*tiny.gguf_pair(name), threads=1).ask("Read it.", schema=RECEIPT))


def test_unicode_escapes_in_gbnf():
    grammar = r'root ::= "\u00e9\u0022\u0416\U0001F600\\u0041" [\u0041-\u0041]'
    assert load("smolvlm").ask("Hi", grammar=grammar).text == 'é"Ж😀\\u0041A'


@pytest.mark.parametrize("grammar", ['root ::= ("yes" | "no") " " [0-9]{3}', 'start: ("yes" | "no") " " /[0-9]{3}/'])
def test_gbnf_and_lark_grammars(grammar):
    for seed in range(4):
        assert re.fullmatch("(yes|no) [0-9]{3}", load("smolvlm").ask("Hi", grammar=grammar, top_k=50, seed=seed).text)


def test_verified_decoding_under_a_schema_equals_slow_decoding():
    slow, verified = (load("locate-anything").ask("Hi", schema=RECEIPT, decode=mode) for mode in ("slow", "verified"))
    assert verified.output_ids == slow.output_ids


def test_logprobs_are_taken_before_the_constraint():
    model = load("smolvlm")
    free = next(model.stream("Hi", top_logprobs=5))
    assert next(model.stream("Hi", top_logprobs=5, schema=RECEIPT)).alternatives == free.alternatives


def chain_of_references(length):
    links = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def test_the_longest_chain_that_is_allowed_works():
    assert load("smolvlm").ask("Hi", schema=chain_of_references(997)).text == "null"


@pytest.mark.parametrize("end", ['"a"', '"a" | "a" root'])
def test_the_longest_chain_of_rules_works(end):
    grammar = "root ::= r0\n" + "".join(f"r{link} ::= r{link + 1}\n" for link in range(997)) + f"r997 ::= {end}"
    assert load("smolvlm").ask("Hi", grammar=grammar, max_tokens=1).text == "a"


def test_a_grammar_can_name_a_control_token():
    model = load("smolvlm")
    wanted = model._family.token("<global-img>")
    assert model.ask("Hi", grammar='root ::= <global-img> "a"').output_ids[0] == wanted


def circular():
    schema = {}
    schema["anyOf"] = [schema, schema]
    return schema


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": reduce(lambda inner, _: {"items": inner}, range(5000), {})}, "deeper than the limit of 64"),
        ({"schema": circular()}, "limit of 262,144"),
        ({"schema": {"const": "x" * 300_000}}, "limit is 262,144"),
        ({"schema": chain_of_references(5000)}, "limit is 1,000"),
        ({"grammar": "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(12_000))}, "limit is 1,000"),
        ({"grammar": "root ::= " + "(" * 900 + '"a"' + ")" * 900}, "nested too deeply"),
        ({"schema": {"type": "thing"}}, "thing"),
        ({"schema": {"$ref": "other.json"}}, "other.json"),
        ({"schema": {"properties": {"a": {"not": {}, "type": "null"}}}}, "keywords: not at #/properties/a"),
        ({"schema": {"type": "string", "pattern": "^(?!a).*$"}}, r"pattern \^\(\?!a\)\.\*\$ looks ahead"),
        ({"schema": {"type": "string", "pattern": r"\bab"}}, r"pattern \\bab looks ahead"),
        ({"grammar": 'root ::= "a"' + "?" * 5000}, "limit is 1,000"),
        ({"grammar": 'a ::= "a"'}, "no rule named root"),
        ({"grammar": 'root ::= "a"\n  | "b"'}, 'line 2, at `. "b"`, a rule should start here'),
        ({"grammar": r"root ::= [\d]"}, r"write \[0-9\]"),
        ({"grammar": "root ::= 'a'"}, "double quotes"),
        ({"grammar": 'root ::= ("a"'}, r"a \) is missing"),
        ({"grammar": 'root ::= "a'}, 'a closing " is missing'),
        ({"grammar": "root ::= [z-a]"}, "runs backwards"),
        ({"grammar": 'root ::= "a"{3,2}'}, "larger number first"),
        ({"schema": {"const": {1}}}, "not JSON serializable"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": ""}, "cannot be used"),
    ],
)
def test_a_constraint_that_cannot_be_used_is_refused_with_its_cause(options, cause):
    with pytest.raises(visum.RequestError, match=cause):
        compile_grammar(options)


def with_and_without_drafts(model, **options):
    drafted, plain = (model.ask("Hi", max_tokens=150, speculate=on, **options) for on in (True, False))
    assert (drafted.output_ids, drafted.logprobs) == (plain.output_ids, plain.logprobs)
    assert drafted.finish_reason == "stop"
    return drafted


@pytest.mark.parametrize(
    ("name", "marker"), [("smolvlm", "<image>"), ("gemma-3", "<start_of_turn>"), ("granite-vision", "<|end_of_text|>")]
)
def test_a_constraint_that_spells_a_control_token_gets_its_text(name, marker):
    model = load(name)
    fields = {"first": {"const": "x"}, marker: {"enum": [f"a{marker}", f"b{marker}"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    record = with_and_without_drafts(model, schema=schema)
    assert record.parsed in [{"first": "x", marker: value} for value in fields[marker]["enum"]]
    text = with_and_without_drafts(model, grammar=f'root ::= "a{marker[:3]}" "{marker[3:]}"')
    assert text.text == f"a{marker}"
    assert model.has_token(marker)
    assert not any(map(model._family.tokenizer.is_control, record.output_ids[:-1] + text.output_ids[:-1]))


@pytest.mark.parametrize("name", ["gemma-3", "llava-1.5", "paddleocr-vl"])
@pytest.mark.parametrize("piece", ["a", "<0x61>"])
def test_a_grammar_can_number_either_of_two_tokens_with_the_same_byte(name, piece):
    token = load(name)._family.tokenizer.id_of(piece)
    answer = with_and_without_drafts(load(name), grammar=f'start: "x" <[{token}]> "y"')
    assert (answer.text, answer.output_ids[1]) == ("xay", token)


@pytest.mark.parametrize("schema", [{"total": "number", "title": "string"}, {"name": "receipt", "schema": RECEIPT}])
def test_a_dict_that_is_no_schema_gets_a_warning(schema):
    with pytest.warns(UserWarning, match=f"any JSON value, since '{next(iter(schema))}'"):
        compile_grammar({"schema": schema})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schema", [{}, {"title": "Any", "$id": "any"}, {"name": "n", "properties": {}}])
def test_a_schema_that_is_loose_on_purpose_gets_none(schema):
    compile_grammar({"schema": schema})
