"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "loop"]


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


@dataclass(frozen=True)
class Choice:
    best: str
    probabilities: dict[str, float]  # by label, in the order given. They sum to 1
    coverage: float  # the model's probability that its answer begins with any of the labels
    prompt_ids: list[int] = field(repr=False)
    image_tokens: int = field(repr=False)
    cached_tokens: int = field(repr=False)
    timings: dict[str, float] = field(repr=False)
