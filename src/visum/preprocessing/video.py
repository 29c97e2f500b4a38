"""The plan for a video, and the base of each family's sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from visum.checkpoint.key_table import KeyTable
from visum.checkpoint.model_files import ModelFiles
from visum.media.resample import Size
from visum.preprocessing.plan import ImagePlan, Preprocessing, low_detail_plan, plan_within

if TYPE_CHECKING:
    from fractions import Fraction

# Frames pass through the pictures' resizing and normalisation, so a video processor must agree on these.
_SHARED_KEYS = (
    *("resample", "image_mean", "image_std", "rescale_factor", "do_rescale", "do_normalize", "do_resize"),
    *("patch_size", "temporal_patch_size", "merge_size", "max_image_size"),
)


class Stretch(NamedTuple):
    """A part of a clip, or all of it. It is sampled as a clip of its own, and keeps its times."""

    frames: range
    rate: "Fraction"
    size: Size
    clip_seconds: float

    @property
    def seconds(self) -> float:
        return float(len(self.frames) / self.rate)

    def time_of(self, frame: int) -> float:
        return frame / float(self.rate)


class FrameGroup(NamedTuple):
    """Frames that the tower takes as one picture: a single one, or the two of a temporal patch."""

    frames: tuple[int, ...]
    plan: ImagePlan  # its layout has the text that goes with them, and it cuts each of them alike


@dataclass(frozen=True, kw_only=True)
class VideoSampling(KeyTable):
    """A family's settings for video. This one is for those that have none: frames become small pictures."""

    section = "video"

    pictures: Preprocessing
    fps: float = 1.0
    max_frames: int = 64

    @classmethod
    def beside(cls, pictures: Preprocessing, files: ModelFiles) -> Self:
        """From the model's files."""
        stated = files.section("processor").values
        for name in () if files.is_gguf else _SHARED_KEYS:
            if stated.get(name) is not None:
                files.section("video").require(name, stated[name])
        return cls.read(files, pictures=pictures)

    def plan(self, stretch: Stretch, budget: int | None) -> list[FrameGroup]:
        """`budget` limits each group's tokens."""
        picture = (plan_within if budget else low_detail_plan)(self.pictures, stretch.size, budget)
        total = len(stretch.frames)
        count = min(math.ceil(self.fps * stretch.seconds), self.max_frames, total)
        frames = [stretch.frames[(2 * index + 1) * total // (2 * count)] for index in range(count)]
        labelled = (with_text(picture, f"Frame at {stretch.time_of(frame):.1f} s: ", "\n") for frame in frames)
        groups = [FrameGroup((frame,), plan) for frame, plan in zip(frames, labelled, strict=True)]
        return enclosed(groups, "Frames of a video:\n", "")


def with_text(plan: ImagePlan, before: str, after: str = "") -> ImagePlan:
    return replace(plan, layout=(before, *plan.layout, after))


def enclosed(groups: Sequence[FrameGroup], opening: str, closing: str) -> list[FrameGroup]:
    """With text before the first and after the last."""
    groups = [groups[0]._replace(plan=with_text(groups[0].plan, opening)), *groups[1:]]
    return [*groups[:-1], groups[-1]._replace(plan=with_text(groups[-1].plan, "", closing))]
