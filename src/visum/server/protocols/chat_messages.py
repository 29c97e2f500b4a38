"""The messages of Chat Completions. Ollama's differ only in the names of some keys, so these read them too."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from visum.engine.results import ToolCall
from visum.server.pictures import Attachment, Attachments
from visum.server.question import Role, Turn
from visum.server.requests import Detail, File
from visum.server.validation import Arguments, ByType, Many, Strict, invalid, parts_from, refused

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_OR_BARE_URL = BeforeValidator(lambda given: {"url": given} if isinstance(given, str) else given)
# Video settings as Qwen's tools and transformers name them, and what does their work here.
_OTHER_VIDEO_SETTINGS = {
    **dict.fromkeys(("nframes", "num_frames", "min_frames"), "fps or max_frames in video_url"),
    **dict.fromkeys(("video_start", "video_end"), "start and end in video_url"),
    **dict.fromkeys(("min_pixels", "max_pixels", "total_pixels"), "image_max_tokens"),
    **dict.fromkeys(("resized_width", "resized_height"), "image_max_tokens"),
}


class TextPart(Strict):
    type: Literal["text"]
    text: str

    def read(self, attachments: Attachments, param: str) -> str:
        return self.text


class ImageUrl(Strict):
    url: str = Field(description="A data URL or bare base64; file:// and http(s) if the server allows them")
    detail: Detail = None


class ImagePart(Strict):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, _OR_BARE_URL]
    detail: Detail = None  # where some clients put it

    def read(self, attachments: Attachments, param: str) -> Attachment:
        return attachments.add_image(self.image_url.url, param, self.image_url.detail or self.detail)


class VideoUrl(Strict):
    url: str = Field(description="As an image_url's")
    fps: float | None = Field(None, description="Frames to sample a second")
    max_frames: int | None = None
    start: float | None = Field(None, description="In seconds")
    end: float | None = Field(None, description="In seconds")


class VideoPart(Strict):
    type: Literal["video_url"]
    video_url: Annotated[VideoUrl, _OR_BARE_URL]

    @model_validator(mode="after")
    def _leaves_no_setting_unread(self) -> Self:
        if misplaced := VideoUrl.model_fields.keys() & (self.model_extra or {}):
            raise invalid("it belongs inside video_url. Move it there", min(misplaced))
        for path, holder in (((), self), (("video_url",), self.video_url)):
            for key, value in (holder.model_extra or {}).items():
                if value is not None and key in _OTHER_VIDEO_SETTINGS:
                    raise invalid(f"visum has no such setting. Use {_OTHER_VIDEO_SETTINGS[key]}", *path, key)
        return self

    def read(self, attachments: Attachments, param: str) -> Attachment:
        return attachments.add_video(param=param, **self.video_url.model_dump(include=set(VideoUrl.model_fields)))


class FilePart(Strict):
    type: Literal["file"]
    file: File

    def read(self, attachments: Attachments, param: str) -> Attachment:
        return attachments.add_file(self.file, param)


Part: TypeAlias = ByType[TextPart | ImagePart | VideoPart | FilePart]


class CalledFunction(Strict):
    name: str
    arguments: Arguments = Field({})


class Call(Strict):
    id: str | None = None
    function: CalledFunction


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Many[Part], parts_from("text", str | list[Part] | None)] = Field([])
    images: Many[str] | None = Field(None, description="As Ollama has them. They go before the content")
    reasoning_content: str | None = Field(None, description="What came before an assistant's answer")
    reasoning: str | None = Field(None, description="vLLM's name for it")
    thinking: str | None = Field(None, description="Ollama's name for it")
    tool_calls: Many[Call] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    name: str | None = Field(None, description="In a tool's message, that of its function")
    tool_name: str | None = Field(None, description="Ollama's name for it")
    refusal: Annotated[None, refused("visum writes no refusal. Send its text as the content")] = None

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.function_call):
            raise invalid(f"a {self.role} message cannot call tools. Give it the role assistant")
        if self.role == "user" and self.model_extra and not self.model_fields_set & {"content", "images"}:
            raise invalid(f"it has {min(self.model_extra)[:100]!r}, and no content. Correct the key")
        return self

    def turn(self, attachments: Attachments, param: str) -> Turn:
        parts: list[str | Attachment] = []
        parts += (attachments.add_image(url, f"{param}.images[{index}]") for index, url in enumerate(self.images or ()))
        parts += (part.read(attachments, f"{param}.content[{index}]") for index, part in enumerate(self.content))
        if (role := _ROLES[self.role]) == "tool":
            return Turn(role, parts, tool_call_id=self.tool_call_id or "", name=self.name or self.tool_name or "")
        if role != "assistant":
            return Turn(role, parts)
        called = self.tool_calls or ([Call(function=self.function_call)] if self.function_call else [])
        calls = [ToolCall(call.function.name, call.function.arguments, call.id or "") for call in called]
        return Turn(role, parts, self.reasoning_content or self.reasoning or self.thinking or "", calls)


def read_turns(messages: Sequence[ChatMessage], attachments: Attachments) -> list[Turn]:
    return [message.turn(attachments, f"messages[{index}]") for index, message in enumerate(messages)]
