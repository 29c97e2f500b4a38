"""LocateAnything: `<ref>cat</ref><box><42><88><611><934></box>`, with a token for each thousandth of a side."""

import re

from visum.grounding.tagged import Tagged

# It has no grammar: it was trained on this form alone, and unchecked windows cannot follow one.
LOCATE_ANYTHING = Tagged(
    # The sentences that it was trained on, "matches" and "match" included.
    prompts={
        "detect": "Locate all the instances that matches the following description: {}.",
        "one": "Locate a single instance that matches the following description: {}.",
        "all": "Locate all the instances that match the following description: {}.",
        "text": "Please locate the text referred as {}.",
        "ocr": "Detect all the text in box format.",
        "gui": "Locate the region that matches the following description: {}.",
        "point": "Point to: {}.",
    },
    separator="</c>",
    specialist=True,
    # A label that lacks its </ref> ends where the next label or shape begins, so no text is scanned twice.
    pattern=re.compile(
        r"<ref>(?P<label>.*?)(?:</ref>|(?=<ref>|<box>(?:<[0-9]|[Nn]one)|\Z))"
        r"|<box>(?:(?P<coordinates>(?:(?:<(?:1000|[0-9]{1,3})>){2}){1,2})|[Nn]one)</box>",
        re.DOTALL,
    ),
    shape_start="<box>",
)
