"""The one request behind every protocol."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from visum.api.model import Model
from visum.api.prompting import without_markers
from visum.engine.messages import Message
from visum.engine.options import Options
from visum.engine.results import ToolCall
from visum.server.errors import Refusal
from visum.server.pictures import Attachment, Attachments
from visum.server.requests import Generation

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Turn:
    """A `Message` whose pictures are still files."""

    role: Role
    parts: Sequence[str | Attachment] = ()
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    name: str = ""

    def __post_init__(self) -> None:
        for part in self.parts if self.role in ("system", "assistant") else ():
            if isinstance(part, Attachment):
                cause = f"{part.param} is a {'video' if part.video else 'picture'} with the role {self.role}"
                raise Refusal(400, f"{cause}. Move it to a user message.", part.param)


@dataclass(frozen=True, kw_only=True)
class Question:
    generation: Generation  # the model's name, and the options that every protocol has
    prompts: Sequence[Sequence[Turn]]  # only Completions has more than one
    attachments: Attachments = field(default_factory=Attachments)
    options: Mapping[str, Options] = field(default_factory=dict)  # further ones, by the field that an error blames
    raw: bool = False
    stream: bool = False
    n: int = 1  # answers to each prompt
    keep_seconds: float | None = None  # how long the model may be idle afterwards

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    @property
    def continues(self) -> bool:
        """Whether the answer goes on from the text of a raw prompt or of a last assistant turn."""
        return self.raw or any(turn.role == "assistant" and any(turn.parts) for turn in self.prompts[0][-1:])

    def messages(self, model: Model, choice: int = 0) -> list[Message]:
        """Inside `attachments.decoded`."""
        turns = self.prompts[choice // self.n]
        return [self._message(model, turn, index == len(turns)) for index, turn in enumerate(turns, 1)]

    def _message(self, model: Model, turn: Turn, last: bool) -> Message:
        parts = _with_texts_joined(turn.parts)
        if self.raw:
            parts = [without_markers(model, part) if isinstance(part, str) else part for part in parts]
        if turn.role == "assistant" and not last:  # spelt as the model wrote it, so that the prefix cache knows it
            return model.as_message("".join(map(str, parts)), turn.reasoning, turn.tool_calls)
        content = [item for part in parts for item in ([part] if isinstance(part, str) else part.content_parts())]
        return Message(turn.role, content, turn.reasoning, tuple(turn.tool_calls), turn.tool_call_id, turn.name)


def _with_texts_joined(parts: Iterable[str | Attachment]) -> list[str | Attachment]:
    joined: list[str | Attachment] = []
    for is_text, stretch in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        same = list(stretch)
        joined += ["\n".join(map(str, same))] if is_text else same
    return joined


def merged(turns: Iterable[Turn]) -> list[Turn]:
    """For protocols in which neighbours of one role are one turn. Each tool result stays a turn of its own."""
    whole: list[Turn] = []
    for role, stretch in groupby(turns, lambda turn: turn.role):
        if role == "tool":
            whole += stretch
            continue
        same = list(stretch)
        parts, calls = [p for turn in same for p in turn.parts], [c for turn in same for c in turn.tool_calls]
        whole.append(Turn(role, parts, "\n".join(turn.reasoning for turn in same if turn.reasoning), calls))
    return whole
