"""A message on its way to the chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from visum.engine.results import ToolCall
from visum.text.parts import Part


@dataclass(frozen=True)
class Turn:
    role: str
    parts: list[Part]
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    name: str = ""

    # How the template must be given it. Unlike the above, the texts in these are already escaped.
    as_string: bool = False  # though it takes other turns as parts
    prefix: str = ""  # of that string
    fields: Mapping[str, Any] = field(default_factory=dict)  # beside the role and the content
