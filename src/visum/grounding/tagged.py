"""Answers in which a tagged label comes before its tagged shapes.

Tags that are control tokens must be among the family's `answer_tokens`, or the text will lack them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from visum.grounding.convention import Convention
from visum.grounding.finding import Finding
from visum.media.resample import Size


@dataclass(frozen=True, kw_only=True)
class Tagged(Convention):
    # Matches a `label`, a shape's `coordinates`, or with neither group the model's way to say "none".
    pattern: re.Pattern[str]
    shape_start: str

    def read(self, text: str, size: Size, view: Size) -> Iterator[Finding | str]:
        label, unused_label, end = "", "", 0
        for match in self.pattern.finditer(text):
            # A label is reported, with whatever follows it, only if no shape comes before the next label.
            if match["label"] is None:
                yield from self._skipped(text[end : match.start()])
                unused_label = ""
                if match["coordinates"]:
                    yield self.place(label, [int(n) for n in re.findall("-?[0-9]+", match["coordinates"])], size, view)
            else:
                yield from self._skipped(unused_label + text[end : match.start()])
                label, unused_label = match["label"].strip(), match[0]
            end = match.end()
        yield from self._skipped(unused_label + text[end:])

    def _skipped(self, stretch: str) -> Iterator[str]:
        return filter(None, map(str.strip, re.split(f"(?={re.escape(self.shape_start)})", stretch)))
