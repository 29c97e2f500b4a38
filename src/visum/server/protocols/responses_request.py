"""What a client of OpenAI's Responses sends. The server stores nothing, so each request brings the whole history."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from visum.engine.results import ToolCall
from visum.server.pictures import Attachment, Attachments
from visum.server.protocols.chat_request import ResponseFormat
from visum.server.protocols.openai_tools import ToolChoice, tool_options
from visum.server.question import Question, Turn, merged
from visum.server.requests import MOST_MESSAGES, Detail, File, Generation
from visum.server.validation import Arguments, ByType, Many, Strict, invalid, parts_from, refused

STATELESS = "visum stores no responses. Send the whole conversation as the input, with each earlier output's items"
NoState: TypeAlias = Annotated[None, refused(STATELESS)]
NoFileId: TypeAlias = Annotated[None, refused("visum stores no files. Send the content itself")]


class InputText(Strict):
    type: Literal["input_text", "output_text", "text"]
    text: str

    def read(self, attachments: Attachments, param: str) -> str:
        return self.text


class InputImage(Strict):
    type: Literal["input_image"]
    file_id: NoFileId = None
    image_url: str
    detail: Detail = None

    def read(self, attachments: Attachments, param: str) -> Attachment:
        return attachments.add_image(self.image_url, param, self.detail)


class InputFile(Strict):
    type: Literal["input_file"]
    file_id: NoFileId = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None
    detail: Detail = None
    pages: str | None = Field(None, max_length=1000, examples=["1-3,7"])
    dpi: float | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.file_data) == bool(self.file_url):
            raise invalid("it needs either file_data or file_url. Give one")
        return self

    def read(self, attachments: Attachments, param: str) -> Attachment:
        details = self.model_dump(include={"filename", "detail", "pages", "dpi"})
        return attachments.add_file(File(file_data=self.file_data or self.file_url or "", **details), param)


Part: TypeAlias = InputText | InputImage | InputFile
Content: TypeAlias = Annotated[Many[ByType[Part]], parts_from("input_text", str | list[Part] | None)]


def _read(parts: Sequence[Part], attachments: Attachments, param: str) -> list[str | Attachment]:
    return [part.read(attachments, f"{param}[{index}]") for index, part in enumerate(parts)]


class MessageItem(Strict):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def turn(self, attachments: Attachments, param: str) -> Turn:
        parts = _read(self.content, attachments, f"{param}.content")
        return Turn("system" if self.role == "developer" else self.role, parts)


class ReasoningText(Strict):
    text: str


class ReasoningItem(Strict):
    type: Literal["reasoning"]
    content: Many[ReasoningText] | None = None
    summary: Many[ReasoningText] | None = None

    def turn(self, attachments: Attachments, param: str) -> Turn:
        return Turn("assistant", reasoning="\n".join(part.text for part in self.content or self.summary or ()))


class CallItem(Strict):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments
    parsed_arguments: Any = Field(None, exclude=True, description="What the official client adds to them")

    def turn(self, attachments: Attachments, param: str) -> Turn:
        return Turn("assistant", tool_calls=[ToolCall(self.name, self.arguments, self.call_id)])


class CallOutputItem(Strict):
    type: Literal["function_call_output"]
    call_id: str
    output: Content

    def turn(self, attachments: Attachments, param: str) -> Turn:
        return Turn("tool", _read(self.output, attachments, f"{param}.output"), tool_call_id=self.call_id)


Item: TypeAlias = MessageItem | ReasoningItem | CallItem | CallOutputItem


def _as_items(given: Any) -> Any:
    """A string is a user's message, and a message need not state its type."""
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    if not isinstance(given, list):
        raise invalid("it must be a string or a list of items")
    for index, item in enumerate(given):
        if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
            raise invalid(STATELESS, index)
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in given]


class TextConfig(Strict):
    format: ResponseFormat | None = None


class ResponsesRequest(Generation):
    previous_response_id: NoState = None
    conversation: NoState = None
    background: Annotated[None, refused("visum stores no responses, so none could be fetched. Use stream")] = None
    prompt: Annotated[None, refused("visum stores no prompts. Send it as the instructions and the input")] = None
    input: Annotated[Many[ByType[Item]], BeforeValidator(_as_items, str | list[Item])] = Field(
        min_length=1, max_length=MOST_MESSAGES
    )
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    stream: bool | None = None
    tools: Many[dict[str, Any]] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    include: Many[str] | None = None
    top_logprobs: int | None = None
    metadata: dict[str, Any] | None = None

    def question(self) -> Question:
        attachments = Attachments()
        turns = [Turn("system", [self.instructions])] if self.instructions else []
        turns += (item.turn(attachments, f"input[{index}]") for index, item in enumerate(self.input))
        options = tool_options(self.tools, self.tool_choice, self.parallel_tool_calls)
        options |= {
            "text.format": self.text.format.options() if self.text and self.text.format else {},
            "top_logprobs": {"top_logprobs": self.top_logprobs},
        }
        limit = {} if self.max_output_tokens is None else {"max_completion_tokens": self.max_output_tokens}
        return Question(
            generation=self.model_copy(update=limit),
            prompts=[merged(turns)],
            attachments=attachments,
            options=options,
            stream=bool(self.stream),
        )
