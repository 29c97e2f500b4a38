"""The flags that name videos and choose their frames."""

import argparse
import math
from collections.abc import Callable
from typing import Any


class VideoName(str):
    """A value of --video. These share a list with --image's, which keeps their order."""


def add_video_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("video").add_argument
    add("--video", action="append", dest="image", type=VideoName, metavar="FILE", help="a clip; repeat it for several")
    add_frame_flags(add)


def add_frame_flags(add: Callable[..., argparse.Action]) -> None:
    """What `video_settings` reads."""
    add("--fps", "--video-fps", type=float, metavar="N", help="frames to sample a second (default: the model's)")
    add("--max-frames", type=int, metavar="N", help="the most frames of each clip (default: the model's)")
    add("--start", type=seconds, metavar="TIME", help="where in each clip to begin, as in 90 or 1:30")
    add("--end", type=seconds, metavar="TIME", help="where in each clip to end")


def video_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of a `visum.Video`, but for its source."""
    return {name: getattr(arguments, name) for name in ("fps", "max_frames", "start", "end")}


def seconds(text: str) -> float:
    try:
        fields = [float(field) for field in text.removesuffix("s").split(":")]
    except ValueError:
        fields = []
    if not (0 < len(fields) <= 3 and all(0 <= field < math.inf for field in fields)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time. Write seconds, M:SS or H:MM:SS.")
    return sum(field * 60.0**place for place, field in enumerate(reversed(fields)))
