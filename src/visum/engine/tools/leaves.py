"""Lark for the strings and numbers that a schema limits. A limit that llguidance cannot compile is left out."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache

from llguidance import LLMatcher

from visum.engine.tools.subschemas import Subschema, count_of

_LONGEST = 10_000  # characters of a limit on a string's length, and of a pattern
_LARGEST = 10**18
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])?"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}
_FORMATS["uuid"] = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n", "\r": r"\r"}  # as JSON Schema means them


def number(choice: Subschema, kind: str) -> str | None:
    """A rule's body, or None for any number of that kind."""
    limits = {key: choice[key] for key in (*_BOUNDS, "multipleOf") if type(choice.get(key)) in (int, float)}
    finite = {"type": kind, "minimum": -_LARGEST, "maximum": _LARGEST}
    bounds = {key: value for key, value in limits.items() if key in _BOUNDS and abs(value) < _LARGEST}
    tried = [bounds | {"multipleOf": limits["multipleOf"]}] if "multipleOf" in limits else []
    return next(filter(_compiles, (_json(finite | kept) for kept in (*tried, bounds) if kept)), None)


def json_string(choice: Subschema) -> str | None:
    """A rule's body, or None for any string."""
    return next(filter(_compiles, (_json({"type": "string"} | limits) for limits in _string_limits(choice))), None)


def bare_string(choice: Subschema) -> str | None:
    """A terminal's body for a string with no quotes or escapes, or None for any."""
    return next(filter(_compiles, map(_regexes, _string_limits(choice))), None)


def _string_limits(choice: Subschema) -> Iterator[Subschema]:
    """All of them, and then fewer."""
    lengths = {key: count for key in ("minLength", "maxLength") if (count := count_of(choice, key, _LONGEST))}
    pattern, form = choice.get("pattern"), _FORMATS.get(str(choice.get("format")))
    if isinstance(pattern, str) and len(pattern) <= _LONGEST:
        yield lengths | {"pattern": pattern}
    if form:
        yield lengths | {"pattern": f"^{form}$"}
    if lengths:
        yield lengths


def _regexes(limits: Subschema) -> str:
    length = f"/(?s:.{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}})/"
    if not (pattern := limits.get("pattern")):
        return length
    parts = re.findall(r"\\.|.", pattern, re.DOTALL)
    starts, ends = parts[0] == "^", parts[-1] == "$"
    inner = "".join(_ASCII.get(part, part) for part in parts[starts : len(parts) - ends])
    return f"{length} & /{'' if starts else '(?s:.*)'}(?:{inner}){'' if ends else '(?s:.*)'}/"


def _json(schema: Subschema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"


@lru_cache(maxsize=1024)
def _compiles(body: str) -> bool:
    source = f"start: {body}" if body.startswith("%") else f"start: TEXT\nTEXT: {body}"
    return not LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(source))[0]
