"""A video in a prompt, and which files are videos."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias

from visum.errors import RequestError
from visum.media.files import HEAD_BYTES, FileSource, medium_of

if TYPE_CHECKING:
    from visum.media.clip import Clip

VideoSource: TypeAlias = "FileSource | IO[bytes] | Clip"

MOST_SAMPLED_FRAMES = 4096
INSTALL_PYAV = "Install visum with its video extra: pip install '.[video]'"

_ALSO_TYPESCRIPT = frozenset({".ts", ".mts"})
VIDEO_SUFFIXES = _ALSO_TYPESCRIPT | {
    *(".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi"),
    *(".m2ts", ".mpg", ".mpeg", ".vob", ".flv", ".wmv", ".ogv", ".mxf"),
}


@dataclass(frozen=True, repr=False)
class Video:
    """A clip, as a path, bytes or an open file, and which of its frames a model sees.

    `fps` frames are sampled from each second between `start` and `end`, which are in seconds. Where that makes more
    than `max_frames`, that many are spread evenly. What is left out is the model's own setting, or the whole clip.
    """

    source: VideoSource
    fps: float | None = None
    max_frames: int | None = None
    start: float | None = None
    end: float | None = None

    def __post_init__(self) -> None:
        if self.fps is not None and not (_is_number(self.fps) and 0 < self.fps <= 1000):
            raise RequestError(f"fps must be a number above 0 and up to 1000, not {self.fps!r}.")
        most = self.max_frames
        if most is not None and not (_is_number(most, Integral) and 0 < most <= MOST_SAMPLED_FRAMES):
            raise RequestError(f"max_frames must be a whole number from 1 to {MOST_SAMPLED_FRAMES}, not {most!r}.")
        for name, seconds in (("start", self.start), ("end", self.end)):
            if seconds is not None and not (_is_number(seconds) and 0 <= seconds < math.inf):
                raise RequestError(f"{name} must be a number of seconds from the video's beginning, not {seconds!r}.")
        if self.end is not None and self.end <= (self.start or 0):
            raise RequestError(f"the video's end ({self.end} s) must come after its start ({self.start or 0} s).")

    def __repr__(self) -> str:
        held = isinstance(self.source, bytes | bytearray | memoryview)
        given = [f"{name}={value!r}" for name, value in vars(self).items() if name != "source" and value is not None]
        return f"Video({', '.join(['<bytes>' if held else repr(self.source), *given])})"


def open_video(video: Video, name: str | None = None) -> "tuple[Video, Clip]":
    """The same video with its file held open, and that file. An unreadable one, or a start past its end, raises."""
    from visum.media.clip import Clip

    clip = video.source if isinstance(video.source, Clip) else Clip(video.source, name)
    clip.frames_between(video.start, video.end)
    return replace(video, source=clip), clip


def duration(source: VideoSource) -> float:
    """In seconds."""
    return open_video(Video(source))[1].timeline.seconds


def is_video(path: str | os.PathLike[str]) -> bool:
    """By its content, or where that tells nothing, by its name. A GIF is a picture unless it is given as a video."""
    medium = None
    with suppress(OSError, ValueError):
        if Path(path).is_file():  # looking would use up a pipe
            with Path(path).open("rb") as file:
                medium, _ = medium_of(file.read(HEAD_BYTES))
    return medium == "video" if medium else Path(path).suffix.lower() in VIDEO_SUFFIXES - _ALSO_TYPESCRIPT


def _is_number(value: object, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
