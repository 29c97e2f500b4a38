"""JSON schemas as Pydantic, Zod and people write them, put in the forms that llguidance enforces."""

import re
from typing import Any
from urllib.parse import quote

_ENFORCED_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_PYDANTIC_FORMATS: dict[str, dict[str, Any]] = {
    **{f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)},
    "base64": {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples", "discriminator")
_VALUES = "x-values"
_ANNOTATIONS = {"type", "title", "description"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "definitions"}
_LIMITING = re.compile(
    r"type|enum|const|\$ref|(any|one|all)Of|required|items|format|pattern|multipleOf|[a-z]*([Pp]roperties|Items)"
    r"|(min|max)(imum|Length)|exclusiveM..imum|propertyNames"
)
_LOOKAROUND = re.compile(r"(?<!\\)\(\?<?[=!]")


def stray_keys(root: dict[str, Any]) -> list[str]:
    """Where a dict is no schema at all, such as {"total": "number"}, the keys that were meant to count."""
    is_schema = any(map(_LIMITING.fullmatch, root))
    return [key for key in root if not (is_schema or key in _NOTES or key.startswith(("$", "x-")))]


class Schema:
    """`root` is changed in place."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root
        self.places: dict[str, str] = {}  # where each keyword first stands, as a JSON pointer
        self.repeats_allowed = False  # in an array that has uniqueItems
        self.untagged_choice = False  # a oneOf has no discriminator, so its choices may overlap
        self.stray_keys = stray_keys(root)
        self._visit(root, "#")

    def _visit(self, node: Any, place: str) -> None:
        if isinstance(node, list):
            for index, item in enumerate(node):
                self._visit(item, f"{place}/{index}")
        elif isinstance(node, dict):
            self._rewrite(node, place)
            for keyword, value in node.items():
                self.places.setdefault(keyword, place)
                if keyword in _BY_NAME and isinstance(value, dict):
                    for name, child in value.items():
                        self._visit(child, f"{place}/{keyword}/{_escaped(name)}")
                elif keyword not in _DATA:
                    self._visit(value, f"{place}/{_escaped(keyword)}")

    def _rewrite(self, node: dict[str, Any], place: str) -> None:
        if isinstance(node.get("uniqueItems"), bool):  # no grammar can say it
            self.repeats_allowed |= node.pop("uniqueItems")
        # To JSON Schema, a format that is not known is only a note.
        if isinstance(node.get("format"), str) and node["format"] not in _ENFORCED_FORMATS:
            for keyword, value in _PYDANTIC_FORMATS.get(node.pop("format"), {}).items():
                node.setdefault(keyword, value)
        if isinstance(choices := node.get("anyOf"), list):  # such as Pydantic's Decimal: a number will do
            node["anyOf"] = [choice for choice in choices if not _looks_around(choice)] or choices
        if "oneOf" in node:
            match node.get("discriminator"), node.get("required", []):
                case {"propertyName": str(tag)}, list(required):  # Pydantic needs the tag even if it has a default
                    node["required"] = required if tag in required else [*required, tag]
                case _:
                    self.untagged_choice = True
        if isinstance(node.get("propertyNames"), dict):
            self._spell_out_names(node, self._resolve(node["propertyNames"]), place)

    def _spell_out_names(self, node: dict[str, Any], names: dict[str, Any], place: str) -> None:
        """A dictionary's keys, if they are any strings, or a few given ones."""
        limits = {keyword: value for keyword, value in names.items() if keyword not in _ANNOTATIONS}
        if limits:
            keys = limits.get("enum", [limits.get("const")])
            plain = len(limits) == 1 and not node.keys() & {"properties", "patternProperties"}
            if not (plain and isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
                return
            # By reference, since copies inside copies would multiply.
            node[_VALUES] = node.get("additionalProperties", True)
            values = {"$ref": f"{place}/{_VALUES}"}
            node |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
        del node["propertyNames"]

    def _resolve(self, node: dict[str, Any]) -> dict[str, Any]:
        name = str(node.get("$ref")).removeprefix("#/$defs/")
        definitions = self.root.get("$defs")
        target = definitions.get(name) if isinstance(definitions, dict) and len(node) == 1 else None
        return target if isinstance(target, dict) else node


def _escaped(name: str) -> str:
    return quote(name.replace("~", "~0").replace("/", "~1"), safe="$")


def _looks_around(node: Any) -> bool:
    return isinstance(node, dict) and _LOOKAROUND.search(str(node.get("pattern", ""))) is not None
