"""One thing that a model found."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finding:
    """A box or a point, in pixels from the top left of the upright picture."""

    label: str  # empty if the model gave none
    box: tuple[float, float, float, float] | None = None  # left, top, right, bottom
    point: tuple[float, float] | None = None

    def as_json(self) -> dict[str, Any]:
        if self.box:
            return {"label": self.label, "box": list(self.box)}
        return {"label": self.label, "point": list(self.point or ())}
