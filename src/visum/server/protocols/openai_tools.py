"""`tools` and `tool_choice`, in the nested form of Chat Completions or the flat form of Responses."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

from pydantic import WithJsonSchema

from visum.engine.results import ToolCall
from visum.server.errors import Refusal

ToolChoice: TypeAlias = Annotated[Any, WithJsonSchema({"type": ["string", "object", "null"]})]  # the engine checks it


def tool_options(tools: Sequence[dict[str, Any]] | None, choice: Any, parallel: bool | None) -> dict[str, Any]:
    """By the field that an error blames."""
    tools = tools or []
    match choice:
        case "none":  # the model is not shown them, so those that visum lacks change nothing
            tools = [tool for tool in tools if tool.get("type", "function") == "function" and _name(tool)]
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*allowed]}} | {
            "type": "allowed_tools",
            "mode": mode,
            "tools": [*allowed],
        }:
            names = set(map(_name, allowed))
            tools, choice = [tool for tool in tools if _name(tool) in names], mode
        case {"name": name}:
            choice = {"type": "function", "function": {"name": name}}
    for tool in tools:
        if (kind := tool.get("type", "function")) != "function":
            cause = f"the tool {str(kind)[:100]!r} is not a function, and visum runs no tools of its own"
            raise Refusal(400, f"{cause}. Leave it out.", "tools")
    return {"tools": {"tools": tools, "parallel_tool_calls": parallel}, "tool_choice": {"tool_choice": choice}}


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None
