"""A user's own variables for the chat template."""

import json
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from visum.errors import RequestError

if TYPE_CHECKING:
    from visum.families.base import Family

LONGEST_ARGUMENTS = 65_536  # characters and values together
DEEPEST_ARGUMENTS = 32
_RESERVED = {"messages", "add_generation_prompt", "bos_token", "eos_token"}
_RESERVED |= {"self", "range", "dict", "namespace", "cycler", "joiner", "raise_exception", "strftime_now"}  # Jinja's
_WORD = re.compile(r"[A-Za-z0-9_-]*")


def check_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, as JSON gives it back. Quick at any size."""
    if reserved := arguments.keys() & _RESERVED:
        raise RequestError(f"the template's {min(reserved)} is set by visum. Leave it out of the template arguments.")
    level: list[Any] = [arguments]
    size = 0
    for _ in range(DEEPEST_ARGUMENTS):
        size += sum(len(value) for value in level if isinstance(value, str | Mapping | list | tuple))
        if size > LONGEST_ARGUMENTS:
            raise RequestError(f"the template arguments pass the limit of {LONGEST_ARGUMENTS:,} characters. Cut them.")
        nested = [
            [*v, *v.values()] if isinstance(v, Mapping) else v for v in level if isinstance(v, Mapping | list | tuple)
        ]
        level = [value for container in nested for value in container]
    if level:
        raise RequestError(f"the template arguments are nested past the limit of {DEEPEST_ARGUMENTS}. Flatten them.")
    try:
        return dict(json.loads(json.dumps(dict(arguments), allow_nan=False, ensure_ascii=False).encode()))
    except (TypeError, ValueError) as error:
        raise RequestError(f"the template arguments must be JSON values ({error}). Correct them.") from None


def escape_arguments(family: "Family", arguments: Mapping[str, Any], also: Collection[str] = ()) -> dict[str, Any]:
    """With every string escaped like a message's text, but for single words, which a template may compare."""
    tokenizer = family.tokenizer

    def escaped(value: Any) -> Any:
        if isinstance(value, dict):
            return {escaped(key): escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(escaped, value))
        if isinstance(value, str) and not _WORD.fullmatch(value):
            return tokenizer.literal(value, also=(family.image_marker, *also))
        return value

    return {name: escaped(value) for name, value in arguments.items()}
