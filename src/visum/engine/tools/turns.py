"""Functions, calls and results in a prompt: as the template has them, or else as plain turns."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from visum.engine.options import Options
from visum.engine.results import ToolCall
from visum.engine.template_arguments import escape_arguments
from visum.engine.tools.options import callable_functions, must_call
from visum.engine.tools.support import ToolSupport, tool_support
from visum.engine.turn import Turn
from visum.families.base import Family
from visum.text.call_formats import CallFormat
from visum.text.markers import GUARD, SPELT_GUARD
from visum.text.parts import Part, Text
from visum.text.template import ChatTemplate


class ToolPrompt:
    """The turns for a template, its variable `tools`, and the further `markers` that no text may spell."""

    def __init__(self, family: Family, template: ChatTemplate, turns: Sequence[Turn], options: Options) -> None:
        self._family = family
        self.turns = list(turns)
        self.variables: dict[str, Any] = {}
        self.markers: tuple[str, ...] = ()
        support, functions = tool_support(family, template), callable_functions(options)
        has_history = any(turn.tool_calls or turn.role == "tool" for turn in turns)
        if not (has_history or must_call(options) or (support and functions)):
            return
        tokens = [token for form in family.call_formats for token in (*form.tokens, *form.prompt_tokens)]
        self.markers = (*tokens, SPELT_GUARD)
        self.turns = _paired(turns)
        if support:
            self.turns = [given for turn in _joined(self.turns, support) for given in self._native(turn, support)]
            self.variables = self._escaped({"tools": options["tools"]}) if functions else {}
            return
        self.turns = _joined(self.turns, None)
        if must_call(options):
            last = max(index for index, turn in enumerate(self.turns) if turn.role == "user")
            self.turns[last] = _extended(self.turns[last], [Text(_instruction(functions))])

    def _native(self, turn: Turn, support: ToolSupport) -> Iterator[Turn]:
        form = support.form
        if turn.role == "tool":
            has_parts = support.places_pictures and not all(isinstance(part, Text) for part in turn.parts)
            fields = {"tool_call_id": _fitting_id(turn.tool_call_id, form), "name": turn.name}
            yield replace(turn, as_string=not has_parts, fields=self._escaped(fields))
        elif not turn.tool_calls:
            yield turn
        elif support.writes_calls:
            if form.text_apart and turn.parts:
                yield Turn(turn.role, turn.parts, turn.reasoning)
                turn = replace(turn, parts=[], reasoning="")
            calls = [
                {"type": "function", "id": _fitting_id(call.id, form), "function": _as_json(call)}
                for call in turn.tool_calls
            ]
            yield replace(turn, as_string=True, fields=self._escaped({"tool_calls": calls}))
        else:
            calls_text = ", ".join(_as_python(**self._escaped(_as_json(call))) for call in turn.tool_calls)
            yield replace(turn, as_string=True, prefix=form.opening + calls_text + form.closing)

    def _escaped(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return escape_arguments(self._family, values, (*self.markers, *(self._family.reasoning_markers or ())))


def with_guards_restored(text: str) -> str:
    """A template that prints a list, or writes JSON in ASCII, spells the guards in its strings."""
    return text.replace(SPELT_GUARD, GUARD)


def _paired(turns: Sequence[Turn]) -> list[Turn]:
    """Every call has an id of its own, and every result its call's id and name. One that answers none has no id."""
    paired: list[Turn] = []
    waiting: list[tuple[ToolCall, str]] = []  # the calls that have no result yet, and their new ids
    for number, turn in enumerate(turns):
        if turn.role != "tool":
            ids = [call.id for call in turn.tool_calls]
            if not all(ids) or len(set(ids)) < len(ids):
                ids = [f"call_{number}_{index}" for index in range(len(ids))]
            waiting = list(zip(turn.tool_calls, ids, strict=True))
            paired.append(replace(turn, tool_calls=[replace(call, id=new) for call, new in waiting]))
        elif waiting:
            by_id = (entry for entry in waiting if entry[0].id == turn.tool_call_id != "")
            by_name = (entry for entry in waiting if entry[0].name == turn.name)
            call, new = entry = next(by_id, None) or next(by_name, waiting[0])
            waiting.remove(entry)
            paired.append(replace(turn, tool_call_id=new, name=call.name))
        else:
            paired.append(replace(turn, tool_call_id=""))
    return paired


def _joined(turns: Sequence[Turn], support: ToolSupport | None) -> list[Turn]:
    """What the template has no place for becomes text in a plain turn, which joins a neighbour of the same role."""
    joined: list[Turn] = []
    made_plain = False
    for given in turns:
        turn = given if support and (given.role != "tool" or given.tool_call_id) else _plain(given)
        roles = (joined[-1].role if joined else None, turn.role)
        is_refused = support and not support.takes_question and roles == ("tool", "user")
        if is_refused or (roles[0] == roles[1] and (made_plain or turn is not given)):
            joined[-1] = _extended(joined[-1], turn.parts)
        else:
            joined.append(turn)
        made_plain = turn is not given
    return joined


def _plain(turn: Turn) -> Turn:
    if turn.role == "tool":
        return _extended(Turn("user", [Text(f"Result of {turn.name or 'a function'}:")]), turn.parts, "\n")
    if not turn.tool_calls:
        return turn
    calls = "\n".join(json.dumps(_as_json(call), ensure_ascii=False) for call in turn.tool_calls)
    return _extended(Turn(turn.role, turn.parts, turn.reasoning), [Text(calls)], "\n")


def _extended(turn: Turn, more: Sequence[Part], separator: str = "\n\n") -> Turn:
    """Texts that meet become one, since a template may trim each, or take only the first."""
    parts: list[Part] = []
    for part in [*turn.parts, *[Text(separator)] * bool(turn.parts and more), *more]:
        if isinstance(part, Text) and parts and isinstance(last := parts[-1], Text):
            parts[-1] = Text(last.text + part.text)
        else:
            parts.append(part)
    return replace(turn, parts=parts)


def _instruction(functions: Sequence[Mapping[str, Any]]) -> str:
    from visum.engine.shown_schema import describe

    lines = [f"Answer with a call of {'this function' if len(functions) == 1 else 'one of these functions'}, in JSON."]
    for function in functions:
        lines.append(f"{function['name']}: {function.get('description', '')}".removesuffix(": "))
        lines.append(describe(function.get("parameters", {}), fields_only=True))
    return "\n".join(filter(None, lines))


def _as_json(call: ToolCall) -> dict[str, Any]:
    return {"name": call.name, "arguments": call.arguments}


def _as_python(name: str, arguments: Mapping[str, Any]) -> str:
    def spelt(value: Any) -> str:
        return str(value) if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False)

    return f"{name}({', '.join(f'{key}={spelt(value)}' for key, value in arguments.items())})"


def _fitting_id(call_id: str, form: CallFormat) -> str:
    if form.id_token is None or re.fullmatch("[a-zA-Z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
