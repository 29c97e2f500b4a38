"""What a client of Chat Completions sends."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, ValidationInfo, field_validator

from visum.server.pictures import Attachments
from visum.server.protocols.chat_messages import ChatMessage, TextPart, read_turns
from visum.server.protocols.openai_tools import ToolChoice, tool_options
from visum.server.question import Question
from visum.server.requests import MOST_MESSAGES, Generation
from visum.server.validation import Many, Strict, parts_from


class NamedSchema(Strict):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def options(self) -> dict[str, Any]:
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        return {} if self.type == "text" else {"schema": schema or {"type": "object"}}


class StreamOptions(Strict):
    include_usage: bool | None = None


class Completing(Generation):
    """The fields that Chat Completions and Completions share."""

    n: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None
    skip_special_tokens: bool | None = Field(None, description="false keeps all control tokens. DocTags always stay")
    include_stop_str_in_output: bool | None = None

    def shared_options(self) -> dict[str, Any]:
        skip = self.skip_special_tokens
        return {
            "response_format": self.response_format.options() if self.response_format else {},
            "json_schema": {"schema": self.json_schema},
            "grammar": {"grammar": self.grammar or None},
            "skip_special_tokens": {"special": None if skip is None else not skip},
            "include_stop_str_in_output": {"include_stop": self.include_stop_str_in_output},
        }


Texts: TypeAlias = Annotated[Many[TextPart], parts_from("text", str | list[TextPart])]


class Prediction(Strict):
    type: Literal["content"]
    content: Texts


class ChatRequest(Completing):
    messages: Many[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    logprobs: bool | None = None
    top_logprobs: int | None = None
    show_schema: bool | None = Field(None, description="Add the schema's fields and descriptions to the prompt")
    tools: Many[dict[str, Any]] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    functions: Many[dict[str, Any]] | None = Field(None, description="The older form of tools")
    function_call: ToolChoice = None
    prediction: Prediction | None = Field(None, description="Text that the answer may repeat. It changes only the time")
    add_generation_prompt: bool | None = Field(None, description="If given, it must agree with the last message")
    continue_final_message: bool | None = Field(None, description="If given, it must agree with the last message")

    @field_validator("add_generation_prompt", "continue_final_message")
    @classmethod
    def _agrees(cls, given: bool | None, info: ValidationInfo) -> bool | None:
        if given is not None and (messages := info.data.get("messages")):
            wants_continuing = given == (info.field_name == "continue_final_message")
            if wants_continuing != (messages[-1].role == "assistant"):
                raise ValueError("visum continues a last assistant message, and answers any other. Leave it out")
        return given

    @field_validator("top_logprobs")
    @classmethod
    def _needs_logprobs(cls, count: int | None, info: ValidationInfo) -> int | None:
        if count and not info.data.get("logprobs"):
            raise ValueError("it needs logprobs. Set that to true")
        return count

    @field_validator("functions")
    @classmethod
    def _is_alone(cls, functions: Any, info: ValidationInfo) -> Any:
        if functions and info.data.get("tools"):
            raise ValueError("they are the older form of tools. Give one or the other")
        return functions

    def question(self) -> Question:
        options = self.shared_options()
        options |= {
            "top_logprobs": {"top_logprobs": self.top_logprobs},
            "show_schema": {"show_schema": self.show_schema},
            "prediction": {"draft": self.prediction and "".join(part.text for part in self.prediction.content)},
        }
        if self.functions:
            options |= tool_options(self.functions, self.function_call, parallel=False)
        else:
            options |= tool_options(self.tools, self.tool_choice or self.function_call, self.parallel_tool_calls)
        attachments = Attachments()
        return Question(
            generation=self,
            prompts=[read_turns(self.messages, attachments)],
            attachments=attachments,
            options=options,
            stream=bool(self.stream),
            n=self.n or 1,
        )
