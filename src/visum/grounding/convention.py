"""How a family is asked for boxes, and how it writes them. A family names one as `Family.grounding`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from visum.grounding.finding import Finding
from visum.grounding.query import Query
from visum.media.resample import Size


@dataclass(frozen=True, kw_only=True)
class Convention(ABC):
    prompts: Mapping[str, str]  # for each task that the family can do, with {} in the phrases' place
    separator: str = ", "  # between phrases
    scale: int | None = 1000  # the coordinate of the right and bottom edges. None: pixels of the resized picture
    y_first: bool = False
    specialist: bool = False  # locating is the model's main use, and its own settings suit that

    def prompt(self, query: Query) -> str:
        return self.prompts[query.task].replace("{}", self.separator.join(query.phrases))

    def grammar(self, task: str) -> str | None:
        """In Lark. It must allow all that the model would write by itself, or it forces unlikely tokens."""
        return None

    @abstractmethod
    def read(self, text: str, size: Size, view: Size) -> Iterator[Finding | str]:
        """The whole shapes in any text, and as strings the parts that are none.

        `size` is the upright picture's width and height, and `view` is what it was resized to.
        """

    def place(self, label: str, coordinates: Sequence[float], size: Size, view: Size) -> Finding:
        """Two or four of the model's numbers, as a shape inside the picture."""
        xs, ys = (
            [_pixels(value, self.scale or view[axis], size[axis]) for value in coordinates[axis ^ self.y_first :: 2]]
            for axis in (0, 1)
        )
        if len(coordinates) == 2:
            return Finding(label, point=(xs[0], ys[0]))
        return Finding(label, box=(min(xs), min(ys), max(xs), max(ys)))  # swapped corners still name one rectangle


def _pixels(value: float, edge: int, side: int) -> float:
    return round(min(max(0, value), edge) * side / edge, 3)
