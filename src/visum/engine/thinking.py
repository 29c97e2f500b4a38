"""Whether a model reasons before it answers: the prompt that says so, and where in that its output begins."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from visum.engine.messages import Media, Message, Prompt, as_messages, check_content, render
from visum.engine.options import Options
from visum.engine.template_arguments import escape_arguments
from visum.engine.tools.options import must_call
from visum.errors import ModelError, RequestError
from visum.families.base import Family
from visum.text.parts import Part, Text
from visum.text.reasoning import Stage
from visum.text.template import ChatTemplate


@dataclass(frozen=True)
class Thinking:
    stage: Stage = Stage.ANSWER  # at the end of the prompt
    expected: bool = False  # then a schema or grammar waits for the reasoning to end
    forbidden: bool = False  # the user wants none, and the template has no way to say so
    transient_tokens: int = 0  # at the prompt's end, which the prompt of the next turn will not have


def render_thinking(
    family: Family,
    template: ChatTemplate,
    prompt: Prompt,
    images: Sequence[Media],
    system: str | None,
    raw: bool,
    default_system: str | None,
    options: Options,
) -> tuple[list[Part], Thinking]:
    """As `render`, under the options `think`, `template_arguments` and those of tools."""
    think, given = options.get("think"), options.get("template_arguments") or {}
    if raw and given:
        raise RequestError("a raw prompt skips the chat template, and so takes no template arguments. Leave them out.")
    opening, closing = family.reasoning_markers or ("", "")
    messages, thought = _without_open_thought(as_messages(prompt), opening, closing)
    continues = messages[-1].role == "assistant" and any(part != "" for part in _texts(messages[-1]))
    constrained = bool(options.keys() & {"schema", "grammar"}) or must_call(options)

    arguments = escape_arguments(family, given)
    wanted = False if think is None and constrained and thought is None else think
    if not opening:  # the template may have a switch all the same, as GLM-OCR's has
        wanted = False if think is False else None
    switched = wanted is not None and not raw and template.switches_thinking
    if switched:
        arguments["enable_thinking"] = wanted
    try:
        *parts, last = render(family, template, messages, images, system, raw, default_system, arguments, options)
    except ModelError as error:
        if not given and "tools" in options:  # a template may walk their schemas
            raise RequestError(f"with these tools, {error}") from error
        if not given:
            raise
        raise RequestError(f"with the template arguments {', '.join(given)}, {error}") from error
    assert isinstance(last, Text)

    block = None if continues else _last_block(last.text, opening, closing)
    opened = block is not None and closing not in block
    takes_effort = "reasoning_effort" in given and "reasoning_effort" in template.source
    if think and not (switched or opened or takes_effort or thought is not None):
        option = "--reasoning-effort" if "reasoning_effort" in given else "--think (think)"
        raise RequestError(f"thinking cannot be turned on: {_why_no_switch(family, raw)}. Leave out {option}.")
    if think is False and (thought is not None or (raw and opened)):
        raise RequestError("thinking is off, and the prompt ends inside reasoning. Leave out --think (think).")
    if not opening:
        return [*parts, last], Thinking()

    stage, added = Stage.ANSWER if continues else Stage.OPENED if opened else Stage.UNDECIDED, ""
    if thought is not None:
        stage = Stage.REASONING if thought else Stage.OPENED
        text = last.text if opened else last.text.removesuffix(block or "") + opening
        text += family.tokenizer.literal(thought, keep=family.answer_tokens, also=(family.image_marker,))
        return [*parts, Text(text)], Thinking(stage, expected=True)
    if opened and think is False:  # an empty block, as the templates that have a switch write it
        stage, added = Stage.UNDECIDED, f"\n{closing}\n\n"
    transient = len(family.tokenizer.encode_stretches(["", block + added])[1]) if block else 0
    expected = stage is Stage.OPENED or (bool(think) and not continues)
    return [*parts, Text(last.text + added)], Thinking(stage, expected, think is False and not switched, transient)


def _texts(message: Message) -> list[str]:
    return [part for part in check_content(message.content) if isinstance(part, str)]


def _without_open_thought(messages: list[Message], opening: str, closing: str) -> tuple[list[Message], str | None]:
    """A last assistant turn that has begun to reason and not to answer is emptied, and its reasoning comes apart."""
    *earlier, last = messages
    if opening and last.role == "assistant" and len(texts := _texts(last)) == len(check_content(last.content)):
        text, marker = "".join(texts).lstrip(), opening.rstrip()
        if not text and last.reasoning:
            return [*earlier, replace(last, content="", reasoning="")], last.reasoning
        if text.startswith(marker) and closing not in text:
            return [*earlier, replace(last, content="")], text.removeprefix(marker).lstrip()
    return messages, None


def _last_block(text: str, opening: str, closing: str) -> str | None:
    """The empty block of reasoning, open or closed, that ends a prompt."""
    start = text.rfind(marker := opening.rstrip())
    empty = re.compile(rf"\s*(?:{re.escape(closing)}\s*)?")
    return text[start:] if opening and start >= 0 and empty.fullmatch(text, start + len(marker)) else None


def _why_no_switch(family: Family, raw: bool) -> str:
    if family.reasoning_markers is None:
        return f"{family.name} models do not reason apart from their answer"
    if raw:
        return "a raw prompt skips the chat template, which has the switch"
    return f"this {family.name} model's chat template has no switch, so the model thinks only if it was trained to"
