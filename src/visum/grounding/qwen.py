"""Qwen's three conventions. The JSON prompts follow the grounding and OCR cookbooks in QwenLM/Qwen3-VL."""

import re
from dataclasses import dataclass, replace

from visum.grounding.json_list import JsonList
from visum.grounding.tagged import Tagged

_CATEGORIES = (
    'Locate every instance that belongs to the following categories: "{}". Report bbox coordinates in JSON format.'
)
_OUTLINE = "Outline the position of each {} and output all the coordinates in JSON format."

# [{"bbox_2d": [x1, y1, x2, y2], "label": "cat"}], in thousandths. Qwen3.5 writes the same.
QWEN3_VL = JsonList(
    prompts={
        "detect": _CATEGORIES,
        "one": "Locate {}, output its bbox coordinates using JSON format.",
        "all": _CATEGORIES,
        "text": 'Locate the text "{}", report the bbox coordinates in JSON format.',
        "ocr": "Spotting all the text in the image with line-level, and output in JSON format.",
        "gui": "Locate {} on the screen, output its bbox coordinates using JSON format.",
        "point": "Locate {} in this image. Output the point coordinates in JSON format.",
    },
    nothing="There are none.",
)

# The same JSON, in pixels of the resized picture.
QWEN2_5_VL = replace(QWEN3_VL, prompts={**QWEN3_VL.prompts, "detect": _OUTLINE, "all": _OUTLINE}, scale=None)

_CORNER = r"\( ?-?[0-9]{1,4}, ?-?[0-9]{1,4}\)"
_CORNERS = f"{_CORNER}, ?{_CORNER}"
_GAP = r"[ ,;.\n]{1,4}(and )?"
_NOTHING = r"There (is|are) no[^\n.<]{0,200}\.?"
_RULES = rf"""
label: <|object_ref_start|> /[^\n]{{1,500}}/ <|object_ref_end|> " "?
box: <|box_start|> /{_CORNERS}/ <|box_end|> /{_GAP}/?
NOTHING: /{_NOTHING}/
"""


@dataclass(frozen=True, kw_only=True)
class _BoxMarkers(Tagged):
    def grammar(self, task: str) -> str:
        return f"start: (label? box){'?' if task == 'one' else '*'} | NOTHING{_RULES}"


# <|object_ref_start|>cat<|object_ref_end|><|box_start|>(x1,y1),(x2,y2)<|box_end|>, in thousandths. It has no points.
QWEN2_VL = _BoxMarkers(
    prompts={
        "detect": "Detect the bounding boxes of every {}.",
        "one": "Detect the bounding box of {}.",
        "all": "Detect the bounding boxes of every {}.",
        "text": 'Detect the bounding box of the text "{}".',
        "gui": "Detect the bounding box of {} on the screen.",
    },
    pattern=re.compile(
        r"<\|object_ref_start\|>(?P<label>.*?)(?:<\|object_ref_end\|>|(?=<\|(?:object_ref|box)_start\|>|\Z))"
        rf"|<\|box_start\|>(?P<coordinates>{_CORNERS})<\|box_end\|>(?:{_GAP})?"
        rf"|\A{_NOTHING}\Z",
        re.DOTALL,
    ),
    shape_start="<|box_start|>",
)
