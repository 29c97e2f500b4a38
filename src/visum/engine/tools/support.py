"""What a chat template does with tools, found by trying it."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from visum.errors import ModelError, RequestError
from visum.families.base import Family
from visum.text.call_formats import CallFormat
from visum.text.template import ChatTemplate

_OFFERED, _CALLED, _RESULT, _ID = "offered_probe", "called_probe", "result probe", "probe0001"
_PARAMETERS = {"type": "object", "properties": {}}
_TOOLS = [{"type": "function", "function": {"name": _OFFERED, "description": "", "parameters": _PARAMETERS}}]
_CALLS = [{"type": "function", "id": _ID, "function": {"name": _CALLED, "arguments": {}}}]


@dataclass(frozen=True)
class ToolSupport:
    form: CallFormat
    writes_calls: bool
    places_pictures: bool  # that are parts of a result
    takes_question: bool  # directly after a result


_known: WeakKeyDictionary[ChatTemplate, ToolSupport | None] = WeakKeyDictionary()


def tool_support(family: Family, template: ChatTemplate) -> ToolSupport | None:
    """None unless the template shows definitions and results, and the model has one of its family's formats."""
    if template not in _known:
        _known[template] = _probe(family, template) if family.call_formats and "tools" in template.source else None
    return _known[template]


def _probe(family: Family, template: ChatTemplate) -> ToolSupport | None:
    question = {"role": "user", "content": [{"type": "text", "text": "?"}] if template.takes_parts else "?"}

    def rendered(result: Any, *later: dict[str, Any]) -> str:
        call = {"role": "assistant", "content": "", "tool_calls": _CALLS}
        reply = {"role": "tool", "content": result, "tool_call_id": _ID, "name": _OFFERED[:3]}
        try:
            return template.render([question, call, reply, *later], bos_token="", eos_token="", tools=_TOOLS)
        except (ModelError, RequestError):
            return ""

    text = rendered(_RESULT)
    if _OFFERED not in text or _RESULT not in text:
        return None
    for form in family.call_formats:
        call_id = form.id_token + _ID if form.id_token else ""
        spelt = f"{form.opening}{form.head[0]}{_CALLED}{call_id}{form.head[1]}" in text
        in_vocabulary = all(family.tokenizer.id_of(token) in family.tokenizer.added for token in form.tokens)
        if in_vocabulary and (spelt or (form.in_text and _CALLED not in text)):
            with_picture = rendered([{"type": "image"}, {"type": "text", "text": _RESULT}])
            places_pictures = family.image_marker in with_picture and _RESULT in with_picture
            return ToolSupport(form, spelt, places_pictures, bool(rendered(_RESULT, question)))
    return None
