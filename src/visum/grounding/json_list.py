"""Answers that are a JSON list with an object for each shape, often in a code fence."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from visum.grounding.convention import Convention
from visum.grounding.finding import Finding
from visum.media.resample import Size

_LABEL_KEYS = "text_content", "text", "label", "name"  # the first wins: beside read text, a label is only its kind
_FLAT_OBJECT = re.compile(r'\{(?:[^{}"\\]|"(?:[^"\\]|\\.)*+")*+\}', re.DOTALL)
_FENCE = re.compile("```(?:json)?")
_PUNCTUATION = "[], \t\r\n"
_WHOLE = "-?(0|[1-9][0-9]{0,4})"
_FRACTION = r"[01](\.[0-9]{1,8})?"
# White space and labels are bounded, so that a small model cannot write either for ever.
_RULES = r"""
start: ANSWER
ANSWER: S ("```" "json"? S VALUE S "```" | VALUE | NOTHING) S
VALUE: "[" S (ITEMS S)? "]" | OBJECT
OBJECT: "{" S (LABEL COMMA){0,2} SHAPE (COMMA LABEL){0,2} S "}"
SHAPE: SHAPE_KEY COLON "[" S COORDINATES S "]"
LABEL: LABEL_KEY COLON "\"" CHARACTER{0,500} "\""
CHARACTER: /[^"\\\x00-\x1f]|\\(["\\\/bfnrt]|u[0-9a-fA-F]{4})/
COMMA: " "? "," S
COLON: " "? ":" S
S: /[ \t\n]{0,20}/
"""


@dataclass(frozen=True, kw_only=True)
class JsonList(Convention):
    box_key: str = "bbox_2d"
    point_key: str = "point_2d"
    nothing: str = "[]"  # what the model writes, in place of an empty list, when it finds nothing

    def grammar(self, task: str) -> str:
        key, count = (self.point_key, 2) if task == "point" else (self.box_key, 4)
        terminals = {
            "ITEMS": "OBJECT" if task == "one" else "OBJECT (COMMA OBJECT)*",
            "SHAPE_KEY": f'/"{key}"/',
            "LABEL_KEY": f'/"({"|".join(_LABEL_KEYS)})"/',
            "COORDINATES": " COMMA ".join(["NUMBER"] * count),
            "NUMBER": f"/{_FRACTION if self.scale == 1 else _WHOLE}/",
            "NOTHING": json.dumps(self.nothing),
        }
        return _RULES + "\n".join(f"{name}: {terminal}" for name, terminal in terminals.items())

    def read(self, text: str, size: Size, view: Size) -> Iterator[Finding | str]:
        """Object by object, since a cut-off answer is not JSON."""
        if text.strip() == self.nothing:
            return
        end = 0
        for match in _FLAT_OBJECT.finditer(text):
            yield from _prose(text[end : match.start()])
            yield self._shape(match[0], size, view) or match[0]
            end = match.end()
        yield from _prose(text[end:])

    def _shape(self, text: str, size: Size, view: Size) -> Finding | None:
        try:
            fields = json.loads(text, parse_int=float, strict=False)
        except (ValueError, RecursionError):
            return None
        label = next((fields[key] for key in _LABEL_KEYS if isinstance(fields.get(key), str)), "")
        label = label.strip().encode(errors="replace").decode()  # an escape can spell half a surrogate pair
        for key, count in (self.box_key, 4), (self.point_key, 2):
            values = fields.get(key)
            if isinstance(values, list) and len(values) == count and all(map(_is_number, values)):
                return self.place(label, values, size, view)
        return None


def _is_number(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def _prose(stretch: str) -> Iterator[str]:
    """What lies between two objects, unless it is only the list's punctuation and its fence."""
    if rest := _FENCE.sub("", stretch).lstrip(_PUNCTUATION).rstrip():
        yield rest
