"""Which texts a grammar or a schema lets through."""

import itertools
import json
import re
import warnings
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import pytest
from llguidance import LLMatcher, LLTokenizer

from visum.engine.constraints import compile_grammar

BYTES = LLTokenizer("byte")


@cache
def fresh_matcher(grammar):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(grammar, text):
    matcher, tokens = fresh_matcher(grammar).deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "pattern", "alphabet"),
    [
        ('root ::= ([0-9]+)? "a"', "[0-9]*a", "1a"),
        ('root ::= "a"+? "b"{2}* "c"{0} "c"{ 1 , }?', "a*(bb)*c*", "abc"),
        ('root ::= start\nstart ::= "a" | "b"', "a|b", "ab"),
        ('root ::= a-b a_b aB 1\na-b ::= "a"\na_b ::= "b"\naB ::= "c"\n1 ::= "a"?', "abca?", "abc"),
        ('root ::= word "a"\nword ::= [a-b]+', "[ab]+a", "ab"),
        ('root ::= ("a" | "ab") "bc"', "ab?bc", "abc"),
        ("root ::= .{2}", "(?s:..)", "a\né"),
        (r"root ::= [a\-c]", "[ac-]", "abc-"),
        ("root ::= [&&~~] [+--] [a-]", r"[&~][+,\-][a-]", "&~,-a"),
        (r'root ::= [^\]/] "\[\x7f\xe9"', r"[^\]/]\[\x7fé", "]/[\x7fé"),
        (r"root ::= [\x00-\uDBFF]", "(?s:[^😀])", "a😀円"),
        ('\ufeff# note\r\nroot ::= | "a" ( # why\r\n "b" |\r\n ) |\r\n "#"\r\n', "|ab?|#", "ab#"),
        ('root ::= "\t" "a\nb"?', "\t(a\nb)?", "\ta\nb"),
        ('root ::= "a"\nroot ::= "b"', "b", "ab"),
        ('root ::= "(" root ")" | ([0-9]+)?', r"1*|\(1*\)|\(\(\)\)", "(1)"),
        ('root ::= space "a" root?\nspace ::= " "*', "( *a)+", " a"),
        ("root ::= " + '("a" ' * 100 + ")?" * 100, "a*", "ab"),
        ("root ::= <[97,99-100]> !<[97]>", "[acd][bcd]", "abcd"),
    ],
)
def test_a_gbnf_grammar_means_what_its_regular_expression_does(grammar, pattern, alphabet):
    compiled = compile_grammar({"grammar": grammar})
    texts = ["".join(text) for length in range(5) for text in itertools.product(alphabet, repeat=length)]
    expected = [text for text in texts if re.fullmatch(pattern, text)]
    assert expected
    assert [text for text in texts if allows(compiled, text)] == expected


def test_what_a_grammar_cannot_say_is_taken_with_a_warning():
    with pytest.warns(UserWarning, match="uniqueItems is not enforced"):
        strings = compile_grammar({"schema": {"type": "array", "items": {"type": "string"}, "uniqueItems": True}})
    with pytest.warns(UserWarning, match="oneOf is taken as anyOf"):
        numbers = compile_grammar({"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}})
    assert [allows(strings, text) for text in ('["a"]', "[1]")] == [True, False]
    assert [allows(numbers, text) for text in ("1.5", '"a"')] == [True, False]


def test_the_schemas_of_pydantic_models():
    pydantic = pytest.importorskip("pydantic", "2.10")  # older ones leave a dictionary's keys out
    cat, dog = (pydantic.create_model(name, kind=(Literal[name], name), age=(int, ...)) for name in ("cat", "dog"))
    uuid = "12345678-1234-%s234-8234-123456789abc"
    for kind, right, wrong in [
        (Annotated[cat | dog, pydantic.Field(discriminator="kind")], {"kind": "dog", "age": 1}, {"age": 1}),
        (dict[Enum("Side", {"left": "left", "right": "right"}), list[int]], {"right": [1]}, {"up": [1]}),
        (dict[Literal["a", "b"], int], {"a": 1, "b": 2}, {"a": "1"}),
        (pydantic.UUID4, uuid % 4, uuid % 1),
        (pydantic.IPvAnyAddress, "::1", "x"),
        (pydantic.Base64Str, "YQ==", "YQ"),
        (Path, "a/b", 1),
        (bytes, "ab", 1),
    ]:
        model = pydantic.create_model("Model", **{"a b/c": (kind, ...)})
        model.model_validate_json(json.dumps({"a b/c": right}))
        with warnings.catch_warnings(action="error"):
            grammar = compile_grammar({"schema": model.model_json_schema()})
        assert [allows(grammar, json.dumps({"a b/c": value})) for value in (right, wrong)] == [True, False], kind


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}, 1),
        ({"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$"}]}, 1.5, "+"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, None, 1),
        (
            {"properties": {"uniqueItems": {"const": {"format": "x"}}}},
            {"uniqueItems": {"format": "x"}},
            {"uniqueItems": {}},
        ),
        ({"type": "string", "format": "uri"}, "https://a.example/", "a b"),
    ],
)
def test_schemas_that_are_held_to_exactly(schema, right, wrong):
    grammar = compile_grammar({"schema": schema})
    assert [allows(grammar, json.dumps(value)) for value in (right, wrong)] == [True, False]
