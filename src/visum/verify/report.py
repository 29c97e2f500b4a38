"""What a verification found."""

import math
from dataclasses import dataclass
from typing import Any

from visum.verify.stages import Stage


@dataclass(frozen=True)
class PictureReport:
    name: str
    size: tuple[int, int]
    stages: list[Stage]
    cause: str | None  # of the first stage that differs

    @property
    def first(self) -> Stage | None:
        return next((stage for stage in self.stages if not stage.matches), None)


@dataclass(frozen=True)
class Report:
    model: str
    precision: str
    backend: dict[str, str]
    reference: str
    notes: list[str]
    left_out: list[str]  # stages; the notes say why
    pictures: list[PictureReport]

    @property
    def first(self) -> tuple[PictureReport, Stage] | None:
        """The earliest stage that differs for any picture."""
        differing = [(picture, picture.first) for picture in self.pictures if picture.first]
        return min(differing, key=lambda pair: pair[0].stages.index(pair[1]), default=None)

    def as_json(self) -> dict[str, Any]:
        first = self.first
        return {
            "matches": first is None,
            "first_difference": first and {"picture": first[0].name, "stage": first[1].name, "cause": first[0].cause},
            "model": self.model,
            "precision": self.precision,
            "backend": self.backend,
            "reference": self.reference,
            "notes": self.notes,
            "left_out": self.left_out,
            "pictures": [
                {"name": each.name, "size": each.size, "cause": each.cause, "stages": list(map(_stage, each.stages))}
                for each in self.pictures
            ],
        }


def _stage(stage: Stage) -> dict[str, Any]:
    return {
        "stage": stage.name,
        "matches": stage.matches,
        "error": stage.error if math.isfinite(stage.error) else None,
        "tolerance": stage.tolerance,
        "detail": stage.detail,
    }
