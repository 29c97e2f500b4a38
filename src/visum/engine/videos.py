"""A prompt's videos: which frames each shows within the context, and their views."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from visum.errors import ModelError, RequestError
from visum.families.base import Family
from visum.media.clip import Clip
from visum.media.video import MOST_SAMPLED_FRAMES, Video, open_video
from visum.ops.backend import HostBackend
from visum.ops.tensor import Bytes
from visum.preprocessing.video import FrameGroup, Stretch, VideoSampling

_ANSWER_TOKENS = 256  # left free, or a sixteenth of a small context
_MOST_REDUCED_TOKENS = 16384  # once the reference's frames are given up, more would only add hours


@dataclass(frozen=True)
class PlannedVideo:
    clip: Clip
    groups: list[FrameGroup]
    tokens: int  # its text's too

    def key(self, group: FrameGroup) -> bytes:
        """Of a group's rows. It needs no pixels, so rows that are cached cost no decoding."""
        return hashlib.sha256(repr((self.clip.identity, group.frames, group.plan.views)).encode()).digest()

    def views(self, groups: Sequence[FrameGroup], host: HostBackend) -> Iterator[list[Bytes]]:
        """Each group's. One frame at a time is held at full size. A pair's views have six channels."""
        if not groups:
            return
        with closing(self.clip.frames([frame for group in groups for frame in group.frames])) as frames:
            for group in groups:
                cut = [group.plan.cut(next(frames), host) for _ in group.frames]
                yield [np.concatenate(alike, axis=2) for alike in zip(*cut, strict=True)]
            next(frames, None)  # the decoder is then kept for the next clip


def plan_videos(
    family: Family, videos: Sequence[Video], budget: int | None, context: int, taken: int
) -> list[PlannedVideo]:
    """The reference's frames if they fit beside the `taken` tokens, and else smaller and fewer.

    What they then get is a share of the context, not what is left of it, so another question sees the same frames.
    """
    if not family.takes_video:
        warnings.warn(
            f"this {family.name} model was not made for video, so it gets sampled frames as pictures. "
            "SmolVLM2 and the Qwen models take video.",
            stacklevel=2,
        )
    names = [None] if len(videos) == 1 else [f"video {number}" for number in range(1, len(videos) + 1)]
    planners = [_Planner(family, video, name, budget) for video, name in zip(videos, names, strict=True)]
    plans = wanted = [planner.wanted for planner in planners]
    room, share = context - taken - min(_ANSWER_TOKENS, context // 16), min(context * 3 // 4, _MOST_REDUCED_TOKENS)
    while share and sum(plan.tokens for plan in plans) > room:
        plans, share = [planner.within(share // len(planners)) for planner in planners], share // 2
    for plan, whole in zip(plans, wanted, strict=True):
        if plan.tokens < whole.tokens and family.takes_video and taken + plan.tokens < context:
            warnings.warn(
                f"{plan.clip.name} would take {whole.tokens:,} tokens, and the context holds {context:,}. It is shown "
                f"as {_described(plan)}, not {_described(whole)}. For more, take a part with --start and --end.",
                stacklevel=2,
            )
    return plans


class _Planner:
    def __init__(self, family: Family, video: Video, name: str | None, budget: int | None) -> None:
        _, self._clip = open_video(video, name)
        timeline, frames = self._clip.timeline, self._clip.frames_between(video.start, video.end)
        self._stretch = Stretch(frames, timeline.rate, timeline.size, timeline.seconds)
        own = family.video_sampling
        if not 0 < own.fps <= 1000:
            raise ModelError(f"{family.origin}: the video settings have an fps of {own.fps}. Correct it.")
        most = min(int(video.max_frames or own.max_frames), MOST_SAMPLED_FRAMES)
        self._sampling = replace(own, fps=float(video.fps or own.fps), max_frames=most)
        self._tokenizer = family.tokenizer
        self.wanted = self._plan(self._sampling, budget)

    def within(self, tokens: int) -> PlannedVideo:
        """Frames shrink as far as the family's small budget, and then become fewer, down to one group."""
        plan, rows = self.wanted, self.wanted.groups[0].plan.tokens
        fitting = rows + (tokens - plan.tokens) // len(plan.groups)
        if (smaller := max(fitting, self._sampling.pictures.small_budget)) < rows:
            with suppress(RequestError):  # the family has no smaller picture
                plan, rows = self._plan(self._sampling, smaller), smaller
        while plan.tokens > tokens and len(plan.groups) > 1:
            most = max(len(plan.groups) * tokens // plan.tokens, 1) * len(plan.groups[0].frames)
            plan = self._plan(replace(self._sampling, max_frames=most), rows)
        return plan

    def _plan(self, sampling: VideoSampling, budget: int | None) -> PlannedVideo:
        groups = sampling.plan(self._stretch, budget)
        texts = ["".join(entry for entry in group.plan.layout if isinstance(entry, str)) for group in groups]
        tokens = sum(map(len, self._tokenizer.encode_stretches(texts))) + sum(group.plan.tokens for group in groups)
        return PlannedVideo(self._clip, groups, tokens)


def _described(plan: PlannedVideo) -> str:
    width, height = plan.groups[0].plan.views[0]
    return f"{len({frame for group in plan.groups for frame in group.frames})} frames of {width}x{height}"
