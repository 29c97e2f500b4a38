"""Chat templates: where a checkpoint keeps them, and how transformers renders them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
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
    ) -> str:
        try:
            return render_template(
                self._template,
                messages=messages,
                bos_token=bos_token,
                eos_token=eos_token,
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
            )
        except _FAULTS as error:
            raise self._broken(error) from error

    @cached_property
    def takes_parts(self) -> bool:
        """Whether a message's content can be a list of image and text parts, rather than a string."""
        # Printing the list itself, or its JSON, would escape the line break.
        text = {"type": "text", "text": "first line\nsecond line"}
        try:
            with_image, without = (
                self.render([{"role": "user", "content": parts}], bos_token="", eos_token="")
                for parts in ([{"type": "image"}, text], [text])
            )
        except (ModelError, RequestError):
            return False
        return text["text"] in with_image and with_image != without

    def _broken(self, error: Exception) -> ModelError:
        return ModelError(
            f"the chat template of {self._origin} is broken ({str(error) or type(error).__name__}). "
            "Download the model again, or give another template with --chat-template."
        )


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
