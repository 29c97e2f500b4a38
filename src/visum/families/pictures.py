"""How a picture becomes views for the tower and a stretch of the prompt."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.settings import Settings
from visum.errors import RequestError
from visum.media.resample import Filter, Size
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes, Floats

_FILTER_NUMBERS: dict[int, Filter] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's
RESIZE_KEY = "clip.vision.image_resize_algo"


@dataclass(frozen=True)
class ImagePlan:
    """What follows from a picture's size alone."""

    layout: tuple[str | int, ...]  # prompt text, and numbers of image rows
    views: tuple[Size, ...]
    cut: Callable[[Bytes, HostBackend], list[Bytes]]  # the picture's pixels to those of its views
    arrange: Callable[[Floats], Floats] = lambda rows: rows  # the views' projected rows to the prompt's

    @property
    def tokens(self) -> int:
        return sum(entry for entry in self.layout if isinstance(entry, int))


class Preprocessing(Protocol):
    """A frozen dataclass of settings, which `visum info` shows."""

    def plans(self, size: Size, budget: int | None) -> Iterator[ImagePlan]:
        """The reference's plan, then ever cheaper ones, as far as they may be needed to meet the budget of tokens."""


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


def cut_tiles(pixels: Bytes, side: int) -> list[Bytes]:
    """Square tiles, row by row."""
    height, width, _ = pixels.shape
    return [pixels[y : y + side, x : x + side] for y in range(0, height, side) for x in range(0, width, side)]


def processor_settings(checkpoint: Checkpoint) -> Settings:
    """The image processor's settings, from either of their homes. config.json's copies of them are stale."""
    processor = checkpoint.settings("processor_config.json")
    nested = "image_processor" in processor
    return processor.section("image_processor") if nested else checkpoint.settings("preprocessor_config.json")


def normalisation(settings: Settings, mean: Any = (0.5,) * 3, std: Any = (0.5,) * 3) -> dict[str, Any]:
    """The tower's `mean` and `std`, with the processor's rescaling folded in."""
    rescale = 255 * settings.number("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 255
    mean, std = settings.numbers("image_mean", mean), settings.numbers("image_std", std)
    if not settings.flag("do_normalize", True):
        mean, std = (0,), (1,)
    if rescale <= 0:
        settings.require("rescale_factor", 1 / 255)
    return {
        name: tuple(value / rescale for value in values) * (3 if len(values) == 1 else 1)
        for name, values in (("mean", mean), ("std", std))
    }


def checkpoint_filter(settings: Settings, default: Filter) -> Filter:
    settings.require("resample", *_FILTER_NUMBERS)
    return _FILTER_NUMBERS[settings.integer("resample")] if "resample" in settings else default


def gguf_filter(metadata: Settings, default: Filter) -> Filter:
    metadata.require(RESIZE_KEY, *_FILTER_NUMBERS.values())
    return next(name for name in _FILTER_NUMBERS.values() if name == metadata.string(RESIZE_KEY, default))
