"""The Lark grammar of a format's calls: only the functions' names, and only arguments that fit their schemas.

llguidance's own compiler knows JSON alone, fixes the order of keys, and refuses a schema for one odd keyword.
"""

import json
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from visum.engine.tools import leaves
from visum.engine.tools.subschemas import (
    Subschema,
    choices_of,
    constants_of,
    count_of,
    kinds_of,
    listed,
    properties_of,
)
from visum.text.call_formats import CallFormat

# Past these limits a value is any value. The outermost are counted first.
MOST_VALUES_EACH, MOST_VALUES = 1000, 20_000
MOST_CONTAINERS = 200  # of a function. llguidance recurses along a chain of rules, and a long one overflows its stack
_MOST_IN_ANY_ORDER = 64  # the bits in a rule's parameter
_MOST_ITEMS = 1000
_ANY: Subschema = {}
_INTEGER = r"-?(0|[1-9][0-9]{0,19})"
_NUMBERS = {"integer": f"/{_INTEGER}/", "number": rf"/{_INTEGER}(\.[0-9]{{1,20}})?([eE][+-]?[0-9]{{1,2}})?/"}
_JSON_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'
_PYTHON_STRING = r"""/"([^"\\]|\\(?s:.))*"|'([^'\\]|\\(?s:.))*'/"""
_BARE_KEY = r"/[^\x00-\x20:=,<>(){}\[\]][^\x00-\x1F:=,<>(){}\[\]]*/"
_ANY_TEXT = "/(?s:.*)/"


@dataclass
class _Function:
    root: Subschema
    values_left: int = MOST_VALUES_EACH
    containers_left: int = MOST_CONTAINERS


def call_grammar(
    form: CallFormat,
    tokens: Mapping[str, int],
    functions: Sequence[Mapping[str, Any]],
    *,
    parallel: bool,
    loose: bool = False,
) -> str:
    """`tokens` has the id of each of the format's. With `loose`, a string or a number has no limits of its own."""
    return _Grammar(form, tokens, loose).source(functions, parallel)


def unforced_if_spelling(grammar: str, markers: Iterable[str]) -> str:
    """llguidance tokenises text that must come, and so would force a marker's token where only its text may stand."""
    spells_one = any(_literal(marker)[1:-1] in grammar for marker in markers)
    return '%llguidance {"no_forcing": true}\n' * spells_one + grammar


class _Grammar:
    def __init__(self, form: CallFormat, tokens: Mapping[str, int], loose: bool) -> None:
        self._loose = loose
        self._form, self._notation, self._tokens = form, form.notation, tokens
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by their bodies
        self._values: dict[int, tuple[str, Any]] = {}  # each schema's rule, by its identity
        self._unwritten: deque[tuple[str, Any, _Function]] = deque()  # the outermost first
        self._values_left = MOST_VALUES

    def source(self, functions: Sequence[Mapping[str, Any]], parallel: bool) -> str:
        form, call = self._form, self._rule(*map(self._call, functions))
        while self._unwritten:
            name, schema, function = self._unwritten.popleft()
            bodies = (body for choice in self._choices(schema, function) for body in self._bodies(choice, function))
            self._lines.append(f"{name}: {' | '.join(dict.fromkeys(bodies))}")
        more = f"({_literal(form.list_comma)} {call})*" if parallel and form.list_comma else ""
        start = block = self._rule(f"{self._text(form.opening)} {call} {more} {self._text(form.closing)}")
        if parallel and form.gap is not None:
            gap = _literal(form.gap)
            start = f"{block} ({gap} {block})*" + (f" {gap}?" if form.gap else "")
        return "\n".join([f"start: {start}", *self._lines])

    def _call(self, definition: Mapping[str, Any]) -> str:
        form, function = self._form, _Function(definition.get("parameters") or {"properties": {}})
        choices = self._choices(function.root, function)
        arguments = self._rule(*(self._members(choice, function, outermost=True) for choice in choices))
        call_id = f"{self._text(form.id_token)} /[a-zA-Z0-9]{{9}}/" if form.id_token else ""
        name = _literal(form.head[0] + definition["name"])
        return f"{name} {call_id} {self._text(form.head[1])} {arguments} {self._text(form.tail)}"

    def _choices(self, schema: Any, function: _Function) -> list[Subschema]:
        choices = choices_of(schema, function.root) if self._values_left >= 0 else [_ANY]
        self._values_left -= len(choices) - 1
        return choices

    def _members(self, choice: Subschema, function: _Function, *, outermost: bool = False) -> str:
        """What stands between an object's braces. Keys that it does not list need its leave."""
        required = dict.fromkeys((key for key in listed(choice, "required") if isinstance(key, str)), _ANY)
        schemas = {key: schema for key, schema in (required | properties_of(choice)).items() if schema is not False}
        if not self._spend(function, len(schemas)):
            schemas, choice = {}, _ANY
        free = "patternProperties" in choice or not (schemas or (outermost and "properties" in choice))
        others = choice.get("additionalProperties", free)

        bare = outermost and self._form.value_end is not None
        around = (outermost and self._form.key) or self._notation.key
        comma = _literal("" if bare else self._notation.comma)
        value = self._bare_value if bare else self._value
        members = [f"{self._key(key, around)} {value(schema, function)}" for key, schema in schemas.items()]
        needed = sum(key in required for key in schemas)  # they come first
        firsts, more = [self._in_any_order(members, needed, comma)] if members else [], ""
        if others is not False:
            other = self._rule(f"{self._other_key(list(schemas), around)} {value(others, function)}")
            firsts, more = firsts if needed else [*firsts, other], f" ({comma} {other})*"
        return self._rule(*(first + more for first in firsts), *([] if needed else ['""']))

    def _in_any_order(self, members: Sequence[str], needed: int, comma: str) -> str:
        """One or more, each at most once, and the first `needed` without fail."""
        if len(members) > _MOST_IN_ANY_ORDER:
            optional = self._rule(*members[needed:]) if members[needed:] else None
            first = f" {comma} ".join(members[:needed]) or optional
            return self._rule(f"{first} ({comma} {optional})*" if optional else str(first))
        if len(members) == 1:
            return self._rule(*members)
        rest = f"rest{len(self._lines)}"  # its parameter has a bit for each member that has been written
        ways = [f"{comma} {member} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(members)]
        end = f'"" %if is_ones([0:{needed}])' if needed else '""'
        self._lines.append(f"{rest}::_ : {' | '.join([*ways, end])}")
        return self._rule(*(f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(members)))

    def _key(self, key: str, around: tuple[str, str] | None) -> str:
        if around:
            return _literal(key.join(around))
        return self._terminal(" | ".join(_literal(f"{spelling}: ") for spelling in self._quoted(key)))

    def _other_key(self, known: Sequence[str], around: tuple[str, str] | None) -> str:
        name = _BARE_KEY if around else _PYTHON_STRING if self._notation.python_strings else _JSON_STRING
        before, after = map(_literal, around or ("", ": "))
        but = f" & ~({' | '.join(self._key(key, around) for key in known)})" if known else ""
        return self._terminal(f"({before} {name} {after}){but}")

    def _value(self, schema: Any, function: _Function) -> str:
        if not (isinstance(schema, dict) and schema):
            schema = _ANY
        if id(schema) not in self._values:
            self._values[id(schema)] = f"value{len(self._values)}", schema
            self._unwritten.append((self._values[id(schema)][0], schema, function))
        return self._values[id(schema)][0]

    def _bodies(self, choice: Subschema, function: _Function) -> list[str]:
        if constants := constants_of(choice):
            texts = [value for value in constants if isinstance(value, str)]
            others = [self._constant(value) for value in constants if not isinstance(value, str)]
            return [self._one_of(texts), *others] if texts else others
        return [self._of_kind(choice, kind, function) for kind in kinds_of(choice)]

    def _of_kind(self, choice: Subschema, kind: str, function: _Function) -> str:
        limits = _ANY if self._loose else choice
        match kind:
            case "string" if self._notation.quote:
                quote, limited = self._text(self._notation.quote), leaves.bare_string(limits)
                return f"{quote} {self._terminal(limited or _ANY_TEXT)} {quote}"
            case "string":
                free = _PYTHON_STRING if self._notation.python_strings else _JSON_STRING
                return self._rule(leaves.json_string(limits) or free)
            case "number" | "integer":
                return self._rule(leaves.number(limits, kind) or _NUMBERS[kind])
            case "boolean":
                return self._rule(self._constant(True), self._constant(False))
            case "null":
                return self._constant(None)
            case "array":
                return f'"[" {self._items(choice, function)} "]"'
        return f'"{{" {self._members(choice, function)} "}}"'

    def _items(self, choice: Subschema, function: _Function) -> str:
        comma, fixed = _literal(self._notation.comma), listed(choice, "prefixItems") or listed(choice, "items")
        if not self._spend(function, len(fixed) or 1):
            fixed, choice = [], _ANY
        if fixed:
            return f" {comma} ".join(self._value(schema, function) for schema in fixed)
        least, most = count_of(choice, "minItems", _MOST_ITEMS) or 0, count_of(choice, "maxItems", _MOST_ITEMS)
        if most == 0:
            return '""'
        item, limit = self._value(choice.get("items"), function), "" if most is None else max(most, least) - 1
        items = item if limit == 0 else f"{item} ({comma} {item}){{{max(least - 1, 0)},{limit}}}"
        return items if least else f"({items})?"

    def _bare_value(self, schema: Any, function: _Function) -> str:
        """An argument and the text that ends it, which a string therefore cannot hold."""
        end = self._form.value_end or ""
        tag = end.lstrip("\n").replace("/", r"\/")
        unended = rf"~/(?s:(.*\n)?{tag}.*)/"
        bodies = []
        for choice in self._choices(schema, function):
            constants, kinds = constants_of(choice), kinds_of(choice)
            if texts := [value for value in constants if isinstance(value, str) and end not in value]:
                bodies.append(self._terminal(" | ".join(_literal(text + end) for text in texts)))
            others = [self._constant(value) for value in constants if not isinstance(value, str)]
            if not (texts or others):
                limited = None if self._loose or "string" not in kinds else leaves.bare_string(choice)
                if "string" in kinds and not limited:  # it spells every other kind
                    return self._terminal(f"({_ANY_TEXT} & {unended}) {_literal(end)} | /{tag}/")
                if limited:
                    bodies.append(self._terminal(f"({limited} & {unended}) {_literal(end)}"))
                others = [self._of_kind(choice, kind, function) for kind in kinds if kind != "string"]
            bodies += [f"{other} {_literal(end)}" for other in others]
        return self._rule(*bodies)

    def _constant(self, value: Any) -> str:
        comma = f" {_literal(self._notation.comma)} "
        if isinstance(value, str):
            return self._one_of([value])
        if isinstance(value, list):
            return f'"[" {comma.join(map(self._constant, value))} "]"'
        if isinstance(value, dict):
            members = (f"{self._key(key, self._notation.key)} {self._constant(item)}" for key, item in value.items())
            return f'"{{" {comma.join(members)} "}}"'
        spellings = dict.fromkeys([json.dumps(value), *[str(value)] * self._notation.python_words])
        return self._terminal(" | ".join(map(_literal, spellings)))

    def _one_of(self, texts: Sequence[str]) -> str:
        if self._notation.quote:
            quote = self._text(self._notation.quote)
            return f"{quote} {self._terminal(' | '.join(map(_literal, texts)))} {quote}"
        return self._terminal(" | ".join(_literal(spelling) for text in texts for spelling in self._quoted(text)))

    def _quoted(self, text: str) -> list[str]:
        spelling = json.dumps(text, ensure_ascii=False)
        single = self._notation.python_strings and "'" not in text and "\\" not in spelling
        return [spelling, f"'{text}'"] if single else [spelling]

    def _spend(self, function: _Function, values: int) -> bool:
        """On an object or an array of so many values."""
        if enough := function.containers_left > 0 and values <= min(function.values_left, self._values_left):
            function.containers_left -= 1
            function.values_left -= values
            self._values_left -= values
        return enough

    def _text(self, text: str) -> str:
        """One of the format's own texts, in which its tokens count."""
        parts = re.split(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})", text)
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else _literal(part) for part in parts if part
        )

    def _rule(self, *bodies: str) -> str:
        return self._define("rule", " | ".join(dict.fromkeys(bodies)))

    def _terminal(self, body: str) -> str:
        return self._define("TEXT", body)

    def _define(self, prefix: str, body: str) -> str:
        if (key := prefix + body) not in self._names:
            self._names[key] = f"{prefix}{len(self._lines)}"
            self._lines.append(f"{self._names[key]}: {body}")
        return self._names[key]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
