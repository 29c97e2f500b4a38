"""How request bodies are checked: strict types, parts told apart by `type`, and no picture left unread."""

import json
import re
from typing import Annotated, Any, Self, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json

from visum.server.errors import cause_of, path_of

_MEDIA_KEY = re.compile(
    r"(?:\A|[_-])(?:image|img|picture|photo|screenshot|video|audio|file|attachment|media|pdf|modal|inline)s?"
    r"(?:[_-]?(?:urls?|uri|data|base64|b64|bytes|paths?|ids?))?\Z",
    re.IGNORECASE,
)
# A data URL, or the base64 of a PNG, JPEG, GIF, WebP or PDF.
_MEDIA_VALUE = re.compile(r"\s*(?:data:(?:image/|video/|audio/|application/pdf)|iVBORw0K|/9j/|R0lGOD|UklGR|JVBERi0)")
_DATA_URL = re.compile(r"\s*data:(?:image/|video/|application/pdf)[^\s,]{0,100},[A-Za-z0-9+/]{16}", re.IGNORECASE)
_AS_A_PICTURE = "Send it in a user's message, in this protocol's form for a picture"
_BOOKKEEPING = ("metadata",)  # the client's own notes, which no protocol shows to a model
_MOST_UNREAD_VALUES = 10_000  # in one field


class Strict(BaseModel):
    """An unknown key is passed over, unless it seems to hold a picture."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="after")
    def _leaves_no_picture_unread(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if key not in _BOOKKEEPING and _may_hold_media(key, value):
                raise invalid("it seems to hold a picture or file, which is not read here. " + _AS_A_PICTURE, key)
        return self


def _may_hold_media(key: str, value: Any) -> bool:
    entries = [(key, value)]
    for name, held in entries:
        if isinstance(held, str | list | dict) and held and _MEDIA_KEY.search(name[-100:]):
            return True
        if isinstance(held, str):
            if _MEDIA_VALUE.match(held[:100]):
                return True
        elif isinstance(held, list | dict):
            if len(entries) + len(held) > _MOST_UNREAD_VALUES:
                raise invalid(f"it is unknown, and has over {_MOST_UNREAD_VALUES:,} values. Leave it out", key)
            entries += held.items() if isinstance(held, dict) else (("", item) for item in held)
    return False


def invalid(cause: str, *path: str | int) -> PydanticCustomError:
    """For a validator that blames something inside its value."""
    return PydanticCustomError("invalid", "{cause}", {"cause": cause, "path": path})


def _without_tag(part: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Pydantic puts the name of a union's member into an error's path."""
    try:
        return validate(part)
    except ValidationError as error:
        problem = error.errors()[0]
    if problem["type"] == "union_tag_not_found":
        raise invalid("it has no type. Give one")
    if problem["type"] == "union_tag_invalid":
        tag, known = problem["ctx"]["tag"][:100], problem["ctx"]["expected_tags"].replace("'", "")
        if tag in ("input_audio", "audio_url", "audio"):
            raise invalid(f"{tag} is audio, which visum does not take. Send a transcript as text")
        raise invalid(f"visum does not take the type {tag!r} here. Use one of {known}")
    raise invalid(cause_of(problem), *path_of(problem)[1:])


T = TypeVar("T")
ByType: TypeAlias = Annotated[T, Field(discriminator="type"), WrapValidator(_without_tag)]
Many: TypeAlias = Annotated[list[T], Field(fail_fast=True)]


def parts_from(text_type: str, schema: Any) -> BeforeValidator:
    """Content is a list of parts, one part, or null. A string stands for a text part, alone or in the list."""

    def as_parts(content: Any) -> list[Any]:
        if not isinstance(content, str | list | dict | None):
            raise invalid(f"it must be a string or a list of parts, not {json.dumps(content)[:100]}")
        parts = content if isinstance(content, list) else [content or ""]
        for index, part in enumerate(parts if parts is content else ()):
            if isinstance(part, str) and _DATA_URL.match(part):
                raise invalid(f"it is a data URL, and a string among the parts is text. {_AS_A_PICTURE}", index)
        return [{"type": text_type, "text": part} if isinstance(part, str) else part for part in parts]

    return BeforeValidator(as_parts, json_schema_input_type=schema)


def _as_arguments(given: Any) -> Any:
    if not isinstance(given, str | None):
        return given
    try:
        return from_json(given, allow_inf_nan=False) if given and given.strip() else {}
    except ValueError as error:
        raise invalid(f"they are not valid JSON ({error}). Send the call back as it came") from None


# A tool call's: a JSON object, or its text.
Arguments: TypeAlias = Annotated[dict[str, Any], BeforeValidator(_as_arguments, str | dict[str, Any] | None)]


def refused(cause: str) -> BeforeValidator:
    """For a field that cannot be honoured, unless it is empty."""

    def check(given: Any) -> None:
        if given:
            raise invalid(cause)

    return BeforeValidator(check)


NoSuffix: TypeAlias = Annotated[None, refused("these models cannot fill in the middle of a text. Leave it out")]
