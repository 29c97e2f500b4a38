"""A function's JSON schema, read leniently: what is malformed or unknown allows any value, and is never an error."""

from collections.abc import Iterator
from functools import reduce
from itertools import islice, product
from typing import Any, TypeAlias
from urllib.parse import unquote

Subschema: TypeAlias = dict[str, Any]
KINDS = ("string", "number", "integer", "boolean", "null", "array", "object")
_MOST_STEPS = 2000  # through the references and combinations of one value
_DEEPEST = 32
_MOST_CHOICES = 256
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_STRICTER = dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max)
_STRICTER |= dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min)


def choices_of(schema: Any, root: Subschema) -> list[Subschema]:
    """Schemas with no reference or combination at their top. A value fits if it fits one of them."""
    steps = iter(range(_MOST_STEPS))

    def expand(node: Any, depth: int) -> list[Subschema]:
        if not isinstance(node, dict) or depth > _DEEPEST or next(steps, None) is None:
            return [{}]
        factors = [[{keyword: value for keyword, value in node.items() if keyword not in _COMBINING}]]
        if "$ref" in node:
            factors.append(expand(_resolve(node["$ref"], root), depth + 1))
        factors += [expand(part, depth + 1) for part in listed(node, "allOf")[:_MOST_CHOICES]]
        for keyword in "anyOf", "oneOf":
            if parts := listed(node, keyword)[:_MOST_STEPS]:
                factors.append([choice for part in parts for choice in expand(part, depth + 1)])
        most = max(_MOST_CHOICES, *map(len, factors))
        return [reduce(_merge, parts) for parts in islice(product(*factors), most)]

    return expand(schema, 0)


def kinds_of(choice: Subschema) -> list[str]:
    declared = choice.get("type")
    kinds = [kind for kind in KINDS if kind == declared or kind in listed(choice, "type")]
    if not kinds:
        kinds = ["object"] if "properties" in choice else ["array"] if "items" in choice else list(KINDS)
    return [*kinds, "null"] if choice.get("nullable") is True and "null" not in kinds else kinds


def constants_of(choice: Subschema) -> list[Any]:
    """The only values that it allows, if it names them."""
    constants = [choice["const"]] if "const" in choice else listed(choice, "enum")
    return [*constants, None] if constants and choice.get("nullable") is True else constants


def kind_of(value: Any) -> str:
    kinds = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def properties_of(choice: Subschema) -> dict[str, Any]:
    return properties if isinstance(properties := choice.get("properties"), dict) else {}


def listed(choice: Subschema, keyword: str) -> list[Any]:
    return value if isinstance(value := choice.get(keyword), list) else []


def count_of(choice: Subschema, keyword: str, most: int) -> int | None:
    """A length, unless it is too large to matter."""
    value = choice.get(keyword)
    return int(value) if isinstance(value, int | float) and 0 <= value <= most else None


def every_key(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        yield from node
        yield from (key for key in listed(node, "required") if isinstance(key, str))
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from every_key(child)


def _resolve(reference: Any, root: Subschema) -> Any:
    """Only within the schema itself."""
    start, *path = str(reference).split("/")
    node: Any = root if start == "#" else None
    for step in path:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _merge(first: Subschema, second: Subschema) -> Subschema:
    merged = first | second
    for keyword in first.keys() & second.keys():
        one, other = first[keyword], second[keyword]
        if keyword == "properties" and isinstance(one, dict) and isinstance(other, dict):
            merged[keyword] = one | other | {key: {"allOf": [one[key], other[key]]} for key in one if key in other}
        elif keyword == "required":
            merged[keyword] = [*listed(first, keyword), *listed(second, keyword)]
        elif keyword == "type":
            merged[keyword] = [kind for kind in kinds_of(first) if kind in kinds_of(second)] or other
        elif keyword in _STRICTER and isinstance(one, int | float) and isinstance(other, int | float):
            merged[keyword] = _STRICTER[keyword](one, other)
    return merged
