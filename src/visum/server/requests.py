"""What clients send."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from visum.engine.options import DecodeMode


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ImageUrl(Strict):
    url: str = Field(description="A data URL or bare base64; file:// and http(s) if the server allows them")


class ImagePart(Strict):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(lambda given: {"url": given} if isinstance(given, str) else given)]


class File(Strict):
    file_data: str = Field(description="A PDF, a TIFF or a picture, given like an image's url")
    filename: str | None = None
    pages: str | None = Field(None, max_length=1000, examples=["1-3,7"])
    dpi: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_data(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("file_id") is not None:
            raise ValueError("visum stores no files, so it knows no file_id. Send the content as file_data")
        return given


class FilePart(Strict):
    type: Literal["file"]
    file: File


def _is_not_audio(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") in ("input_audio", "audio_url", "audio"):
        raise ValueError(f"{part['type']} is audio, which visum does not take. Send a transcript as text")
    return part


Part = Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type"), BeforeValidator(_is_not_audio)]


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Part], Field(fail_fast=True), BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])
    ]
    reasoning_content: str | None = Field(None, description="What came before an assistant's answer")

    @model_validator(mode="before")
    @classmethod
    def _is_plain(cls, given: Any) -> Any:
        if isinstance(given, dict):
            for name in ("tool_calls", "function_call", "audio", "refusal"):
                if given.get(name):
                    raise ValueError(f"visum does not support {name}. Leave it out")
            if given.get("images"):
                raise ValueError("visum does not support images. Send each picture as an image_url part")
            if isinstance(given.get("reasoning"), str) and not given.get("reasoning_content"):  # vLLM's name
                given = given | {"reasoning_content": given["reasoning"]}
            if given.get("reasoning_content") and given.get("content") is None:
                given = given | {"content": ""}
        return given


class Prediction(Strict):
    type: Literal["content"]
    content: Annotated[
        list[TextPart],
        Field(fail_fast=True),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart]),
    ]


class NamedSchema(Strict):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None


def _as_bias_map(bias: Any) -> Any:
    """llama-server also takes pairs of a token and its bias."""
    if isinstance(bias, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in bias):
        return {str(token): value for token, value in bias}
    return bias


class Generation(Strict):
    """The options that both routes take."""

    model: str | None = Field(None, description="A name from /v1/models. A server with only -m answers to any")
    max_tokens: int | None = Field(None, ge=-1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    n_predict: int | None = Field(None, ge=-1)
    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[str, Any] | None, BeforeValidator(_as_bias_map)] = None
    seed: int | None = None
    stop: Annotated[
        Annotated[list[str], Field(fail_fast=True)] | None,
        BeforeValidator(lambda s: [s] if isinstance(s, str) else s, json_schema_input_type=str | list[str] | None),
    ] = None
    ignore_eos: bool | None = None
    image_max_tokens: int | None = None
    decode: DecodeMode | None = None
    speculate: bool | None = None
    cache_prompt: bool | None = None
    think: bool | None = None
    reasoning_effort: str | None = Field(None, max_length=100, description="none is off; any other level is on")
    chat_template_kwargs: dict[str, Any] | None = None

    model_config = ConfigDict(extra="allow")


class ChatRequest(Generation):
    messages: list[ChatMessage] = Field(min_length=1, max_length=10_000, fail_fast=True)
    n: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None
    prediction: Prediction | None = Field(None, description="Text that the answer may repeat. It changes only the time")
    skip_special_tokens: bool | None = Field(None, description="false keeps all control tokens. DocTags always stay")
    include_stop_str_in_output: bool | None = None
    add_generation_prompt: bool | None = Field(None, description="If given, it must agree with the last message")
    continue_final_message: bool | None = Field(None, description="If given, it must agree with the last message")

    @property
    def continues(self) -> bool:
        """Whether the answer goes on from the text of a last assistant message."""
        last = self.messages[-1]
        return last.role == "assistant" and any(isinstance(part, TextPart) and part.text for part in last.content)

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


class LocateRequest(Generation):
    image: str = Field(description="Given like an image part's url")
    phrases: list[str] = Field([], fail_fast=True)
    task: Literal["detect", "one", "all", "text", "ocr", "gui", "point"] = "detect"
