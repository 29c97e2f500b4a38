"""What a job does with videos: which files count as one, the stretches it cuts them into, and their frames."""

import math
import os
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, Literal, get_args

from visum.engine.options import check_number
from visum.errors import RequestError
from visum.media.files import HEAD_BYTES, FileSource, medium_of
from visum.media.video import INSTALL_PYAV, Video, is_video, open_video

Videos = Literal["on", "off", "all"]

VIDEO_SETTINGS = ("segment", "fps", "max_frames", "start", "end")
MOST_STRETCHES = 100_000  # of one file: over a day, in seconds

_SHORTEST_SEGMENT = 0.1
_SLIVER = 0.1  # of a segment. A remainder shorter than this joins the stretch before it


def can_decode() -> bool:
    return find_spec("av") is not None


@dataclass(frozen=True)
class Footage:
    videos: Videos | None = None  # those in folders. "all" adds Live Photos' clips, and takes GIFs as videos
    segment: float | None = None
    fps: float | None = None
    max_frames: int | None = None
    start: float | None = None
    end: float | None = None

    def __post_init__(self) -> None:
        if self.videos not in (None, *get_args(Videos)):
            raise RequestError(f"videos must be one of {', '.join(get_args(Videos))}, not {self.videos!r}.")
        if self.segment is not None:
            check_number("segment, in seconds,", self.segment, float, _SHORTEST_SEGMENT, math.inf)
        Video(b"", self.fps, self.max_frames, self.start, self.end)
        if self.asked_for and not can_decode():
            raise RequestError(f"videos need PyAV. {INSTALL_PYAV}")

    @property
    def asked_for(self) -> bool:
        """Whether the user said something that only makes sense of a job with videos."""
        return self.videos in ("on", "all") or any(getattr(self, name) is not None for name in VIDEO_SETTINGS)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in VIDEO_SETTINGS} | {"videos": self.videos == "all" and "all"}

    def is_video(self, source: FileSource) -> bool:
        if isinstance(source, str | os.PathLike):
            return is_video(source) or (self.videos == "all" and os.fspath(source).lower().endswith(".gif"))
        if not isinstance(source, bytes | bytearray | memoryview):
            return False
        medium, file_format = medium_of(bytes(source[:HEAD_BYTES]))
        return medium == "video" or (self.videos == "all" and file_format == "GIF")

    def stretches(self, source: FileSource) -> list[tuple[float, float]]:
        """The start and end of each, to the millisecond."""
        _, clip = open_video(Video(source, start=self.start, end=self.end))
        start, end = self.start or 0.0, min(self.end or math.inf, clip.timeline.seconds)
        step = self.segment or 0.0
        count = max(1, math.ceil((end - start) / step - _SLIVER)) if step else 1
        if count > MOST_STRETCHES:
            raise RequestError(
                f"{clip.name} would give {count:,} stretches, and the limit is {MOST_STRETCHES:,}. Raise --segment."
            )
        cuts = [*(start + number * step for number in range(count)), end]
        return list(pairwise(round(float(cut), 3) for cut in cuts))

    def video(self, source: FileSource, times: tuple[float, float]) -> Video:
        start, end = times if self.segment else (self.start, self.end)
        return Video(source, self.fps, self.max_frames, start, end)
