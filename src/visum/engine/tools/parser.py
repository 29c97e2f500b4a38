"""Reads the calls that the grammar of their format has let a model write."""

import codecs
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from visum.engine.results import ToolCall
from visum.engine.tools.options import NAME
from visum.engine.tools.subschemas import (
    Subschema,
    choices_of,
    constants_of,
    every_key,
    kind_of,
    kinds_of,
    properties_of,
)
from visum.text.call_formats import CallFormat

_SURROGATES = 0xD800  # no decoded text has one, so they can stand for the format's tokens
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SCALAR = re.compile(rf"{'|'.join(_WORDS)}|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{{1,2}})?")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_ESCAPE = re.compile(r"""\\(u[0-9a-fA-F]{4}|["'\\/bfnrt])""")


class CallParser:
    def __init__(self, form: CallFormat, functions: Sequence[Mapping[str, Any]]) -> None:
        self._form = form
        self._schemas = {function["name"]: function.get("parameters") or {} for function in functions}
        self._stand_ins = {token: chr(_SURROGATES + index) for index, token in enumerate(form.tokens)}
        before, after, id_token = (re.escape(self._marked(text or "")) for text in (*form.head, form.id_token))
        call_id = f"{id_token}(\\w+)" if id_token else "()"
        self._head = re.compile(f"{before}({NAME.pattern}){call_id}{after}")
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._unread: list[str] = []

    def push(self, data: bytes) -> None:
        self._unread.append(self._utf8.decode(data))

    def push_token(self, token: str) -> None:
        """One of the format's own."""
        self._unread.append(self._stand_ins[token])

    def take(self) -> list[ToolCall]:
        """The calls that have become whole since the last time."""
        text, done, calls = "".join(self._unread), 0, []
        with suppress(ValueError, RecursionError):  # the text ends inside a call
            while head := self._head.search(text, done):
                quote = self._marked(self._form.notation.quote or "")
                reader = _Reader(self._form, self._schemas[head[1]], quote, text, head.end())
                calls.append(ToolCall(head[1], reader.arguments(), head[2]))
                done = reader.position
        self._unread = [text[done:]]
        return calls

    def _marked(self, text: str) -> str:
        for token, stand_in in self._stand_ins.items():
            text = text.replace(token, stand_in)
        return text


class _Reader:
    """Raises ValueError where the text is not what must come."""

    def __init__(self, form: CallFormat, schema: Subschema, quote: str, text: str, position: int = 0) -> None:
        self._form, self._schema, self._quote = form, schema, quote
        self._text, self.position = text, position
        self._keys: dict[tuple[str, str], re.Pattern[str]] = {}

    def arguments(self) -> dict[str, Any]:
        form, around = self._form, self._form.key or self._form.notation.key
        if form.value_end is None:
            return dict(self._sequence(partial(self._member, around), form.notation.comma, form.tail))
        return dict(self._sequence(self._bare_member, "", form.tail))

    def _sequence(self, read: Callable[[], Any], comma: str, end: str) -> list[Any]:
        items: list[Any] = []
        while not self._skip(end):
            if items and not self._skip(comma):
                raise ValueError
            items.append(read())
        return items

    def _member(self, around: tuple[str, str] | None) -> tuple[str, Any]:
        return self._key(around), self._value()

    def _key(self, around: tuple[str, str] | None) -> str:
        if around is None:
            key = self._string()
            if not self._skip(": "):
                raise ValueError
            return key
        if around not in self._keys:
            odd = sorted({key for key in every_key(self._schema) if around[1] in key}, key=len, reverse=True)
            before, after = map(re.escape, around)
            self._keys[around] = re.compile(f"{before}({'|'.join([*map(re.escape, odd), '.*?'])}){after}", re.DOTALL)
        return self._match(self._keys[around])[1]

    def _value(self) -> Any:
        notation = self._form.notation
        if self._skip("{"):
            return dict(self._sequence(partial(self._member, notation.key), notation.comma, "}"))
        if self._skip("["):
            return self._sequence(self._value, notation.comma, "]")
        if self._quote and self._skip(self._quote):
            return self._until(self._quote)
        if self._text.startswith(('"', "'"), self.position):
            return self._string()
        word = self._match(_SCALAR)[0]
        return _WORDS[word] if word in _WORDS else json.loads(word)

    def _string(self) -> str:
        text = _ESCAPE.sub(lambda m: "'" if m[1] == "'" else json.loads(f'"{m[0]}"'), self._match(_STRING)[0][1:-1])
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins the halves of a pair

    def _bare_member(self) -> tuple[str, Any]:
        """Only the schema says whether 12 is a number or a string."""
        key, end, root = self._key(self._form.key), self._form.value_end or "", self._schema
        text = "" if self._skip(end.lstrip("\n")) else self._until(end)
        objects = choices_of(root, root)
        schemas = [properties_of(one)[key] for one in objects if key in properties_of(one)]
        schemas = schemas or [one.get("additionalProperties") for one in objects]
        choices = [choice for schema in schemas for choice in choices_of(schema, root)]
        if any(text in constants_of(choice) for choice in choices):
            return key, text
        with suppress(ValueError, RecursionError):
            reader = _Reader(self._form, root, self._quote, text)
            value = reader._value()
            if reader.position == len(text) and not isinstance(value, str) and any(_is(value, c) for c in choices):
                return key, value
        return key, text

    def _until(self, end: str) -> str:
        start, found = self.position, self._text.index(end, self.position)
        self.position = found + len(end)
        return self._text[start:found]

    def _skip(self, text: str) -> bool:
        if found := self._text.startswith(text, self.position):
            self.position += len(text)
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := pattern.match(self._text, self.position)):
            raise ValueError
        self.position = match.end()
        return match


def _is(value: Any, choice: Subschema) -> bool:
    if constants := constants_of(choice):
        return value in constants
    kinds = kinds_of(choice)
    return kind_of(value) in kinds or (kind_of(value) == "integer" and "number" in kinds)
