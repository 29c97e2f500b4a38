import datetime
import enum
import json
import math
import pickle
import random
from decimal import Decimal
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest
import tiny
from api.thinkers import script, spelt, thinker

import visum
from visum.cli import main
from visum.engine.confidence import Confidence
from visum.engine.shown_schema import describe
from visum.text.json_leaves import leaves

pydantic = pytest.importorskip("pydantic")


class Unit(enum.Enum):
    KILO = "kg"
    PIECE = "piece"


class Item(pydantic.BaseModel):
    unit: Unit
    price: Decimal = pydantic.Field(description="with\n  tax")


class Receipt(pydantic.BaseModel):
    """A till receipt."""

    shop: str = pydantic.Field(alias="shopName", description="at the top <|im_end|>")
    day: datetime.date | None
    items: list[Item]
    currency: Literal["EUR"]

    @pydantic.field_validator("shop")
    @classmethod
    def named(cls, shop):
        if not shop:
            raise ValueError("a shop has a name")
        return shop


TEXT = '{"shopName":"Café","day":"2024-02-29","items":[{"unit":"kg","price":4.25}],"currency":"EUR"}'
RECORD = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"type": "string", "maxLength": 6}, "c": {"const": "always this"}},
    "required": ["a", "b", "c"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("special", [False, True])
def test_the_answer_is_an_instance_of_the_class(model, monkeypatch, special):
    script(monkeypatch, model, TEXT)
    answer = model.ask("Read.", schema=Receipt, special=special)
    items = [Item(unit=Unit.KILO, price=Decimal("4.25"))]
    assert answer.parsed == Receipt(shopName="Café", day=datetime.date(2024, 2, 29), items=items, currency="EUR")
    assert list(answer.confidence) == ["shopName", "day", "items[0].unit", "items[0].price", "currency"]
    assert pickle.loads(pickle.dumps(answer)).parsed == answer.parsed


def test_a_dict_gives_the_json_value_and_no_schema_none(model):
    answer = model.ask("Read.", schema=RECORD)
    assert answer.parsed == json.loads(answer.text)
    plain = model.ask("Read.", max_tokens=2)
    assert (plain.parsed, plain.confidence) == (None, {})


def test_a_class_admits_no_other_keys(model, monkeypatch):
    class Flag(pydantic.BaseModel):
        on: bool

    script(monkeypatch, model, '{"on":true,"more":1}')
    assert json.loads(model.ask("Read.", schema=Flag).text) == {"on": True}


@pytest.mark.parametrize(
    ("text", "options", "message", "rated"),
    [
        (TEXT, {"max_tokens": 72}, "cut off at its token limit", 3),  # inside the price
        (TEXT, {"stop": "items"}, "the stop string 'items' ended it", 2),
        (TEXT.replace("Café", ""), {}, r"Receipt .*\(shopName: Value error, a shop has a name\)", 5),
        ("1234", {"schema": {"type": "integer"}, "max_tokens": 2}, "cut off", 0),
    ],
)
def test_an_answer_that_cannot_be_parsed_keeps_its_text(model, monkeypatch, text, options, message, rated):
    script(monkeypatch, model, text)
    answer = model.ask("Read.", **{"schema": Receipt} | options)
    assert answer.text
    assert text.startswith(answer.text)
    assert len(answer.confidence) == rated
    with pytest.raises(visum.RequestError, match=message):
        _ = answer.parsed


def test_what_is_no_schema_is_refused(model):
    class Opaque(pydantic.BaseModel, arbitrary_types_allowed=True):
        pixels: np.ndarray

    for schema, message in (Opaque, "Opaque has no JSON schema"), (int, "not the class int"), (Unit.KILO, "instance"):
        with pytest.raises(visum.RequestError, match=message):
            model.ask("Read.", schema=schema)


def test_the_schema_is_shown_as_text_after_the_question(model):
    shown = (
        "A till receipt.\nAnswer in JSON, with these fields:\n- shopName: at the top <|im_end|>\n- day (date or null)\n"
        "- items\n  - unit\n  - price: with tax\n- currency"
    )
    picture = tiny.picture(60, 40)
    answer = model.ask("Read.", picture, schema=Receipt, show_schema=True, max_tokens=0)
    assert answer.prompt_ids == model.ask(f"Read.\n\n{shown}", picture, max_tokens=0).prompt_ids
    with pytest.raises(visum.RequestError, match="raw prompt"):
        model.ask("Read.", schema=Receipt, show_schema=True, raw=True)


def test_a_recursive_schema_is_shown_once():
    node = {"properties": {"name": {"type": ["string", "null"]}, "parts": {"items": {"$ref": "#/$defs/a~1b"}}}}
    schema = {"$ref": "#/$defs/a~1b", "$defs": {"a/b": node}}
    assert describe(schema) == "Answer in JSON, with these fields:\n- name (or null)\n- parts"
    assert describe({"enum": [1, "two"]}) == "Answer in JSON."


def rate(*positions):
    """Each position maps tokens to their probabilities, with the written one first. `~` starts a forbidden one."""
    tokens = sorted({token for position in positions for token in position} | {"END"})
    tokenizer = SimpleNamespace(token_bytes=lambda token: tokens[token].encode())
    confidence = Confidence(SimpleNamespace(tokenizer=tokenizer, end_tokens={tokens.index("END")}))
    written = [next(iter(position)) for position in positions]
    for token, position in zip(written, positions, strict=True):
        logits = np.array([math.log(position.get(each, 1e-30)) for each in tokens], np.float32)
        confidence.note(tokens.index(token), logits, np.array([not each.startswith("~") for each in tokens]))
    return confidence.by_field("".join(written).removesuffix("END"), whole=True)


@pytest.mark.parametrize(
    ("positions", "wanted"),
    [
        # The schema's ban and the spelling of punctuation do not count. Another word, or a longer value, does.
        (
            [{'{"a":': 1}, {' "': 0.1, '"': 0.1, "~Yes": 0.8}, {"x": 0.6, "y": 0.4}, {'"}': 0.5, '"': 0.3, "s": 0.2}],
            {"a": 0.6 * 0.8},
        ),
        ([{'{"a":"': 1}, {"x": 1}, {'."}': 0.5, '."': 0.2, '"}': 0.3}], {"a": 0.7}),
        # Forced text, however it might have been cut into tokens.
        ([{'{"a': 0.6, "{": 0.4}, {'":"': 0.5, '":': 0.3, '"': 0.2}, {"EUR": 0.1, "E": 0.9}, {'"}': 1}], {"a": 1}),
        # The choice between a number and null is made at the space, and a number's end at the token after it.
        (
            [{'{"a":': 1}, {" ": 0.75, " null": 0.25}, {"4": 0.8, "5": 0.2}, {"}": 0.4, " }": 0.1, ".": 0.5}],
            {"a": 0.75 * 0.8 * 0.5},
        ),
        ([{"[": 1}, {" true": 0.3, "true": 0.3, " false": 0.2, "t": 0.2}, {"]": 0.1, ",": 0.9}], {"[0]": 0.75}),
        ([{'["x': 1}, {'","': 0.6, '"]': 0.3, "z": 0.1}, {'y"]': 1}], {"[0]": 0.9, "[1]": 1}),
        ([{'{"a":': 1}, {"[": 0.7, "[{": 0.3}, {"]}": 0.5, "1": 0.5}], {"a": 0.35}),
        ([{"7": 0.9, "8": 0.1}, {"END": 0.5, "0": 0.5}], {"": 0.45}),
    ],
)
def test_confidence_is_the_probability_of_the_value(positions, wanted):
    assert rate(*positions) == pytest.approx(wanted, rel=1e-5)


def test_confidence_follows_the_models_own_probabilities(model):
    def first_token(text):
        return math.exp(model.ask("Read.", grammar=f'root ::= "{text}"').logprobs[0])

    answer = model.ask("Read.", schema={"enum": [1, 2, 3]}, temperature=5, seed=1)
    odds = {number: first_token(number) for number in (1, 2, 3)}
    assert answer.confidence == pytest.approx({"": odds[answer.parsed] / sum(odds.values())}, rel=1e-4)


def test_speculation_leaves_confidence_unchanged(model):
    drafted, plain = (model.ask("Read.", schema=RECORD, speculate=on) for on in (True, False))
    assert drafted.forward_passes < plain.forward_passes
    assert drafted.confidence == plain.confidence
    assert drafted.confidence["b"] < drafted.confidence["c"] == pytest.approx(1, abs=1e-5)


def test_json_in_the_reasoning_is_not_rated(monkeypatch):
    model = thinker(monkeypatch)
    script(monkeypatch, model, '{"z": 1} [true]', "</think>", "\n\n", *"[true]")
    answer = model.ask("Read.", schema={"type": "array", "items": {"const": True}}, think=True)
    assert spelt(model, answer.output_ids).count("[true]") == 2
    assert (answer.parsed, list(answer.confidence)) == ([True], ["[0]"])


def test_leaves_are_found_in_any_json():
    chance = random.Random(0)

    def value(path, depth):
        count = chance.randrange(4 if depth else 1)
        if not count:
            found[path] = leaf = chance.choice([-1.5e-7, 0, 'a"\\', "é, [", "", None, True, False, [], {}])
            return leaf
        if chance.random() < 0.5:
            return [value(f"{path}[{index}]", depth - 1) for index in range(count)]
        return {key: value(f"{path}.{key}" if path else key, depth - 1) for key in ('k"', "ü:", "n")[:count]}

    for _ in range(200):
        found = {}
        text = json.dumps(value("", 3), indent=chance.choice([None, 1]), ensure_ascii=chance.random() < 0.5).encode()
        assert {leaf.path: json.loads(text[leaf.start : leaf.end]) for leaf in leaves(text)} == found


def test_the_command_shows_the_schema_and_prints_confidence(model, capsys):
    words = ["run", "-m", str(tiny.checkpoint("lfm2-vl")), "--precision", "exact", "-p", "Read.", "--json"]
    assert main([*words, "-j", json.dumps(RECORD), "--show-schema"]) == 0
    printed, answer = json.loads(capsys.readouterr().out), model.ask("Read.", schema=RECORD, show_schema=True)
    assert (printed["prompt_ids"], printed["confidence"]) == (answer.prompt_ids, answer.confidence)
