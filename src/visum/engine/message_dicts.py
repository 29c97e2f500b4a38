"""Messages and their parts as dicts, the way OpenAI's client and transformers take them."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from visum.engine.results import ToolCall
from visum.engine.tools.options import json_copy
from visum.errors import ImageError, RequestError
from visum.media.data_urls import from_base64
from visum.media.video import Video
from visum.preprocessing.plan import LowDetail

NEXT_IMAGE: Any = object()  # stands for {"type": "image"} alone, which places one of the pictures that are given apart
NEXT_VIDEO: Any = object()
_VIDEO_SETTINGS = ("fps", "max_frames", "start", "end")
_INERT = ("cache_control", "annotations", "parsed")
_MESSAGE_KEYS = ("role", "content", "reasoning", "reasoning_content", "tool_calls", "tool_call_id", "name")


def message_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a Message. The name of a user or an assistant is left out, as chat templates leave it."""
    _check_keys(entry, _MESSAGE_KEYS, "a message")
    role, content = entry.get("role"), entry.get("content")
    return {
        "role": "system" if role == "developer" else role,
        "content": "" if content is None else content,
        "reasoning": entry.get("reasoning_content") or entry.get("reasoning") or "",
        "tool_calls": entry.get("tool_calls") or (),
        "tool_call_id": entry.get("tool_call_id") or "",
        "name": (role == "tool" and entry.get("name")) or "",
    }


def as_call(call: Any) -> ToolCall:
    """With a checked copy of its arguments, which may have come as JSON text."""
    if isinstance(call, Mapping) and isinstance(function := call.get("function", call), Mapping):
        call = ToolCall(function.get("name", ""), function.get("arguments", {}), call.get("id") or "")
    if not (isinstance(call, ToolCall) and call.name and isinstance(call.name, str) and isinstance(call.id, str)):
        raise RequestError('a tool call must be a visum.ToolCall, or {"function": {"name": ..., "arguments": ...}}.')
    what, arguments = f"the arguments of the call of {call.name[:128]}", call.arguments or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{what} are not valid JSON ({error}). Correct them.") from None
    if not isinstance(arguments, Mapping):
        raise RequestError(f"{what} must be a JSON object, not {type(arguments).__name__}.")
    return replace(call, arguments=json_copy(dict(arguments), what))


def as_part(part: Mapping[str, Any]) -> Any:
    """A text, a picture or a video."""
    match part.get("type"):
        case "text":
            _check_keys(part, ("type", "text"), "a text part")
            if not isinstance(part.get("text"), str):
                raise RequestError('a text part needs a string, as in {"type": "text", "text": "..."}.')
            return part["text"]
        case "image_url":
            data = _data_url(part, "image_url", ("detail",))
            return LowDetail(data) if _is_low_detail(part["image_url"]) else data
        case "image":
            source = _source(part, "image")
            return NEXT_IMAGE if source is None else source
        case "video_url":
            data = _data_url(part, "video_url", ("detail", *_VIDEO_SETTINGS))
            if _is_low_detail(part["video_url"]):
                raise RequestError('a video has "detail": "low". Leave that out, and give the option image_max_tokens.')
            return Video(data, **_video_settings(part["video_url"]))
        case "video":
            source, settings = _source(part, "video", _VIDEO_SETTINGS), _video_settings(part)
            if source is None and not settings:
                return NEXT_VIDEO
            return replace(source, **settings) if isinstance(source, Video) else Video(source, **settings)
    raise RequestError(
        f"a part has the type {repr(part.get('type'))[:40]}. Use text, image_url, image, video_url or video."
    )


def _is_low_detail(url: Any) -> bool:
    return isinstance(url, Mapping) and url.get("detail") == "low"


def _video_settings(home: Any) -> dict[str, Any]:
    return {name: home[name] for name in _VIDEO_SETTINGS if isinstance(home, Mapping) and home.get(name) is not None}


def _data_url(part: Mapping[str, Any], key: str, settings: Collection[str]) -> bytes:
    """OpenAI's form. It names no file, so a message from elsewhere can be passed on."""
    _check_keys(part, ("type", key), f"a part of type {key}")
    url = part.get(key)
    if isinstance(url, Mapping):
        _check_keys(url, ("url", *settings), key)
        url = url.get("url")
    if not (isinstance(url, str) and url.lstrip()[:5].lower() == "data:"):
        kind = key.removesuffix("_url")
        raise ImageError(
            f"{key} is {repr(url)[:80]}, not a data URL. visum fetches nothing: "
            f'for a file or its bytes, write {{"type": "{kind}", "{kind}": ...}}.'
        )
    return _decoded(url, key)


def _source(part: Mapping[str, Any], kind: str, settings: Collection[str] = ()) -> Any:
    """transformers' form. A path comes back as a Path, since in a turn a string is text."""
    keys = kind, "path", "url", "base64"
    _check_keys(part, ("type", *keys, *settings), f"a part of type {kind}")
    key, *others = [key for key in keys if part.get(key) is not None] or [kind]
    if others:
        raise RequestError(f"a part of type {kind} has both {key} and {others[0]}. Give one of them.")
    if not isinstance(source := part.get(key), str):
        return source
    start = source.lstrip()[:8].lower()
    if key == "base64" or start.startswith("data:"):
        return _decoded(source, f"a part's {key}")
    if start.startswith(("http://", "https://")):
        raise ImageError(f"{source[:80]} is a web address, and visum fetches nothing. Download it, and give the file.")
    return Path(unquote(source.lstrip()[len("file://") :]) if start.startswith("file://") else source)


def _decoded(text: str, name: str) -> bytes:
    header, comma, data = text.partition(",")
    try:
        if comma and not header.lower().endswith("base64"):
            raise ValueError
        return from_base64(data if comma else text)
    except ValueError:
        raise ImageError(f"{name} is not valid base64. Write it as data:image/png;base64,...") from None


def _check_keys(entry: Mapping[str, Any], known: Collection[str], what: str) -> None:
    for key, value in entry.items():
        if key not in known and key not in _INERT and value is not None:
            raise RequestError(f"{what} has the unsupported key {repr(key)[:40]}. Its keys are {', '.join(known)}.")
