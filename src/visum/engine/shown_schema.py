"""The option `show_schema`: a schema and its descriptions as text at the end of the question."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from visum.engine.constraints import constraint_source
from visum.engine.messages import LONGEST_TEXT, Message, Prompt, as_messages, check_content
from visum.engine.options import Options
from visum.errors import RequestError

_INNER = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties")
_Node = dict[str, Any]


def with_schema_shown(prompt: Prompt, options: Options, raw: bool) -> list[Message]:
    if raw:
        raise RequestError("a raw prompt has no turn to show the schema in. Write it there, and leave out show_schema.")
    shown = describe(json.loads(constraint_source(options)))
    messages = as_messages(prompt)
    for index in reversed(range(len(messages))):
        if messages[index].role == "user":
            parts = list(check_content(messages[index].content))
            question = parts.pop() if parts and isinstance(parts[-1], str) else ""
            messages[index] = replace(messages[index], content=[*parts, f"{question!s}\n\n{shown}".lstrip("\n")])
            break
    return messages


def describe(schema: _Node, *, fields_only: bool = False) -> str:
    """A line for each field, with those of an object indented below it. Given the JSON, small models copy from it."""
    lines: list[str] = []
    listed: set[int] = set()  # an object's fields are listed once, which also ends a recursive schema
    stack: list[tuple[int, str, Any]] = [(-1, "", schema)]
    length = 0
    while stack and length <= LONGEST_TEXT:  # a longer prompt is refused
        depth, name, node = stack.pop()
        parts = list(_parts(node, schema))
        descriptions = (" ".join(str(part["description"]).split()) for part in parts if "description" in part)
        description, hint = next(descriptions, ""), _hint(parts)
        fields = []
        for part in parts:
            if isinstance(part.get("properties"), dict) and id(part) not in listed:
                listed.add(id(part))
                fields += [(depth + 1, key, value) for key, value in part["properties"].items()]
        if depth < 0:
            opening = "Answer in JSON, with these fields:" if fields else f"Answer in JSON{hint}."
            lines += [] if fields_only else filter(None, [description, opening])
        else:
            lines.append(f"{'  ' * depth}- {name}{': ' * bool(description)}{description}{hint}")
        length += len(lines[-1]) if lines else 0
        stack += reversed(fields)
    return "\n".join(lines)


def _hint(parts: list[_Node]) -> str:
    """A format, and that null will do. Not an enum's values: a small model copies the first, whatever it sees."""
    values = [part["format"] for part in parts if isinstance(part.get("format"), str)]
    kinds = [part["type"] if isinstance(part["type"], list) else [part["type"]] for part in parts if "type" in part]
    if any("null" in kind for kind in kinds):
        values.append("null" if values else "or null")
    return f" ({' or '.join(values)})" if values else ""


def _parts(node: Any, root: _Node) -> Iterator[_Node]:
    """A schema, and those that it refers to, chooses among or holds as items."""
    stack, seen = [node], set()
    while stack:
        if isinstance(part := stack.pop(), list):
            stack += reversed(part)
        elif isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            stack += reversed([_target(part.get("$ref"), root), *map(part.get, _INNER)])


def _target(reference: Any, root: _Node) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node
