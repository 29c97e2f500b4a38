"""Parallel Box Decoding: from a block's six distributions to a frame, and from a frame to output."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Literal

from visum.engine.sampling import Distribution, likeliest
from visum.grounding.box_tokens import BoxTokens

BLOCK = 6
DOUBTFUL = -1  # in a frame: a coordinate that hybrid mode leaves to ordinary decoding
After = Literal["block", "token", "stop"]


def read_frame(
    slots: Sequence[Distribution], vocabulary: BoxTokens, pick: Callable[[Distribution], int], *, hybrid: bool
) -> list[int]:
    """The first rule that fits. `pick` is a slot's own choice."""
    v = vocabulary

    def chance(slot: int, *tokens: int) -> float:
        return sum(float(slots[slot][1][slots[slot][0] == token].sum()) for token in tokens)

    ranked = [tokens[likeliest(probabilities, 5)].tolist() for tokens, probabilities in slots]
    # The reference's box rule never looks at slot 0, and so can turn "stop" into one more box, again and again.
    if ranked[0][0] in (v.end, v.null):
        return [v.end]

    nulls_follow = chance(3, v.null) > 0.1 and chance(4, v.null) > 0.1
    if chance(0, v.box_start) >= 0.7 and chance(1, v.none) > 0.2 and chance(2, v.box_end) > 0.2 and nulls_follow:
        return [v.box_start, v.none, v.box_end, v.null, v.null, v.null]

    coordinates = [[token for token in tokens[:4] if token in v.coordinates] for tokens in ranked[1:5]]
    if chance(5, v.box_end, v.null, v.end) >= 0.2 and all(coordinates):
        corners = [
            DOUBTFUL if hybrid and chance(slot, options[0]) < 0.9 and max(options) - min(options) > 60 else options[0]
            for slot, options in enumerate(coordinates, 1)
        ]
        return [v.box_start, *corners, v.box_end]

    words = [[token for token in tokens if token not in v.coordinates] for tokens in ranked[1:]]
    if chance(0, v.label_start) >= 0.6 and all(words):
        return [v.label_start, *(options[0] for options in words)]
    return [pick(slot) for slot in slots]


def use_frame(frame: Sequence[int], vocabulary: BoxTokens, *, hybrid: bool) -> tuple[list[int], After]:
    """The tokens to append, and how decoding goes on."""
    v = vocabulary
    if frame[0] in (v.null, v.end):
        return [v.end], "stop"
    if frame[0] != v.box_start:
        text = list(takewhile(lambda token: token != v.null, frame))
        return text[:-1] if text[-2:] == [v.label_end] * 2 else text, "block"
    if frame[1] == v.none:
        return [v.box_start, v.none, v.box_end], "block"
    coordinates = list(takewhile(lambda token: token in v.coordinates, frame[1:5]))
    if len(coordinates) in (2, 4) and frame[len(coordinates) + 1] == v.box_end:
        return [v.box_start, *coordinates, v.box_end], "block"
    return ([v.box_start, *coordinates], "token") if hybrid else (list(frame), "block")
