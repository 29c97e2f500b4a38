"""Gemma 4: `[{"box_2d": [y1, x1, y2, x2], "label": "cat"}]`, in thousandths."""

from visum.grounding.json_list import JsonList

_DETECT = "detect {}, output only ```json"  # from Google's guide to image understanding

GEMMA4 = JsonList(
    prompts={
        "detect": _DETECT,
        "one": _DETECT,
        "all": _DETECT.format("all {}"),
        "text": _DETECT.format('the text "{}"'),
        "gui": _DETECT.format("{} on the screen"),
        # The guide shows no points, so this asks for Gemini's form.
        "point": 'Point to {}. Answer in JSON, as [{"point": [y, x], "label": "..."}], with y and x from 0 to 1000.',
    },
    separator=" and ",
    y_first=True,
    box_key="box_2d",
    point_key="point",
)
