"""A Pydantic class as a schema, and an answer as its instance. Pydantic is imported only by whoever made the class."""

import json
from collections.abc import Mapping
from typing import Any, get_origin

from visum.errors import RequestError

_MOST_PROBLEMS = 5  # in a message


class ClassSchema(dict[str, Any]):
    """The JSON schema of a class, which is all that anything but `parse` needs of it."""

    source: Any


def as_schema(given: Any) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    if get_origin(given):
        raise RequestError(f"schema is the type {given}. Give it as a Pydantic model's class: RootModel[{given}].")
    if not (isinstance(given, type) and hasattr(given, "model_json_schema")):
        kind = f"the class {given.__name__}" if isinstance(given, type) else f"an instance of {type(given).__name__}"
        raise RequestError(f"schema must be a mapping or a Pydantic model's class, not {kind}.")
    try:
        schema = ClassSchema(given.model_json_schema())
    except Exception as error:  # Pydantic's own, or any from the class's hooks
        cause = str(error).partition("\n")[0].rstrip(".")
        raise RequestError(f"{given.__name__} has no JSON schema ({cause}). Give its fields JSON types.") from error
    # Pydantic would drop other keys, and a small model that may write them goes on inventing them.
    for node in (schema, *schema.get("$defs", {}).values()):
        if "properties" in node:
            node.setdefault("additionalProperties", False)
    schema.source = given
    return schema


def parse(schema: Mapping[str, Any], text: str, cut_short: str | None) -> Any:
    """`cut_short` says why the text may be unfinished, with the remedy."""
    try:
        value, end = json.JSONDecoder().raw_decode(text := text.lstrip())  # `special` leaves an end token after it
        finished = not (cut_short and text[end - 1].isdigit())
    except (ValueError, RecursionError):
        finished = False
    if not finished:
        raise RequestError(f"the answer cannot be parsed: {cut_short or 'it is not JSON'}. Its text is in `text`.")
    if not isinstance(schema, ClassSchema):
        return value
    from pydantic import ValidationError

    try:
        return schema.source.model_validate_json(text[:end])
    except ValidationError as error:
        problems = [f"{_path(problem['loc'])}: {problem['msg']}" for problem in error.errors()[:_MOST_PROBLEMS]]
        raise RequestError(
            f"the answer fits the schema of {schema.source.__name__} and fails its validation "
            f"({'; '.join(problems)}). Its text is in `text`."
        ) from error


def _path(steps: tuple[int | str, ...]) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return path.removeprefix(".") or "as a whole"
