"""A batch job's inputs: pictures, pages, and the stretches of videos."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from visum.batch.footage import Footage, can_decode
from visum.documents.inputs import Inputs, Item
from visum.errors import ImageError, RequestError
from visum.media.video import INSTALL_PYAV, duration

_LIVE_CLIP_SUFFIXES = (".mov", ".mp4")  # as an iPhone and as Google Photos export it
_LIVE_STILL_SUFFIXES = (".HEIC", ".heic", ".JPG", ".jpg", ".JPEG", ".jpeg")
_PROXY_SUFFIXES = (".lrv", ".lrf")  # GoPro's and Insta360's, and DJI's
_THUMBNAILED_SUFFIXES = (".MP4", ".mp4", ".MOV", ".mov", ".AVI", ".avi")
_LONGEST_LIVE_CLIP = 6  # seconds. They last about 3, and a longer one is a video with its thumbnail


class InputsWithVideos(Inputs):
    """A video that is named is always taken. One in a folder may be passed over, and `messages` then says why."""

    def __init__(self, pages: str | None, footage: Footage, *, locates: bool, exclude: Iterable[Path] = ()) -> None:
        super().__init__(pages, exclude=exclude)
        self._footage, self._locates = footage, locates
        self.predates_videos = False  # the job was begun by a release that passed over them
        self._left_out: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._still_gif: str | None = None

    def messages(self) -> Iterator[str]:
        """Of the files met so far."""
        for reason, count in self._left_out.items():
            first = self._examples[reason]
            which = f"the video {first} is" if count == 1 else f"{count:,} videos, such as {first}, are"
            yield f"{which} passed over: {reason}"
        if self._still_gif and self._footage.asked_for:
            yield f"a GIF such as {self._still_gif} is read as a picture, its first frame. --videos all plays it."

    def _takes(self, name: str) -> bool:
        if _is_thumbnail(name):
            self.passed_over += 1
            return False
        if not self._footage.is_video(name):
            return super()._takes(name)
        if self._footage.videos == "off":
            self.passed_over += 1
            return False
        if reason := self._why_not(name):
            self._left_out[reason] += 1
            self._examples.setdefault(reason, name)
        return not reason

    def _why_not(self, name: str) -> str | None:
        if self._locates:
            return "a locate task takes only pictures."
        if not can_decode():
            return f"videos need PyAV. {INSTALL_PYAV}"
        if self._footage.videos != "all" and _is_live_photo(name):
            return "a Live Photo counts once, as its picture. --videos all takes its clip too."
        if self._footage.videos != "all" and name.lower().endswith(_PROXY_SUFFIXES):
            return "such a file is a camera's small copy of another video. --videos all takes it too."
        if self.predates_videos and not self._footage.asked_for:
            return "this job was begun before visum read videos. --videos on adds them."
        return None

    def _items(self, name: str, path: str) -> Iterator[Item]:
        if not self._footage.is_video(name):
            self._still_gif = self._still_gif or (name if name.lower().endswith(".gif") else None)
            yield from super()._items(name, path)
            return
        try:
            stretches = self._footage.stretches(name)
        except (ImageError, RequestError) as error:
            yield Item(name, path, None, str(error))
        else:
            yield from (Item(name, path, number, times=times) for number, times in enumerate(stretches, 1))


def _is_thumbnail(name: str) -> bool:
    return name.lower().endswith(".thm") and any(os.path.lexists(name[:-4] + own) for own in _THUMBNAILED_SUFFIXES)


def _is_live_photo(name: str) -> bool:
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (its parts are joined as text)
    if suffix.lower() in _LIVE_CLIP_SUFFIXES and any(os.path.lexists(stem + still) for still in _LIVE_STILL_SUFFIXES):
        with suppress(ImageError):  # a damaged one is taken, and so reported
            return duration(name) <= _LONGEST_LIVE_CLIP
    return False
