"""The frames of a video file. FFmpeg decodes them in a worker process, so that no file can stall or end this one."""

import hashlib
import io
import math
import os
import re
import threading
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from visum.errors import ImageError, RequestError
from visum.media.files import HEAD_BYTES, MAX_FILE_BYTES, FileSource, drain, medium_of, open_path
from visum.media.hdr import tone_map
from visum.media.pixels import Pixels
from visum.media.resample import Size
from visum.media.video import INSTALL_PYAV
from visum.media.worker import OUT_OF_TIME, Header, Worker, WorkerDied, Workers

# Of processor time, to reach one sampled frame or to inspect a file. The file's size adds to the latter.
MAX_SECONDS = 120
_BYTES_PER_SECOND = 20_000_000
MAX_MEMORY = 6 * 2**30  # 8K in 10 bits, with the most reference frames that a codec allows

_EARLY_SECONDS = 0.02  # a frame that comes this much after its time is still on time
_KEPT_TIMELINES = 16
_GIF_TAIL = 256  # bytes, since some writers add a few after the trailer
_PLAYLIST = re.compile(rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat |\[playlist\]|v=0\r?\n|.*<MPD\b)", re.DOTALL)

_WORKERS = Workers("visum.media.video_worker")
_TIMELINES: OrderedDict[bytes, "Timeline"] = OrderedDict()
_CALLERS_FILE_LOCK = threading.Lock()  # two requests may hold the same open file


class _Refusal(Exception):
    """The worker's own verdict on a file. It has closed that file, and can take another."""


@dataclass(frozen=True, eq=False)
class Timeline:
    """A clip as if its rate were constant: frame i is the one on show at i / rate seconds."""

    count: int
    rate: Fraction  # the average, or a multiple of one that is low and varies
    size: Size  # upright, with square pixels
    origin: float  # the file's own time for the first frame
    keyframes: NDArray[np.float64]  # in the file's own time; each at its frame, or a few frames earlier

    @property
    def seconds(self) -> float:
        return float(self.count / self.rate)


class Clip:
    """An open video. Safe from several threads. A file that it opened is closed when it is dropped."""

    def __init__(self, source: FileSource | IO[bytes], name: str | None = None) -> None:
        """`name` is what messages call one that has no path."""
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else name or "the video"
        self._workers: set[Worker] = set()
        self._abort_cause = ""
        self._timeline: Timeline | None = None
        with self._reading():
            self._stream = _open(source, self.name)
            self._lock = _CALLERS_FILE_LOCK if self._stream is source else threading.Lock()
            if self._stream is not source:
                weakref.finalize(self, self._stream.close)
            with self._lock:
                self._size = self._stream.seek(0, os.SEEK_END)
                _check_format(self._stream, self.name)
                self._stamp = _stamp(self._stream)
                self.identity = repr(self._stamp).encode() if self._stamp else _digest(self._stream)
        if find_spec("av") is None:
            raise ImageError(f"{self.name} is a video, which needs PyAV. {INSTALL_PYAV}")

    def __repr__(self) -> str:
        return f"<open {self.name}>"

    @property
    def timeline(self) -> Timeline:
        """Those of the latest files are remembered, so that another question about one starts no decoder."""
        if self._timeline is None:
            self._timeline = _TIMELINES.pop(self.identity, None) or self._inspect()
            _TIMELINES[self.identity] = self._timeline
            if len(_TIMELINES) > _KEPT_TIMELINES:
                _TIMELINES.popitem(last=False)
        return self._timeline

    def frames_between(self, start: float | None, end: float | None) -> range:
        """The frames that begin from `start` until before `end`, or if none does, the one on show."""
        timeline, start = self.timeline, start or 0
        if start >= timeline.seconds:
            raise RequestError(f"{self.name} lasts {timeline.seconds:g} s, and the start is {start} s. Start earlier.")
        times = start, min(end or math.inf, timeline.seconds)
        first, stop = (math.ceil(float(time) * timeline.rate - 1e-6) for time in times)
        return range(first, stop) or range(max(stop - 1, 0), max(stop, 1))

    def frames(self, numbers: Sequence[int]) -> Generator[Pixels, None, None]:
        """Upright [height, width, 3] sRGB, one at a time. Ascending order is the quickest."""
        timeline, session = self.timeline, uuid.uuid4().hex
        early = min(_EARLY_SECONDS, 0.5 / timeline.rate)
        with self._worker() as worker:
            for number in numbers:
                time = timeline.origin + float(number / timeline.rate) + early
                keyframes = timeline.keyframes[: np.searchsorted(timeline.keyframes, time, "right")]
                request = {"time": time, "keyframes": keyframes[1:][-2:].tolist(), "size": timeline.size}
                yield _upright(*self._call(worker, "frame", MAX_SECONDS, session=session, **request))
            self._call(worker, "close", MAX_SECONDS)

    def abort(self, cause: str = "was not read, because its request was stopped. Ask again.") -> None:
        """From any thread, and at once: makes reading, now or later, raise an ImageError."""
        self._abort_cause = cause
        for worker in self._workers.copy():
            worker.kill()

    def _inspect(self) -> Timeline:
        with self._worker() as worker:
            found, keyframes = self._call(worker, "inspect", MAX_SECONDS + self._size // _BYTES_PER_SECOND)
        width, height = found["size"]
        rate = Fraction(*found["rate"])
        return Timeline(found["count"], rate, (width, height), found["origin"], np.frombuffer(keyframes, np.float64))

    @contextmanager
    def _worker(self) -> Iterator[Worker]:
        refusal = None
        try:
            with self._reading(), _WORKERS.borrow(self.identity) as worker:
                self._workers.add(worker)
                try:
                    self._check_wanted()
                    yield worker
                except _Refusal as error:
                    refusal = str(error)
                finally:
                    self._workers.discard(worker)
                self._check_wanted()  # the worker may be dying, so it must not be lent again
        except WorkerDied as death:
            self._check_wanted()
            cause = "it needs more memory than a video may take, or crashes FFmpeg"
            if death.status == OUT_OF_TIME:
                cause = f"a frame takes over {MAX_SECONDS:g} s to reach"
            raise ImageError(f"{self.name} cannot be decoded: {cause}. Convert it to H.264 in MP4.") from None
        if refusal:
            raise ImageError(f"{self.name} {refusal}")

    def _call(self, worker: Worker, method: str, seconds: float, **arguments: Any) -> tuple[Header, bytearray]:
        request = {"size": self._size, "limits": (seconds, MAX_MEMORY), "method": method, "arguments": arguments}
        with self._lock:
            reply, content = worker.call(request, self._stream)
            if _stamp(self._stream)[:-1] != self._stamp[:-1]:
                raise ImageError(f"{self.name} has changed since it was opened. Give it again once it is complete.")
        if "error" in reply:
            raise _Refusal(reply["error"])
        return reply, content

    def _check_wanted(self) -> None:
        if self._abort_cause:
            raise ImageError(f"{self.name} {self._abort_cause}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # the second is a closed file's
            raise ImageError(f"{self.name} cannot be read ({error}). Remove that cause, and try again.") from error


def _open(source: Any, name: str) -> IO[bytes]:
    """A seekable stream. Only what cannot be sought in, such as a pipe, is held in memory."""
    stream: IO[bytes]
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str | os.PathLike):
        stream = open_path(source, name)
    elif not hasattr(source, "read"):
        raise ImageError(f"{name} is of type {type(source).__name__}. Give a path, bytes or an open file.")
    elif not isinstance(source.read(0), bytes):
        raise ImageError(f'{name} is open as text. Open it with "rb".')
    else:
        stream = source if getattr(source, "seekable", bool)() else drain(source)
    if stream is not source and isinstance(stream, io.BytesIO) and stream.tell() > MAX_FILE_BYTES:
        raise ImageError(f"{name} is a pipe of over {MAX_FILE_BYTES:,} bytes. Save it as a file.")
    return stream


def _check_format(stream: IO[bytes], name: str) -> None:
    stream.seek(0)
    medium, file_format = medium_of(head := stream.read(HEAD_BYTES))
    if not head:
        raise ImageError(f"{name} is empty (0 bytes). Download or save it again.")
    if medium == "picture" and file_format != "GIF":
        raise ImageError(f"{name} is {file_format}, not a video. Give it with --image, images= or an image_url part.")
    if medium == "audio":
        raise ImageError(f"{name} is audio ({file_format}), which visum does not take. Give a transcript as text.")
    if medium is None and _PLAYLIST.match(head):
        raise ImageError(f"{name} is a playlist, and visum opens nothing that a file names. Give the video itself.")
    if file_format == "GIF":  # FFmpeg shows what there is of a cut one, without a word
        stream.seek(max(stream.seek(0, os.SEEK_END) - _GIF_TAIL, 0))
        if not re.search(rb"\0(;|\Z)", stream.read()):
            raise ImageError(f"{name} is truncated or damaged (its last frame has no end). Save or download it again.")


def _stamp(stream: IO[bytes]) -> tuple[int, ...]:
    """What tells a file on disk from any other, and from itself once it has been written to. Empty for any other.

    Renaming or deleting it changes only the last number.
    """
    if not isinstance(getattr(stream, "raw", stream), io.FileIO):
        return ()
    status = os.fstat(stream.fileno())
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(stream: IO[bytes]) -> bytes:
    digest = hashlib.sha256()
    stream.seek(0)
    while chunk := stream.read(2**20):
        digest.update(chunk)
    return digest.digest()


def _upright(frame: Header, content: bytearray) -> Pixels:
    (width, height), (swap, row_step, column_step) = frame["size"], frame["orientation"]
    rows = np.frombuffer(content, "<u2" if frame["hdr"] else "u1").reshape(height, -1)[
        :: -1 if frame["bottom_up"] else 1
    ]
    stored = rows[:, : 3 * width].reshape(height, width, 3)
    if frame["hdr"]:
        stored = tone_map(stored, frame["hdr"])
    return np.ascontiguousarray(stored.swapaxes(0, swap)[::row_step, ::column_step])
