"""What a prompt is made of, and its text once the chat template has run."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeAlias

from visum.engine.message_dicts import NEXT_IMAGE, NEXT_VIDEO, as_call, as_part, message_fields
from visum.engine.options import Options
from visum.engine.results import ToolCall
from visum.engine.tools.options import callable_functions
from visum.engine.tools.turns import ToolPrompt, with_guards_restored
from visum.engine.turn import Turn
from visum.errors import ModelError, RequestError
from visum.families.base import Family
from visum.media.images import ImageSource
from visum.media.video import Video, VideoSource
from visum.text.named_templates import NAMED_TEMPLATES
from visum.text.parts import Image, Part, Text
from visum.text.template import ChatTemplate

Media: TypeAlias = ImageSource | Video
Images: TypeAlias = Media | Iterable[Media] | None
Videos: TypeAlias = "Video | VideoSource | Iterable[Video | VideoSource] | None"
# In a list, a string is text, so a picture's path must be a Path. A dict is a part, as OpenAI or transformers has it.
Content: TypeAlias = str | Sequence[Media | Mapping[str, Any]]
LONGEST_TEXT = 4_000_000  # characters in a prompt
RAW_MARKER = "<image>"  # places a picture in a raw prompt
MOST_IMAGES = 256
_ONE_PICTURE = (str, bytes, bytearray, memoryview)  # though they can be iterated, like arrays and open files
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: Content
    reasoning: str = ""  # what came before an assistant's answer. The chat template drops it or keeps it
    tool_calls: Sequence[ToolCall] = ()  # an assistant's
    tool_call_id: str = ""  # of the call that a tool turn answers
    name: str = ""  # of that call's function


Prompt: TypeAlias = Content | Message | Mapping[str, Any] | Sequence[Message | Mapping[str, Any]]


def as_media(images: Images, videos: Videos) -> list[Media]:
    """The pictures, and then the videos."""
    sources: list[Any] = as_list(videos, "videos")  # type: ignore[arg-type]
    return [*as_list(images), *(source if isinstance(source, Video) else Video(source) for source in sources)]


def as_list(images: Images, name: str = "images") -> list[Media]:
    """One picture, none, or any number in order. An endless supply is cut where it is already too many."""
    if images is None:
        return []
    if isinstance(images, set | frozenset | Mapping):
        raise RequestError(f"{name} is a {type(images).__name__}. Give them in order, as a list.")
    if isinstance(images, _ONE_PICTURE) or hasattr(images, "read") or hasattr(images, "shape"):
        return [images]  # type: ignore[list-item]
    return list(islice(images, MOST_IMAGES + 1)) if isinstance(images, Iterable) else [images]


def check_content(content: Any) -> Sequence[Media]:
    """A turn's texts and pictures."""
    if not isinstance(content, str | list | tuple):
        raise RequestError(f"a prompt must be a string or a list of texts and pictures, not {type(content).__name__}.")
    parts = [content] if isinstance(content, str) else content
    if any(map(is_message, parts)):
        raise RequestError("a turn holds only texts and pictures, not other turns. Give all the turns in one list.")
    return [as_part(part) if isinstance(part, Mapping) else part for part in parts]


def choose_template(family: Family, choice: str | None) -> ChatTemplate:
    """`choice` is a name, as llama.cpp has them, or Jinja source."""
    if not isinstance(choice, str | None):
        raise RequestError(f"chat_template is of type {type(choice).__name__}. Give a name, or a Jinja file's text.")
    if choice is None:
        return family.template
    if choice in family.template_names:  # with the family's own layout and system turn, whatever the file holds
        return family.built_in_template()
    if re.match(r'\s*\{\s*"', choice):  # as Jinja it would render, with the JSON around the prompt
        raise RequestError('the chat template is JSON, not Jinja source. Give only the value of its "chat_template".')
    if choice in NAMED_TEMPLATES or "{%" in choice or "{{" in choice:
        return ChatTemplate(NAMED_TEMPLATES.get(choice, choice), "--chat-template")
    names = ", ".join(sorted({*NAMED_TEMPLATES, *family.template_names}))
    raise RequestError(
        f"the chat template {choice[:100]!r} is unsupported for {family.name}. "
        f"Use {names} or Jinja source; for a file, use --chat-template-file."
    )


def spaces_answers(family: Family, template: ChatTemplate) -> bool:
    """Whether the template writes a space before an earlier answer, where the model had to write one itself."""
    turns = [Turn("user", [Text("?")]), Turn("assistant", [Text("!")])]
    return _templated_text(family, template, turns, {}) == f"{_templated_text(family, template, turns[:1], {})} !"


def render(
    family: Family,
    template: ChatTemplate,
    prompt: Prompt,
    images: Sequence[Media],
    system: str | None,
    raw: bool,
    default_system: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    options: Options | None = None,
) -> list[Part]:
    """The whole prompt as the model reads it: the template's text, and the pictures in their places.

    `arguments` are further variables of the template, already escaped. Of the `options`, those of tools count.
    """
    (messages, images), options = fill_places(as_messages(prompt), images), options or {}
    if system is None and not raw and messages[0].role != "system":
        system = default_system
    if system is not None:
        messages.insert(0, Message("system", system))
    if raw and (len(messages) > 1 or messages[0].role != "user"):
        raise RequestError("a raw prompt has no turns and no system message. Write them into its text.")
    if raw and callable_functions(options):
        raise RequestError("a raw prompt skips the chat template, and so cannot show tools. Leave them out.")
    turns = _typed_turns(messages, images)
    pictures = [part for turn in turns for part in turn.parts if isinstance(part, Image)]
    if not raw:
        tools = ToolPrompt(family, template, turns, options)
        text = _templated_text(family, template, tools.turns, {**(arguments or {}), **tools.variables}, tools.markers)
        return _place(pictures, with_guards_restored(text) if tools.markers else text, family.image_marker, raw)
    parts = turns[0].parts
    if any(isinstance(part, Text) and RAW_MARKER in part.text for part in parts):
        parts = parts[len(images) :]  # the markers place those that were given apart
    return _place(pictures, "".join(p.text if isinstance(p, Text) else RAW_MARKER for p in parts), RAW_MARKER, raw)


def _place(pictures: Sequence[Image], text: str, marker: str, raw: bool) -> list[Part]:
    """Unless the prompt is raw, a user's text is escaped by now, and cannot spell the marker."""
    first, *following = text.split(marker)
    if len(following) != len(pictures):
        counts = f"{len(following)} {marker} markers for {len(pictures)} pictures"
        if raw:
            raise RequestError(f"the prompt has {counts}. Write one for each picture.")
        raise ModelError(f"the chat template wrote {counts}. Put pictures in user turns, or use --chat-template.")
    return [Text(first), *(part for pair in zip(pictures, map(Text, following), strict=True) for part in pair)]


def is_message(entry: Any) -> bool:
    return isinstance(entry, Message) or (isinstance(entry, Mapping) and "role" in entry)


def as_messages(prompt: Any) -> list[Message]:
    """Checked, and with no dict left in them."""
    entries = [prompt] if is_message(prompt) else prompt
    if not (isinstance(entries, list | tuple) and any(map(is_message, entries))):
        return [Message("user", check_content(prompt))]
    if not all(map(is_message, entries)):
        raise RequestError("a conversation must hold only Messages, or dicts with a role and a content.")
    messages = [_checked(m if isinstance(m, Message) else Message(**message_fields(m))) for m in entries]
    if messages[-1].tool_calls:
        raise RequestError("the conversation ends with tool calls. Add a tool turn with the result of each.")
    return messages


def _checked(message: Message) -> Message:
    role, calls = message.role, message.tool_calls
    if role not in _ROLES:
        raise RequestError(f"a message has the role {repr(role)[:40]}. The roles are {', '.join(_ROLES)}.")
    if not isinstance(message.content, str | list | tuple):
        remedy = {"tool": " Give json.dumps of a result.", "assistant": " Give an answer's text."}.get(role, "")
        kind = type(message.content).__name__
        raise RequestError(f"a message's content must be a string or a list of parts, not {kind}.{remedy}")
    if not isinstance(message.reasoning, str) or (message.reasoning and role != "assistant"):
        raise RequestError("a Message's reasoning is a string, and only an assistant's turn has any.")
    if not isinstance(calls, list | tuple) or (calls and role != "assistant"):
        raise RequestError("a Message's tool_calls are a list, and only an assistant's turn has any.")
    if not all(isinstance(text, str) and (role == "tool" or not text) for text in (message.tool_call_id, message.name)):
        raise RequestError("a Message's tool_call_id and name are strings, and only a tool turn has them.")
    return replace(message, content=check_content(message.content), tool_calls=tuple(map(as_call, calls)))


def fill_places(messages: list[Message], images: Sequence[Media]) -> tuple[list[Message], Sequence[Media]]:
    """Each {"type": "image"} or {"type": "video"} that holds none takes the next of those that were given apart."""
    for place, kind, noun in ((NEXT_IMAGE, "image", "picture"), (NEXT_VIDEO, "video", "video")):
        if not (places := sum(part is place for message in messages for part in message.content)):
            continue
        given = [image for image in images if isinstance(image, Video) == (place is NEXT_VIDEO)]
        images = [image for image in images if isinstance(image, Video) != (place is NEXT_VIDEO)]
        if places != len(given):
            raise RequestError(
                f"{places} {kind} parts hold no {noun}, and {kind}s has {len(given)}. Give one for each."
            )
        supply = (Path(image) if isinstance(image, str) else image for image in given)
        messages = [replace(m, content=[next(supply) if p is place else p for p in m.content]) for m in messages]
    return messages, images


def _typed_turns(messages: Sequence[Message], images: Sequence[Media]) -> list[Turn]:
    """Each turn's role and parts. Pictures that were given apart go before the text of the last user turn."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    if last_user is None:
        raise RequestError("the conversation has no user turn. Add one.")
    turns: list[Turn] = []
    for index, message in enumerate(messages):
        parts: list[Part] = [Image(image) for image in images] if index == last_user else []
        parts += [Text(part) if isinstance(part, str) else Image(part) for part in check_content(message.content)]
        parts = [part for part in parts if part != Text("")]
        turns.append(
            Turn(message.role, parts, message.reasoning, message.tool_calls, message.tool_call_id, message.name)
        )
    every = [part for turn in turns for part in (*turn.parts, Text(turn.reasoning))]
    every += [Text(json.dumps(call.arguments, ensure_ascii=False)) for turn in turns for call in turn.tool_calls]
    if sum(isinstance(part, Image) for part in every) > MOST_IMAGES:
        raise RequestError(f"the prompt has more pictures than the limit of {MOST_IMAGES}. Send fewer.")
    if (length := sum(len(part.text) for part in every if isinstance(part, Text))) > LONGEST_TEXT:
        raise RequestError(f"the prompt has {length:,} characters, and the limit is {LONGEST_TEXT:,}. Shorten it.")
    return turns


def _is_video(part: Part) -> bool:
    return isinstance(part, Image) and isinstance(part.source, Video)


def _templated_text(
    family: Family,
    template: ChatTemplate,
    turns: Sequence[Turn],
    arguments: Mapping[str, Any],
    markers: Sequence[str] = (),
) -> str:
    """`markers` are texts besides the control tokens that no turn may spell."""
    tokenizer = family.tokenizer
    messages = []
    for turn in turns:
        role, typed, reasoning = turn.role, turn.parts, turn.reasoning
        # An earlier answer may hold the control tokens that the family writes, such as a box's.
        keep = family.answer_tokens if role == "assistant" else family.typed_tokens
        also = family.image_marker, *markers, *((markers and role != "assistant" and family.reasoning_markers) or ())
        parts = [
            Text(tokenizer.literal(part.text, keep=keep, also=also)) if isinstance(part, Text) else part
            for part in family.normalise_parts(typed)
        ]
        listed = [family.video_part(template) if _is_video(p) else p.for_template() for p in parts or [Text("")]]
        content = listed if template.takes_parts and not turn.as_string else turn.prefix + family.flatten(parts)
        messages.append({"role": role, "content": content, **turn.fields})
        if reasoning:
            messages[-1]["reasoning_content"] = tokenizer.literal(reasoning, keep=keep, also=also)

    def rendered(messages: Sequence[dict[str, Any]]) -> str:
        bos, eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
        text = template.render(messages, bos_token=bos, eos_token=eos, **arguments)
        return text.replace(family.video_marker, family.image_marker) if family.video_marker else text

    if turns[-1].role != "assistant":
        return rendered(messages)
    # A last assistant turn is continued: the text is cut where its content ends.
    begun, sentinel = family.flatten(parts), "\0end of the turn\0"
    messages[-1]["content"] = [{"type": "text", "text": sentinel}] if template.takes_parts else sentinel
    return rendered(messages).rpartition(sentinel)[0] + begun if begun else rendered(messages[:-1])
