"""What a client of Anthropic's Messages sends."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, field_validator, model_validator

from visum.engine.results import ToolCall
from visum.server.errors import Refusal
from visum.server.pictures import Attachment, Attachments
from visum.server.protocols.openai_tools import tool_options
from visum.server.question import Question, Turn, merged
from visum.server.requests import MOST_MESSAGES, File, Generation
from visum.server.validation import ByType, Many, Strict, invalid, parts_from, refused

Parts: TypeAlias = list[str | Attachment]


class Base64Source(Strict):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return self.data


class UrlSource(Strict):
    type: Literal["url"]
    url: str


class Citations(Strict):
    enabled: Annotated[None, refused("visum gives no citations. Turn them off")] = None


class TextBlock(Strict):
    type: Literal["text"]
    text: str

    def read(self, attachments: Attachments, param: str) -> Parts:
        return [self.text]


Texts: TypeAlias = Annotated[Many[ByType[TextBlock]], parts_from("text", str | list[TextBlock] | None)]


class ImageBlock(Strict):
    type: Literal["image"]
    source: ByType[Base64Source | UrlSource]

    def read(self, attachments: Attachments, param: str) -> Parts:
        return [attachments.add_image(self.source.url, param)]


class TextSource(Strict):
    type: Literal["text"]
    data: str


class ContentSource(Strict):
    type: Literal["content"]
    content: Annotated[Many[ByType[TextBlock | ImageBlock]], parts_from("text", str | list[TextBlock | ImageBlock])]


class DocumentBlock(Strict):
    type: Literal["document"]
    source: ByType[Base64Source | UrlSource | TextSource | ContentSource]
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None

    def read(self, attachments: Attachments, param: str) -> Parts:
        heading: Parts = [self.title or "", self.context or ""]
        if isinstance(self.source, TextSource):
            return [*heading, self.source.data]
        if isinstance(self.source, ContentSource):
            return heading + _read(self.source.content, attachments, f"{param}.source.content")
        return [*heading, attachments.add_file(File(file_data=self.source.url, pages=None), param)]


class SearchResultBlock(Strict):
    type: Literal["search_result"]
    title: str
    source: str
    content: Texts
    citations: Citations | None = None

    def read(self, attachments: Attachments, param: str) -> Parts:
        return [self.title, self.source, *(block.text for block in self.content)]


Shown: TypeAlias = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


def _read(blocks: Sequence[Shown], attachments: Attachments, param: str) -> Parts:
    return [part for index, block in enumerate(blocks) for part in block.read(attachments, f"{param}[{index}]")]


class ThinkingBlock(Strict):
    type: Literal["thinking", "redacted_thinking"]  # only Anthropic's own models can read the latter
    thinking: str = ""


class ToolUseBlock(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[ByType[Shown]], parts_from("text", str | list[Shown] | None)] = Field([])
    is_error: bool | None = None


Block: TypeAlias = Shown | ThinkingBlock | ToolUseBlock | ToolResultBlock


class InputMessage(Strict):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Many[ByType[Block]], parts_from("text", str | list[Block] | None)]

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        for index, block in enumerate(self.content):
            if isinstance(block, ThinkingBlock | ToolUseBlock) and self.role != "assistant":
                raise invalid(f"{block.type} is not for a {self.role} message. Move it", "content", index)
        return self

    def turns(self, attachments: Attachments, param: str) -> Iterator[Turn]:
        """One for each block."""
        if not self.content:
            yield Turn(self.role)
        for index, block in enumerate(self.content):
            place = f"{param}.content[{index}]"
            if isinstance(block, ThinkingBlock):
                yield Turn(self.role, reasoning=block.thinking)
            elif isinstance(block, ToolUseBlock):
                yield Turn(self.role, tool_calls=[ToolCall(block.name, block.input, block.id)])
            elif isinstance(block, ToolResultBlock):
                result = _read(block.content, attachments, f"{place}.content")
                yield Turn("tool", ["Error:" if block.is_error else "", *result], tool_call_id=block.tool_use_id)
            else:
                yield Turn(self.role, block.read(attachments, place))


class Tool(Strict):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = Field(None, description="Not shown to the model: no template has a place")

    @field_validator("type", mode="before")
    @classmethod
    def _is_the_clients(cls, kind: Any) -> Any:
        if kind not in (None, "custom"):
            raise ValueError("only Anthropic's own models know this tool. Leave it out, or give it an input_schema")
        return kind

    def function(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": function}


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    @property
    def in_openai_form(self) -> Any:
        return {"any": "required", "tool": {"name": self.name}}.get(self.type, self.type)


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    effort: str | None = Field(None, max_length=100)
    format: OutputFormat | None = None


class Thread(Strict):
    type: Literal["create", "continue"]


class MessagesRequest(Generation):
    messages: Many[InputMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: Texts = Field([])
    stop_sequences: Many[str] | None = None
    stream: bool | None = None
    tools: Many[Tool] | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The older place of output_config.format")
    thread: Thread | None = Field(None, description="Nothing is stored, so none can be continued")

    def question(self) -> Question:
        if self.thread and self.thread.type == "continue":  # at this code, Anthropic's client sends the whole history
            cause = "visum stores no threads. Send the whole conversation as the messages, with its system and tools."
            raise Refusal(404, cause, "thread", details={"error_code": "thread_not_found"})
        attachments, config = Attachments(), self.output_config or OutputConfig(effort=None)
        turns = [Turn("system", [block.text]) for block in self.system if block.text]
        for index, message in enumerate(self.messages):
            turns += message.turns(attachments, f"messages[{index}]")
        choice, form = self.tool_choice or ToolChoice(type="auto"), config.format or self.output_format
        functions = [tool.function() for tool in self.tools or ()]
        options = tool_options(functions, choice.in_openai_form, False if choice.disable_parallel_tool_use else None)
        options |= {
            "stop_sequences": {"stop": self.stop_sequences or None},
            "output_config.format": {"schema": form and form.schema_},
        }
        effort = (
            {"reasoning_effort": config.effort} if config.effort and self.thinking and self.thinking.enabled else {}
        )
        return Question(
            generation=self.model_copy(update=effort),
            prompts=[merged(turns)],
            attachments=attachments,
            options=options,
            stream=bool(self.stream),
        )
