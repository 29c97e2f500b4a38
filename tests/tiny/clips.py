"""Videos for tests. Importing this skips a module that lacks PyAV."""

import io
from fractions import Fraction

import numpy as np
import pytest

import tiny

av = pytest.importorskip("av")

LOSSLESS = {"codec": "libx264rgb", "pixels": "rgb24", "options": {"qp": "0", "preset": "ultrafast", "g": "12"}}
_BITS, _BAR = 12, 8


def moving(count, width, height, seed=0):
    """A picture that slides, so that every frame differs and their order shows in an answer."""
    still = tiny.picture(width, height, seed)
    return [np.roll(still, (number, 3 * number + number // height), (0, 1)) for number in range(count)]


def numbered(count, height=32):
    """Each frame spells its number in bars, which survive any codec."""
    bits = (np.arange(count)[:, None] >> np.arange(_BITS)) & 1
    return [np.tile(np.repeat(row * 255, _BAR).astype(np.uint8)[None, :, None], (height, 1, 3)) for row in bits]


def number_of(frame):
    middles = (np.arange(_BITS) + 0.5) * frame.shape[1] / _BITS
    return sum(int(frame[len(frame) // 2, int(x), 1] > 127) << bit for bit, x in enumerate(middles))


def encode(
    frames, rate=10, container="mp4", codec="libx264", pixels="yuv420p", options=None, muxer=None, times=None, tag=None
):
    """`times` are in milliseconds. `tag` is called with the stream, before anything is written."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=muxer or {}) as output:
        stream = output.add_stream(codec, rate=Fraction(rate), options=options or {})
        frames = [av.VideoFrame.from_ndarray(f, format="rgb24") if isinstance(f, np.ndarray) else f for f in frames]
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, pixels
        stream.codec_context.thread_count = 1
        tick = stream.codec_context.time_base = 1 / Fraction(rate) if times is None else Fraction(1, 1000)
        if tag:
            tag(stream)
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = number if times is None else times[number], tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def lossless(count, rate, width, height, seed=0):
    return encode(moving(count, width, height, seed), Fraction(rate), **LOSSLESS)
