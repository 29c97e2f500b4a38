"""Time and memory for a clip of a minute and of an hour, with the same number of frames sampled. Linux only.

python benchmarks/video.py [-m MODEL] [--frames N] [--size 1920x1080] [--container mp4|matroska] [--minutes 1,60]
"""

import argparse
import io
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from fractions import Fraction
from multiprocessing import get_context
from pathlib import Path

import av
import numpy as np

import visum
from visum.media.clip import Clip

RATE, GOP = 30, 60


def write_clip(path: Path, minutes: float, size: str, container: str) -> None:
    """Two seconds of H.264, encoded once and repeated."""
    width, height = map(int, size.split("x"))
    blocks = np.random.default_rng(0).integers(0, 256, (height // 40 + 1, width // 40 + 1, 3), np.uint8)
    picture, short = blocks.repeat(40, 0).repeat(40, 1)[:height, :width], io.BytesIO()
    with av.open(short, "w", format="mp4") as output:
        stream = output.add_stream("libx264", RATE, {"preset": "ultrafast", "g": str(GOP), "crf": "35"})
        stream.width, stream.height = width, height
        for number in range(GOP):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, 4 * number, 1), format="rgb24")))
        output.mux(stream.encode())
    with av.open(io.BytesIO(short.getvalue()), "r") as source, av.open(path, "w", format=container) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux() if packet.size]
        for number in range(round(minutes * 60 * RATE)):
            content, is_keyframe = packets[number % GOP]
            packet = av.Packet(content)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, RATE), is_keyframe
            packet.pts, packet.dts, packet.duration = number, number, 1
            output.mux(packet)


def peak_mb(process: int | str) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) / 1024


def measure(path: Path, arguments: argparse.Namespace) -> str:
    model, clip, decoder_peaks = visum.load(arguments.model, threads=arguments.threads), Clip(path), [0.0]

    def watch() -> None:
        while True:
            time.sleep(0.02)
            with suppress(OSError, IndexError):  # it has just ended
                decoder_peaks.extend(peak_mb(worker._process.pid) for worker in clip._workers.copy())

    threading.Thread(target=watch, daemon=True).start()
    video = visum.Video(clip, max_frames=arguments.frames)
    first, second = (model.ask(text, videos=video, max_tokens=1).timings for text in ("What is it?", "What moves?"))
    seconds = [first["preprocess_ms"], first["encode_ms"], second["preprocess_ms"] + second["encode_ms"]]
    return " | ".join([*(f"{ms / 1000:.2f}" for ms in seconds), f"{peak_mb('self'):.0f}", f"{max(decoder_peaks):.0f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--size", default="1920x1080")
    parser.add_argument("--container", default="mp4")
    parser.add_argument("--minutes", default="1,60")
    arguments = parser.parse_args()
    print("| Minutes | File, MB | Reading frames, s | Encoding, s | Both again, s | Peak, MB | Decoder's peak, MB |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for minutes in arguments.minutes.split(","):
            write_clip(path := Path(folder, "clip"), float(minutes), arguments.size, arguments.container)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                figures = fresh.submit(measure, path, arguments).result()
            print(f"| {minutes} | {path.stat().st_size / 2**20:.0f} | {figures} |", flush=True)
