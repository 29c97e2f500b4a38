"""The plan for one picture, and the base of each family's preprocessing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from visum.checkpoint.key_table import KeyTable, choice, key
from visum.errors import RequestError
from visum.media.resample import Filter, Size
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes, Floats

_FILTER_NUMBERS: dict[int, Filter] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's
_FILTER_KEY = "image_resize_algo"


@dataclass(frozen=True)
class ImagePlan:
    """What follows from a picture's size alone."""

    layout: tuple[str | int, ...]  # prompt text, and numbers of image rows
    views: tuple[Size, ...]
    cut: Callable[[Bytes, HostBackend], list[Bytes]]  # the picture's pixels to those of its views
    arrange: Callable[[Floats], Floats] = lambda rows: rows  # the views' projected rows to the prompt's
    grid: tuple[int, int] | None = None  # rows and columns of tokens, if they take positions on those axes (M-RoPE)
    time: int | None = None  # for a video's later frames that share the first's place there: how much later they are
    row_token: str | None = None  # stands for each row in `prompt_ids`, if not the family's image token

    @property
    def tokens(self) -> int:
        return sum(entry for entry in self.layout if isinstance(entry, int))


@dataclass(frozen=True, eq=False)
class LowDetail:
    """In a prompt, a picture that gets only its family's small budget. It is no part of the public interface."""

    source: Bytes | bytes  # its pixels, or its file


@dataclass(frozen=True, kw_only=True)
class Preprocessing(KeyTable):
    """A family's settings for pictures, which `visum info` shows."""

    section = "processor"

    @property
    def small_budget(self) -> int:
        """The tokens of a picture in low detail. With 32 pixels to a token, this is OpenAI's 512x512."""
        return 256

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        """The reference's plan, then ever cheaper ones, as far as they may be needed to meet the budget of tokens."""
        raise NotImplementedError

    def edge_sizes(self) -> list[Size]:
        """Sizes at which its rounding or tiling changes, for `visum verify --sweep`."""
        return []


def filter_key(default: Filter) -> Any:
    """The field that holds the resize filter."""
    return key(
        choice("resample", _FILTER_NUMBERS),
        choice(_FILTER_KEY, {name: name for name in _FILTER_NUMBERS.values()}),
        default,
        write=lambda settings: {_FILTER_KEY: settings.filter},
    )


def plan_within(preprocessing: Preprocessing, size: Size, budget: int | None) -> ImagePlan:
    least = None
    for plan in preprocessing.plans(size, budget):
        if budget is None or plan.tokens <= budget:
            return plan
        least = min(plan.tokens, least or plan.tokens)
    raise RequestError(
        f"this model needs at least {least} tokens for a {size[0]}x{size[1]} picture, and the limit is {budget}. "
        "Raise --image-max-tokens or leave it out."
    )


def low_detail_plan(preprocessing: Preprocessing, size: Size, budget: int | None) -> ImagePlan:
    """Within the small budget as well. If no plan is that small, the cheapest."""
    small, costs = preprocessing.small_budget, []
    for plan in preprocessing.plans(size, small):
        costs.append(max(plan.tokens, small))
        if plan.tokens <= small:
            break
    return plan_within(preprocessing, size, min(*costs, budget or costs[0]))


def cut_tiles(pixels: Bytes, side: int) -> list[Bytes]:
    """Square tiles, row by row."""
    height, width, _ = pixels.shape
    return [pixels[y : y + side, x : x + side] for y in range(0, height, side) for x in range(0, width, side)]
