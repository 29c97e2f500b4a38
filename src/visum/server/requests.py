"""What clients send, whatever their protocol."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from visum.engine.options import DecodeMode
from visum.server.validation import Strict

MOST_MESSAGES = 10_000
Detail: TypeAlias = Annotated[str | None, Field(description="low is the model's small budget. Any other is its usual")]
Budget: TypeAlias = Annotated[int | None, Field(ge=-1, description="The most tokens of reasoning. -1 sets no limit")]


class File(Strict):
    file_data: str = Field(description="A PDF, a TIFF or a picture, given like an image's url")
    filename: str | None = None
    pages: str | None = Field(None, max_length=1000, examples=["1-3,7"])
    dpi: float | None = None
    detail: Detail = None

    @model_validator(mode="before")
    @classmethod
    def _has_data(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("file_id") is not None:
            raise ValueError("visum stores no files, so it knows no file_id. Send the content as file_data")
        return given


def _as_bias_map(bias: Any) -> Any:
    """llama-server also takes pairs of a token and its bias."""
    if isinstance(bias, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in bias):
        return {str(token): value for token, value in bias}
    return bias


class Thinking(Strict):
    """As Anthropic has it."""

    type: Literal["enabled", "adaptive", "between_tools", "auto", "disabled"]
    budget_tokens: Budget = None

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        return {"type": "enabled" if given else "disabled"} if isinstance(given, bool) else given or {"type": "auto"}

    @property
    def enabled(self) -> bool | None:
        return None if self.type == "auto" else self.type != "disabled"


class Reasoning(Strict):
    """As OpenAI's Responses and OpenRouter have it."""

    effort: str | None = Field(None, max_length=100)
    enabled: bool | None = None
    max_tokens: Budget = None
    exclude: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        return {"enabled" if isinstance(given, bool) else "effort": given} if isinstance(given, bool | str) else given


class Generation(Strict):
    """The options that every protocol takes."""

    model: str | None = Field(None, description="A name from /v1/models. A server with only -m answers to any")
    max_tokens: int | None = Field(None, ge=-1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    n_predict: int | None = Field(None, ge=-1)
    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = Field(None, description="vLLM's name for repeat_penalty")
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
    enable_thinking: bool | None = Field(None, description="Another name for think")
    thinking: Thinking | None = None
    reasoning: Reasoning | None = None
    reasoning_budget: Budget = None
    reasoning_budget_tokens: Budget = None  # llama-server's two names, vLLM's, and that of Qwen's own service
    thinking_budget_tokens: Budget = None
    thinking_token_budget: Budget = None
    thinking_budget: Budget = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def other_fields(self) -> dict[str, Any]:
        """Those that have no option."""
        return {**(self.model_extra or {}), "reasoning.exclude": self.reasoning and self.reasoning.exclude}


class LocateRequest(Generation):
    image: str = Field(description="Given like an image part's url")
    page: int | None = Field(None, ge=1, description="Of a PDF or a TIFF. A picture has one")
    phrases: list[str] = Field([], fail_fast=True)
    task: Literal["detect", "one", "all", "text", "ocr", "gui", "point"] = "detect"
