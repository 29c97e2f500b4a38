"""The options `tools`, `tool_choice` and `parallel_tool_calls`."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from visum.engine.schemas import stray_keys
from visum.errors import RequestError

if TYPE_CHECKING:
    from visum.engine.options import Options

MOST_TOOLS = 512
LONGEST_JSON = 1_000_000  # characters and values together, of all the tools or of one call's arguments
DEEPEST_JSON = 64
NAME = re.compile(r"[\w.:/-]{1,128}")  # OpenAI's, Anthropic's and MCP's names, and none that a format must escape
_MODES = ("auto", "none", "required")


def check_tool_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with the tools in OpenAI's outer form. With no tools, the other two are left out."""
    tools, choice = given.get("tools", ()), given.get("tool_choice", "auto")
    if not isinstance(tools, list | tuple):
        raise RequestError(f"tools must be a list of function definitions, not {type(tools).__name__}.")
    if len(tools) > MOST_TOOLS:
        raise RequestError(f"there are {len(tools):,} tools, and the limit is {MOST_TOOLS}. Offer fewer.")
    if any(callable(tool) or (isinstance(tool, Mapping) and callable(tool.get("parameters"))) for tool in tools):
        raise RequestError(
            'the tools must be JSON values, not functions or classes. Write {"name": ..., "parameters": ...}, with a '
            "JSON schema as the parameters, such as a Pydantic class's model_json_schema()."
        )
    tools = [_check_tool(tool, f"tools[{index}]") for index, tool in enumerate(json_copy(tools, "the tools"))]
    names = [tool["function"]["name"] for tool in tools]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise RequestError(f"two tools are named {repeated[0]}. Give each a name of its own.")
    match choice:
        case "required" if not tools:
            raise RequestError('tool_choice is "required", and there are no tools. Give some.')
        case str() if choice in _MODES:
            pass
        case {"function": {"name": str(name)}}:
            if name not in names:
                raise RequestError(f"tool_choice names {name[:128]!r}, which is not among the tools. Add it to them.")
            choice = {"type": "function", "function": {"name": name}}
        case _:
            raise RequestError(
                'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}, '
                f"not {repr(choice)[:100]}."
            )
    if not tools:
        return {name: given[name] for name in given if name not in ("tools", "tool_choice", "parallel_tool_calls")}
    return {**given, "tools": tools, "tool_choice": choice}


def _check_tool(tool: Any, place: str) -> dict[str, Any]:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise RequestError(f'{place} is not a function. Write {{"type": "function", "function": {{"name": ...}}}}.')
    if "function" not in tool:
        tool = {"function": {key: value for key, value in tool.items() if key != "type"}}
    function = tool["function"]
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and NAME.fullmatch(name)):
        raise RequestError(f"{place} needs a name of 1 to 128 letters, digits and the signs _ - . : and /.")
    function = {key: value for key, value in function.items() if value is not None}
    if not isinstance(function.get("description", ""), str):
        raise RequestError(f"the description of the tool {name} must be a string.")
    schema = function.get("parameters", {})
    if not isinstance(schema, dict) or schema.get("type") not in (None, "object", "OBJECT", ["object"]):
        raise RequestError(f'the parameters of the tool {name} must be a JSON schema of "type": "object".')
    if stray := stray_keys(schema):
        raise RequestError(
            f"the parameters of the tool {name} are no JSON schema: {stray[0][:40]!r} is not one of its keywords. "
            'For fields, write {"type": "object", "properties": {...}, "required": [...]}.'
        )
    if "input_schema" in function:
        raise RequestError(f"the tool {name} has an input_schema. Give it as its parameters.")
    return {**({} if "type" in tool else {"type": "function"}), **tool, "function": function}  # in the given order


def json_copy(value: Any, what: str) -> Any:
    """As JSON gives it back, if it is within the limits. Quick at any size."""
    level, size = [value], 0
    for _ in range(DEEPEST_JSON):
        size += sum(len(item) for item in level if isinstance(item, str | Mapping | list | tuple))
        if size > LONGEST_JSON:
            raise RequestError(f"{what} pass the limit of {LONGEST_JSON:,} characters. Cut them.")
        nested = ([*v, *v.values()] if isinstance(v, Mapping) else v for v in level)
        level = [item for container in nested if isinstance(container, list | tuple) for item in container]
    if level:
        raise RequestError(f"{what} are nested past the limit of {DEEPEST_JSON} levels. Flatten them.")
    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError) as error:
        raise RequestError(f"{what} must be JSON values ({error}). Correct them.") from None


def must_call(options: "Options") -> bool:
    return options.get("tool_choice", "auto") not in ("auto", "none")


def callable_functions(options: "Options") -> list[dict[str, Any]]:
    """The inner definitions of those that `tool_choice` leaves."""
    functions, choice = [tool["function"] for tool in options.get("tools") or ()], options.get("tool_choice")
    if isinstance(choice, Mapping):
        return [function for function in functions if function["name"] == choice["function"]["name"]]
    return [] if choice == "none" else functions
