"""What a request gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from visum.engine.parsing import parse

FinishReason = Literal["stop", "length", "loop"]
_SHOWN_CHARACTERS = 500
_CUT_SHORT = {
    "length": "it was cut off at its token limit. Raise max_tokens or the context, or bound the schema's lengths",
    "loop": "it fell into a loop and was ended. Bound the schema's strings and lists",
}


@dataclass(frozen=True)
class Token:
    id: int
    bytes: bytes
    logprob: float  # before any sampling setting


@dataclass(frozen=True)
class ToolCall:
    """A function that the model wants run. Its result goes back in a `tool` turn."""

    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Piece:
    """One generated token, and the text that can be shown now: none while a character or stop string is open."""

    text: str
    token: Token
    alternatives: tuple[Token, ...] = ()  # the `top_logprobs` likeliest tokens
    reasoning: str = ""  # the same, of what a model thinks before it answers
    tool_calls: tuple[ToolCall, ...] = ()  # those that this token completed

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: FinishReason
    prompt_ids: list[int]  # with one placeholder id for every image row
    image_tokens: int
    cached_tokens: int  # prompt positions that were not computed again
    output_ids: list[int]  # with the end token, if it was reached
    logprobs: list[float]
    forward_passes: int  # the whole prefill counts as one
    backend: dict[str, str]  # what ran each stage
    timings: dict[str, float]  # in milliseconds
    reasoning: str = ""  # what the model thought first. `output_ids` and `logprobs` cover it too
    draft_tokens: dict[str, int] = field(default_factory=dict)  # guesses that a pass checked, by drafter
    accepted_tokens: dict[str, int] = field(default_factory=dict)  # those of them that were right
    tool_calls: tuple[ToolCall, ...] = ()  # their text is no part of `text`
    stop_string: str | None = None  # the one that ended the answer
    confidence: dict[str, float] = field(default_factory=dict)  # of each value that a schema asked for, by its path
    _schema: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        shown = {"text": _shortened(self.text), "reasoning": _shortened(self.reasoning), "tool_calls": self.tool_calls}
        fields = "".join(f"{name}={value!r}, " for name, value in shown.items() if value or name == "text")
        tokens = f"{len(self.prompt_ids)} tokens in, {len(self.output_ids)} out"
        return f"<Answer {fields}finish_reason={self.finish_reason!r}, {tokens}>"

    @cached_property
    def parsed(self) -> Any:
        """The instance of a Pydantic class that was the schema, or the JSON value. None without a schema.

        It raises a RequestError that says why, if the answer was cut short or fails the class's validation.
        """
        if self._schema is None or (self.tool_calls and not self.text.strip()):
            return None
        cut_short = _CUT_SHORT.get(self.finish_reason)
        if self.stop_string is not None:
            cut_short = f"the stop string {self.stop_string!r} ended it. Leave that out"
        return parse(self._schema, self.text, cut_short)


@dataclass(frozen=True)
class Choice:
    best: str
    probabilities: dict[str, float]  # by label, in the order given. They sum to 1
    coverage: float  # the model's probability that its answer begins with any of the labels
    prompt_ids: list[int] = field(repr=False)
    image_tokens: int = field(repr=False)
    cached_tokens: int = field(repr=False)
    timings: dict[str, float] = field(repr=False)


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
