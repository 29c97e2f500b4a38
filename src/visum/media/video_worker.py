"""The only process that loads FFmpeg. An ImageError raised here lacks its subject, which the parent puts first."""

import io
import math
import os
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple

import av
import av.logging
from av.stream import Discard, Disposition
from av.video.reformatter import ColorTrc

from visum.errors import ImageError
from visum.media.worker import Header, Parent, ParentsFile

Reply = tuple[Header, Any]

MAX_FRAME_PIXELS = 8192 * 4320
MAX_FRAMES = 10_000_000
MAX_HOURS = 1000

# Containers that hold their own frames. Any other demuxer is refused before it reads a header, and none may open a URL.
_ONLY_THIS_FILE = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,gif",
    "protocol_whitelist": "none",
}
_UNKNOWN = (
    "is truncated or damaged, or not in a format that visum reads "
    "(MP4, MOV, Matroska, WebM, AVI, MPEG-TS, MPEG-PS, FLV, WMV, Ogg, MXF or GIF). Save or download it again."
)
_MOST_THREADS = 4  # each holds frames of its own
_SEEK_MARGIN = 1.0  # seconds. Demuxers seek by decoding time or by presentation time, and some land past a keyframe
_MOST_STRETCH = 4  # a pixel further from square is a wrong tag
_USUAL_RATE = Fraction(25)  # for a lone frame with no duration
_LEAST_VARYING_RATE = 5  # a screen recording or a GIF may hold one frame for most of its length
_HDR = {ColorTrc.SMPTE2084: "pq", ColorTrc.ARIB_STD_B67: "hlg"}


class Index(NamedTuple):
    frames: int
    rate: Fraction  # the average
    keyframes: "array[float]"
    briefest: float  # the least time from one frame to the next, in seconds


class _Gaps:
    """The least difference between times that follow one another, in the order of decoding."""

    def __init__(self) -> None:
        self.least = self._last = math.inf

    def add(self, time: float) -> None:
        self.least, self._last = min(self.least, abs(time - self._last) or math.inf), time


def _damaged(cause: object) -> ImageError:
    return ImageError(f"is truncated or damaged ({cause}). Save or download it again.")


class OpenVideo:
    """A file's main video stream, read from its beginning."""

    def __init__(self, file: io.BufferedReader) -> None:
        try:
            self._container = av.open(file, "r", container_options=_ONLY_THIS_FILE, metadata_errors="ignore")
        except av.FFmpegError:
            raise ImageError(_UNKNOWN) from None
        covers = Disposition.attached_pic | Disposition.timed_thumbnails
        streams = [stream for stream in self._container.streams.video if not stream.disposition & covers]
        if not streams:
            if self._container.streams.audio:
                raise ImageError("holds only audio, which visum does not take. Give a transcript as text.")
            raise _damaged("it has no video stream")
        if not (streams := [stream for stream in streams if stream.codec_context]):
            raise ImageError("uses a codec that FFmpeg does not decode. Convert it to H.264 in MP4.")
        self._stream = max(streams, key=lambda s: (Disposition.default in s.disposition, s.width * s.height))
        _check_size(self._stream.width, self._stream.height)
        for stream in self._container.streams:
            if stream is not self._stream:
                stream.discard = Discard.all
        self._tick = self._stream.time_base or Fraction(1)
        decoder = self._stream.codec_context
        decoder.thread_type, decoder.thread_count = "AUTO", min(os.cpu_count() or 1, _MOST_THREADS)
        if decoder.name == "hevc":  # it passes over a bad slice, where the others mark the frame as corrupt
            decoder.options = {"err_detect": "explode"}
        # AVI keeps only the order of decoding. FFmpeg works out that of showing for older codecs, and not for these.
        self._unordered = self._container.format.name == "avi" and decoder.name in ("h264", "hevc")
        self._frames = self._decode(self._packets())
        self._shown: Any = None  # the frame at the time last asked for
        self._next: Any = None  # the one after it

    def close(self) -> None:
        self._container.close()

    def first_frame(self) -> tuple[float, tuple[int, int]]:
        """Its time, and its upright size with square pixels."""
        frame = self.frame_at(-math.inf)
        width, height, aspect = frame.width, frame.height, self._stream.sample_aspect_ratio or 1
        if 1 < aspect <= _MOST_STRETCH:
            width = round(width * aspect)
        elif 1 < 1 / aspect <= _MOST_STRETCH:
            height = round(height / aspect)
        return frame.time, (height, width) if _orientation(frame)[0] else (width, height)

    def read_index(self) -> Index | None:
        """From an MP4's tables, if those cover the whole stream."""
        stream, count, end, keyframes = self._stream, 0, 0, array("d")
        if "mp4" not in self._container.format.name:
            return None
        tick, gaps = float(self._tick), _Gaps()
        for entry in stream.index_entries:
            gaps.add(entry.timestamp * tick)
            count += not entry.is_discard  # an edit list hides it
            end = max(end, entry.pos + entry.size)
            if entry.is_keyframe:
                keyframes.append(entry.timestamp * tick)
        if end > (self._container.size or math.inf):
            raise _damaged("its index lists frames past its end")
        rate, seconds = stream.average_rate, (stream.duration or 0) * self._tick
        if not (rate and seconds > 0 and 0 < count <= stream.frames and abs(count / rate - seconds) < 1):
            return None
        return Index(count, rate if count == stream.frames else _rate(count, seconds, rate), keyframes, gaps.least)

    def outlasts_its_index(self) -> bool:
        """An MP4's duration adds up times of decoding, which miss a pause among the last reordered frames."""
        stream = self._stream
        if not stream.codec_context.has_b_frames:
            return False
        end = (stream.start_time or 0) + (stream.duration or 0)
        with suppress(av.FFmpegError):  # damage there is an error only if those frames are wanted
            self._container.seek(end, stream=stream)
            return any((packet.pts or 0) > end + 1 / self._tick and not packet.is_discard for packet in self._packets())
        return False

    def scan(self, origin: float) -> Index:
        """The same from the packets, none of which is decoded."""
        first, keyframes, gaps = round(origin / self._tick), array("d"), _Gaps()
        read = count = last = length = 0
        tick, joinable = float(self._tick), self._container.format.name == "mpegts"  # a join looks like a loss
        listed = len(self._stream.index_entries) if self._container.format.name == "avi" else 0
        with _complaints_of(self._container.format.name) as complaints:
            for packet in self._packets():
                read += bool(packet.size)
                if packet.is_corrupt and not joinable:
                    raise _damaged("a frame is incomplete")
                if not packet.size or packet.pts is None:
                    continue
                if packet.is_keyframe:
                    if keyframes and packet.pts * tick < keyframes[-1]:
                        raise ImageError("has times that run backwards, as joined files do. Give the parts apart.")
                    keyframes.append(packet.pts * tick)
                if packet.pts >= first and not packet.is_discard:
                    gaps.add(packet.pts * tick)
                    last, length = max((last, length), (packet.pts - first, packet.duration or 0))
                    if (count := count + 1) > MAX_FRAMES:
                        break
        if found := complaints():
            raise _damaged(found[0])
        if read < listed:
            raise _damaged("frames that its index lists are missing")
        if not count:
            raise _damaged("its frames have no times")
        seconds = (last + (length or Fraction(last, max(count - 1, 1)))) * self._tick
        return Index(count, _rate(count, seconds, self._stream.average_rate), keyframes, gaps.least)

    def reaches(self, time: float, keyframe: float) -> bool:
        """Whether decoding on is the quickest way to a time that follows this keyframe."""
        if self._shown is None:
            return keyframe == -math.inf
        return bool(keyframe <= (self._next or self._shown).time and self._shown.time <= time)

    def seek(self, keyframe: float, time: float) -> bool:
        """Go to a keyframe. False if the demuxer lands past `time`, and then this must seek again or be dropped."""
        self._shown = self._next = None
        with suppress(av.FFmpegError):
            self._container.seek(math.floor((keyframe - _SEEK_MARGIN) / self._tick), stream=self._stream)
            packets, least = self._packets(), round(keyframe / self._tick)
            for packet in packets:
                if packet.is_keyframe and packet.pts is not None and packet.pts >= least:
                    self._frames = self._decode(chain([packet], packets))
                    return bool(packet.pts * self._tick <= time)
        return False

    def frame_at(self, time: float) -> Any:
        """The last frame that begins by then, or else the first."""
        if self._shown is None:
            self._shown, self._next = next(self._frames, None), next(self._frames, None)
        while self._next is not None and self._next.time <= time:
            self._shown, self._next = self._next, next(self._frames, None)
        if self._shown is None:
            raise _damaged("no frame can be decoded")
        return self._shown

    def _packets(self) -> Iterator[Any]:
        for packet in self._container.demux(self._stream):
            if self._unordered:
                packet.pts = packet.dts
            yield packet

    def _decode(self, packets: Iterator[Any]) -> Iterator[Any]:
        """From the first keyframe on. What is shown before it may refer to frames that were never read."""
        first, latest = None, None
        times: list[int] = []
        for packet in packets:
            if first is None and packet.is_keyframe:
                first = latest = packet.pts or 0
            if self._unordered and first is not None and packet.pts is not None:
                times.append(packet.pts)
            for frame in () if first is None else packet.decode():
                _check_size(frame.width, frame.height)
                frame.time_base = self._tick
                frame.pts = latest = times.pop(0) if times else latest if frame.pts is None else frame.pts
                if frame.pts >= first:
                    if frame.is_corrupt:
                        raise _damaged("a frame cannot be decoded")
                    yield frame


class Service:
    """What the parent may call."""

    def __init__(self) -> None:
        self._session: str | None = None
        self._video: OpenVideo | None = None

    def inspect(self, open_file: Callable[[], io.BufferedReader]) -> Reply:
        with closing(OpenVideo(open_file())) as video:
            indexed = video.read_index()
            origin, size = video.first_frame()
            if indexed and video.outlasts_its_index():
                indexed = None
        if indexed is None:
            with closing(OpenVideo(open_file())) as video:
                indexed = video.scan(origin)
        count, rate, keyframes, briefest = indexed
        if count > MAX_FRAMES or count / rate > MAX_HOURS * 3600:
            raise ImageError(f"is longer than the limit of {MAX_FRAMES:,} frames or {MAX_HOURS:,} hours. Split it.")
        if briefest * rate < 0.9:  # the rate varies, so steps of the average one could pass over whole scenes
            finer = math.ceil(_LEAST_VARYING_RATE / rate)
            count, rate = count * finer, rate * finer
        found = {"count": count, "rate": rate.as_integer_ratio(), "size": size, "origin": origin}
        return found, keyframes.tobytes()

    def frame(
        self,
        open_file: Callable[[], io.BufferedReader],
        session: str,
        time: float,
        keyframes: Sequence[float],
        size: Sequence[int],
    ) -> Reply:
        """`keyframes` are the last two before `time`, but for the file's first."""
        video = self._video if self._video and session == self._session else OpenVideo(open_file())
        ready = video.reaches(time, keyframes[-1] if keyframes else -math.inf)
        if not (ready or any(video.seek(keyframe, time) for keyframe in reversed(keyframes))):
            video = OpenVideo(open_file())
        self._session, self._video = session, video
        frame = video.frame_at(time)
        orientation = _orientation(frame)
        width, height = size[::-1] if orientation[0] else size
        hdr = _HDR.get(frame.color_trc)  # swscale would take seconds to make its tables for it
        plane = frame.reformat(width, height, "rgb48le" if hdr else "rgb24", threads=1).planes[0]
        return {
            "size": (width, height),
            "hdr": hdr,
            "bottom_up": plane.line_size < 0,
            "orientation": orientation,
        }, plane

    def close(self, open_file: object = None) -> Reply:
        if self._video:
            self._video.close()
        self._video = None
        return {}, b""


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise ImageError(f"has frames of {width}x{height} pixels, and the limit is 8K (8192x4320). Scale it down.")


def _rate(count: int, seconds: Fraction, stated: Fraction | None) -> Fraction:
    """The stated one is exact where times are rounded, and wrong where the rate varies."""
    if seconds <= 0:
        return stated or _USUAL_RATE
    return stated if stated and abs(count - seconds * stated) < 0.4 else count / seconds


def _orientation(frame: Any) -> tuple[int, int, int]:
    """From its display matrix: whether to swap the axes, and then the steps of rows and of columns."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    # A point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else struct.unpack_from("=5i", matrix)
    swap = abs(b) > abs(a)
    down, across = (b, c) if swap else (d, a)
    return int(swap), -1 if down < 0 else 1, -1 if across < 0 else 1


@contextmanager
def _complaints_of(demuxer: str) -> Iterator[Callable[[], list[str]]]:
    """A demuxer that skips damage, or meets the end too soon, says so only in FFmpeg's log."""
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as log:
            yield lambda: [text.strip() for _, name, text in log if name == demuxer]
    finally:
        av.logging.set_level(None)


def main(parent_pid: int) -> None:
    parent, service = Parent(parent_pid), Service()

    def answer(request: Header) -> Reply:
        def open_file() -> io.BufferedReader:
            return io.BufferedReader(ParentsFile(parent, request["size"]), 2**18)

        try:
            reply: Reply = getattr(service, request["method"])(open_file, **request["arguments"])
        except av.FFmpegError as error:
            raise _damaged(error.strerror) from None
        return reply

    try:
        while True:
            request, _ = parent.receive()
            parent.limit(*request["limits"])
            try:
                parent.send(*answer(request))
            except ImageError as error:
                service.close()
                parent.send({"error": str(error)})
            parent.limit(math.inf, request["limits"][1])
    finally:
        os._exit(1)  # FFmpeg's clean-up could ask a parent that is gone for more of the file
