"""The vocabulary of Parallel Box Decoding."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BoxTokens:
    mask: int
    null: int
    end: int
    none: int
    box_start: int
    box_end: int
    label_start: int
    label_end: int
    coordinates: range
