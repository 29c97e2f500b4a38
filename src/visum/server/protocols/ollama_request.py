"""What a client of Ollama's `/api/chat` and `/api/generate` sends."""

import math
import re
from abc import abstractmethod
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from visum.server.errors import Refusal
from visum.server.pictures import Attachment, Attachments
from visum.server.protocols.chat_messages import ChatMessage, read_turns
from visum.server.protocols.openai_tools import ToolChoice, tool_options
from visum.server.question import Question, Turn, merged
from visum.server.requests import MOST_MESSAGES, Generation
from visum.server.validation import Many, NoSuffix, invalid, refused

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = re.compile(rf"([0-9]{{1,20}}(?:\.[0-9]{{0,20}})?)({'|'.join(_UNIT_SECONDS)}|\Z)")
_DURATION = re.compile(rf"[-+]?(?:{_AMOUNT.pattern}){{1,8}}")
_PICTURE_TAG = re.compile(r"\[img-([0-9]{1,4})\]")


def _as_seconds(given: Any) -> Any:
    """A number, or a duration as Go writes it."""
    if not isinstance(given, str):
        return given
    if not _DURATION.fullmatch(given := given.strip()):
        raise invalid('it must be a number of seconds, or a duration such as "10m" or "1h30m"')
    seconds = sum(float(amount) * _UNIT_SECONDS[unit or "s"] for amount, unit in _AMOUNT.findall(given))
    return -seconds if given.startswith("-") else seconds


def _as_schema(given: Any) -> Any:
    if not isinstance(given, dict | None) and given not in ("", "json"):
        raise invalid('it must be "json" or a JSON schema')
    return {"type": "object"} if given == "json" else given or None


class OllamaRequest(Generation):
    options: dict[str, Any] | None = Field(None, description="Any of the other fields, such as temperature")
    num_predict: int | None = Field(None, description="A negative number is no limit")
    system: str | None = None
    stream: bool | None = None
    format: Annotated[dict[str, Any] | None, BeforeValidator(_as_schema, str | dict[str, Any] | None)] = None
    keep_alive: Annotated[float | None, BeforeValidator(_as_seconds, float | str | None)] = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        options = given["options"] if isinstance(given.get("options"), dict) else {}
        # Ollama reads 40.0 as a whole number.
        fields = {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in options.items()}
        fields |= {name: value for name, value in given.items() if value is not None}
        if fields.get("think") in ("minimal", "low", "medium", "high", "xhigh", "max"):
            fields["reasoning_effort"] = fields.pop("think")
        return fields

    @property
    def keep_seconds(self) -> float | None:
        return math.inf if self.keep_alive is not None and self.keep_alive < 0 else self.keep_alive

    @abstractmethod
    def question(self) -> Question | None:
        """None if the request only loads or unloads the model."""

    def _asking(self, turns: list[Turn], attachments: Attachments, raw: bool, **options: Any) -> Question:
        if self.system and not raw and turns[0].role != "system":
            turns.insert(0, Turn("system", [self.system]))
        limit = {} if self.num_predict is None else {"n_predict": self.num_predict}
        options |= {"format": {"schema": self.format}, "top_logprobs": {"top_logprobs": self.top_logprobs}}
        return Question(
            generation=self.model_copy(update=limit),
            prompts=[merged(turns)],
            attachments=attachments,
            options=options,
            raw=raw,
            stream=self.stream is not False,
            keep_seconds=self.keep_seconds,
        )


class OllamaChatRequest(OllamaRequest):
    messages: Many[ChatMessage] = Field([], max_length=MOST_MESSAGES)
    prompt: Annotated[None, refused("this route takes messages. Use /api/generate")] = None
    tools: Many[dict[str, Any]] | None = None
    tool_choice: ToolChoice = Field(None, description="As in Chat Completions. Ollama has no such field")

    def question(self) -> Question | None:
        if not self.messages:
            return None
        for tool in self.tools or ():
            _split_types(tool)
        attachments, options = Attachments(), tool_options(self.tools, self.tool_choice, None)
        return self._asking(read_turns(self.messages, attachments), attachments, raw=False, **options)


def _split_types(tool: dict[str, Any]) -> None:
    """For a Python function's `int | str`, the official client writes the type "integer, string"."""
    match tool:
        case {"function": {"parameters": {"properties": dict(properties)}}}:
            for schema in properties.values():
                if isinstance(schema, dict) and isinstance(types := schema.get("type"), str) and ", " in types:
                    schema["type"] = types.split(", ")


class OllamaGenerateRequest(OllamaRequest):
    prompt: str = ""
    images: Many[str] = Field([])
    raw: bool = Field(False, description="No chat template runs, control tokens count, and [img-N] places a picture")
    messages: Annotated[None, refused("this route takes a prompt. Use /api/chat")] = None
    suffix: NoSuffix = None
    template: Annotated[None, refused("visum runs no Go templates. Write the whole prompt, and set raw")] = None
    context: Annotated[None, refused("visum does not take a history as token ids. Use /api/chat")] = None

    def question(self) -> Question | None:
        if not (self.prompt or self.images):
            return None
        attachments = Attachments()
        pictures = [attachments.add_image(url, f"images[{index}]") for index, url in enumerate(self.images)]
        parts: list[str | Attachment] = [*pictures, self.prompt]
        if self.raw and pictures:
            parts = _placed(self.prompt, pictures)
        return self._asking([Turn("user", parts)], attachments, self.raw)


def _placed(prompt: str, pictures: list[Attachment]) -> list[str | Attachment]:
    """Pictures that the prompt does not place go before it."""
    first, *rest = _PICTURE_TAG.split(prompt)
    numbers = list(map(int, rest[::2]))
    if numbers and (max(numbers) >= len(pictures) or len(set(numbers)) < len(numbers)):
        tags = f"[img-0] to [img-{len(pictures) - 1}]"
        raise Refusal(400, f"the prompt places a picture twice, or one that was not sent. Write {tags} once.", "prompt")
    parts: list[str | Attachment] = [picture for number, picture in enumerate(pictures) if number not in numbers]
    parts.append(first)
    for number, text in zip(numbers, rest[1::2], strict=True):
        parts += pictures[number], text
    return parts
