"""Kimi-VL: fractions of each side, x first. It has no fixed form, so the prompts spell one out."""

from visum.grounding.json_list import JsonList

_FORM = ' Answer in JSON, as [{%s, "label": "..."}], with coordinates from 0 to 1. If there is none, answer [].'
_BOXES, _POINTS = _FORM % '"bbox_2d": [x1, y1, x2, y2]', _FORM % '"point_2d": [x, y]'

# As in Moonshot's demo, the fractions are of the picture itself, without the padding to whole tokens.
KIMI_VL = JsonList(
    prompts={
        "detect": "Locate every instance of: {}." + _BOXES,
        "one": "Locate {}." + _BOXES,
        "all": "Locate every instance of: {}." + _BOXES,
        "text": 'Locate the text "{}".' + _BOXES,
        "gui": "Locate {} on the screen." + _BOXES,
        "point": "Point to {}." + _POINTS,
    },
    scale=1,
)
