"""Chat templates: where a checkpoint keeps them, and how transformers renders them."""

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from itertools import takewhile
from os.path import commonprefix
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from visum.errors import ModelError, RequestError
from visum.text.files import read_object, read_text
from visum.text.sandbox import compile_template, render_template

# What a template's own expressions can raise.
_FAULTS = (
    TemplateError,
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
)
_PROBE = "first line\nsecond line"  # printing a list of parts, or its JSON, would escape the line break
_PROBE_PART = {"type": "text", "text": _PROBE}


class ChatTemplate:
    def __init__(self, source: str, origin: str) -> None:
        self.source = source
        self._origin = origin
        try:
            self._template = compile_template(source)
        except _FAULTS as error:
            raise self._broken(error) from error

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        bos_token: str,
        eos_token: str,
        add_generation_prompt: bool = True,
        **arguments: Any,
    ) -> str:
        """`arguments` are further variables of the template, such as `tools` or `enable_thinking`."""
        if any(map(_is_system, messages[1:])) and not self._takes_later_system:
            messages = _with_one_system(messages)
        tokens = {"bos_token": bos_token, "eos_token": eos_token}
        variables = arguments | tokens | {"add_generation_prompt": add_generation_prompt}
        return self._render(self._with_system_taken(messages), variables)

    @cached_property
    def takes_parts(self) -> bool:
        """Whether a message's content can be a list of image and text parts, rather than a string."""
        return bool(self.image_text)

    @cached_property
    def image_text(self) -> str:
        """What the template writes for an image part, such as "<start_of_image>". Empty if it takes no parts."""
        with_image, without = (self._probe(user=parts) for parts in ([{"type": "image"}, _PROBE_PART], [_PROBE_PART]))
        if _PROBE not in with_image:
            return ""
        extra = with_image.removeprefix(commonprefix([with_image, without]))  # noqa: RUF071
        return extra[: max(len(with_image) - len(without), 0)]

    @cached_property
    def switches_thinking(self) -> bool:
        """Whether the variable `enable_thinking` changes the prompt."""
        if "enable_thinking" not in self.source:
            return False
        question = [_PROBE_PART] if self.takes_parts else _PROBE
        on, off = (self._probe({"enable_thinking": enabled}, user=question) for enabled in (True, False))
        return on != off

    @cached_property
    def _takes_system(self) -> bool:
        """Some templates refuse a system message, and some leave it out without a word."""
        if self.takes_parts:
            return _PROBE in self._probe(system=[_PROBE_PART], user=[{"type": "text", "text": "?"}])
        return _PROBE in self._probe(system=_PROBE, user="?")

    @cached_property
    def _takes_plain_system(self) -> bool:
        """Some that take parts elsewhere want a system message as one string, as Gemma 4's first did."""
        return self.takes_parts and _PROBE in self._probe(system=_PROBE, user=[{"type": "text", "text": "?"}])

    @cached_property
    def _takes_later_system(self) -> bool:
        """One that is not the first message. Qwen3-VL's leaves it out, and Qwen3.5's and Gemma 3's refuse it."""
        turns = ("user", "?"), ("assistant", "!"), ("system", _PROBE), ("user", "?")
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.takes_parts else text}
            for role, text in turns
        ]
        return _PROBE in self._tried(self._with_system_taken(messages))

    def _with_system_taken(self, messages: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        if not any(map(_is_system, messages)) or self._takes_system:
            return messages
        return list(map(_plain_system, messages)) if self._takes_plain_system else _fold_system(messages)

    def _probe(self, arguments: Mapping[str, Any] | None = None, **contents: Any) -> str:
        return self._tried([{"role": role, "content": content} for role, content in contents.items()], arguments)

    def _tried(self, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any] | None = None) -> str:
        variables = {"bos_token": "", "eos_token": "", "add_generation_prompt": True, **(arguments or {})}
        try:
            return self._render(messages, variables)
        except (ModelError, RequestError):
            return ""

    def _render(self, messages: Sequence[Mapping[str, Any]], variables: dict[str, Any]) -> str:
        try:
            return render_template(
                self._template, {"tools": None, "documents": None, **variables, "messages": messages}
            )
        except _FAULTS as error:
            raise self._broken(error) from error

    def _broken(self, error: Exception) -> ModelError:
        return ModelError(
            f"the chat template of {self._origin} is broken ({str(error) or type(error).__name__}). "
            "Download the model again, or give another template with --chat-template."
        )


def _is_system(message: Mapping[str, Any]) -> bool:
    return bool(message["role"] == "system")


def _with_one_system(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The system messages at the start become one, and the later ones part of a user's turn."""
    first = list(takewhile(_is_system, messages))
    joined = [{**first[0], "content": reduce(_joined, (message["content"] for message in first))}] if first else []
    return [*joined, *_fold_system(messages[len(first) :])]


def _plain_system(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message["content"]
    if message["role"] != "system" or isinstance(content, str):
        return message
    return {**message, "content": "".join(part.get("text", "") for part in content)}


def _fold_system(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """As in llama.cpp, a system message and a line break open the user's turn.

    With no such turn after it, it ends the one before it, or else becomes one.
    """
    backwards: list[Mapping[str, Any]] = []
    for message in reversed(messages):
        roles = message["role"], backwards[-1]["role"] if backwards else None
        if roles in (("system", "user"), ("system", "system"), ("user", "system")):
            kept = message if message["role"] == "user" else backwards[-1]
            backwards[-1] = {**kept, "content": _joined(message["content"], backwards[-1]["content"])}
        else:
            backwards.append(message)
    return [{**message, "role": "user"} if _is_system(message) else message for message in reversed(backwards)]


def _joined(first: Any, second: Any) -> Any:
    """Two contents, each a string or a list of parts, with a line break between them."""
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n{second}"
    parts: list[Any] = []
    for content in first, "\n", second:
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if parts and parts[-1]["type"] == part["type"] == "text":  # a template may trim or separate parts
                parts[-1] = {"type": "text", "text": parts[-1]["text"] + part["text"]}
            else:
                parts.append(part)
    return parts


def read_template(folder: Path) -> ChatTemplate | None:
    """The template that transformers' processor would use, else the tokenizer's, which may know nothing of images."""
    for name in ("processor_config.json", "chat_template.json", "chat_template.jinja", "tokenizer_config.json"):
        path = folder / name
        if not path.exists():
            continue
        source = read_text(path) if path.suffix == ".jinja" else read_object(path).get("chat_template")
        if source:
            return ChatTemplate(_default_source(source, path), str(path))
    return None


def _default_source(source: Any, path: Path) -> str:
    """A file holds one template, or several by name."""
    if isinstance(source, list):
        source = {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
    if isinstance(source, dict):
        source = source.get("default")
    if not isinstance(source, str):
        raise ModelError(f"{path} has no default chat template. Give one with --chat-template.")
    return source
