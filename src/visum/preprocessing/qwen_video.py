"""Qwen's video: two frames a second, which pair up into patches that span both."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from visum.checkpoint.key_table import Reading, key
from visum.media.resample import Size
from visum.ops.tensor import Floats
from visum.preprocessing.plan import plan_within
from visum.preprocessing.smart_resize import SmartResize, smart_size, stated_area
from visum.preprocessing.video import FrameGroup, Stretch, VideoSampling, enclosed, with_text

VIDEO_TOKEN = "<|video_pad|>"
VIDEO_MARKER = f"<|vision_start|>{VIDEO_TOKEN}<|vision_end|>"


def _area_key(name: str, edge: str, default: int, gguf_default: int | Callable[[Any], int]) -> Any:
    return key(stated_area(name, edge), f"visum.video.{name}", default, gguf_default=gguf_default)


def _in_pairs(frames: Sequence[int]) -> list[tuple[int, int]]:
    """An odd count repeats its last frame."""
    return [(frames[index], frames[min(index + 1, len(frames) - 1)]) for index in range(0, len(frames), 2)]


def _torch_arange(count: int, step: float) -> Floats:
    """With its rounding on x86, which can move a frame by one: whole blocks of 16 step from a base for each 8."""
    places = np.arange(count)
    lanes = np.where(places < count // 16 * 16, places % 8, 0)
    return np.asarray(((places - lanes) * step).astype(np.float32) + lanes * step, np.float32)


@dataclass(frozen=True, kw_only=True)
class _QwenVideo(VideoSampling):
    only = {"num_frames": (), "cap_pixels_per_frame": (False,)}

    pictures: SmartResize
    fps: float = key("fps", "visum.video.fps", 2.0)
    min_frames: int = key("min_frames", "visum.video.min_frames", 4)
    max_frames: int = key("max_frames", "visum.video.max_frames", 768)

    def count(self, stretch: Stretch) -> int:
        total = len(stretch.frames)
        return min(max(int(total / float(stretch.rate) * self.fps), self.min_frames), self.max_frames, total)


@dataclass(frozen=True, kw_only=True)
class Qwen2Video(_QwenVideo):
    """Each frame has a picture's limits of area. The pairs follow one another on the time axis of M-RoPE."""

    min_pixels: int = _area_key("min_pixels", "shortest_edge", 100352, lambda read: read.pictures.min_pixels)
    max_pixels: int = _area_key("max_pixels", "longest_edge", 602112, lambda read: read.pictures.max_pixels)

    def plan(self, stretch: Stretch, budget: int | None) -> list[FrameGroup]:
        total, count = len(stretch.frames), self.count(stretch) // 2 * 2 or 1  # the reference refuses a lone frame
        frames = [stretch.frames[min(int(index), total - 1)] for index in _torch_arange(count, total / count)]
        sizing = replace(self.pictures, min_pixels=self.min_pixels, max_pixels=self.max_pixels)
        picture = plan_within(sizing, stretch.size, budget)
        picture = replace(picture, layout=(picture.tokens,), row_token=VIDEO_TOKEN)
        step = self.time_step(2 / (count / total * float(stretch.rate)))
        groups = [
            FrameGroup(pair, replace(picture, time=int(np.float32(index) * step) if index else None))
            for index, pair in enumerate(_in_pairs(frames))
        ]
        return enclosed(groups, *sizing.markers)

    def time_step(self, seconds: float) -> np.float32:
        """The positions from one pair to the next, which comes these seconds later."""
        return np.float32(1)


def _tokens_per_second(reading: Reading) -> float:
    return reading.files.section("vision").number("tokens_per_second", 4.0)


@dataclass(frozen=True, kw_only=True)
class Qwen25Video(Qwen2Video):
    tokens_per_second: float = key(_tokens_per_second, "visum.video.tokens_per_second", 2.0)  # as published

    def time_step(self, seconds: float) -> np.float32:
        return np.float32(self.tokens_per_second) * np.float32(seconds)


@dataclass(frozen=True, kw_only=True)
class _ClipResize(SmartResize):
    """Its limits of area are for all the frames together."""

    frames: int

    def enlarged(self, size: Size) -> Size:
        scale = max(self.unit / min(size), 1)
        return int(size[0] * scale), int(size[1] * scale)

    def reference_size(self, size: Size) -> Size:
        return smart_size(size, self.unit, self.min_pixels, self.max_pixels, self.frames)


@dataclass(frozen=True, kw_only=True)
class Qwen3Video(_QwenVideo):
    """Each pair is placed as a picture is, after its time in words."""

    min_pixels: int = _area_key("min_pixels", "shortest_edge", 131072, 4096)  # for GGUF, as published
    max_pixels: int = _area_key("max_pixels", "longest_edge", 786432, 25165824)

    def plan(self, stretch: Stretch, budget: int | None) -> list[FrameGroup]:
        indexes = np.linspace(0, len(stretch.frames) - 1, count := self.count(stretch)).round()
        sizing = _ClipResize(
            unit=self.pictures.unit,
            filter=self.pictures.filter,
            markers=self.pictures.markers,
            min_pixels=self.min_pixels,
            max_pixels=self.max_pixels,
            frames=2 * math.ceil(count / 2),
        )
        picture = replace(plan_within(sizing, stretch.size, budget), row_token=VIDEO_TOKEN)
        return [
            FrameGroup(pair, with_text(picture, f"<{sum(map(stretch.time_of, pair)) / 2:.1f} seconds>"))
            for pair in _in_pairs([stretch.frames[int(index)] for index in indexes])
        ]
