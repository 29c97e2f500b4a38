"""Running `visum batch` in tests, and reading what it wrote."""

import json
import subprocess
import sys
import time
from pathlib import Path

import tiny
from PIL import Image

PATIENCE = 180  # seconds; a limit against hanging, not a measurement
VISUM = [sys.executable, "-c", "import sys, visum.cli; sys.exit(visum.cli.main())"]


def words(*more, output="out.jsonl", model=None):
    model = model or tiny.checkpoint("smolvlm")
    return [
        "batch",
        "-m",
        str(model),
        "-p",
        "Describe.",
        "-n",
        "6",
        "--precision",
        "exact",
        "-t",
        "1",
        "-o",
        output,
        *map(str, more),
    ]


def save_pictures(folder, count):
    Path(folder).mkdir(exist_ok=True, parents=True)
    for seed in range(count):
        Image.fromarray(tiny.picture(40 + seed % 9, 30, seed)).save(Path(folder, f"{seed:03}.png"))


def save_document(path, pages):
    first, *others = (Image.fromarray(tiny.picture(50, 60, 100 + seed)) for seed in range(pages))
    first.save(path, "PDF" if str(path).lower().endswith(".pdf") else "TIFF", save_all=True, append_images=others)


def read(output="out.jsonl"):
    lines = map(json.loads, Path(output).read_text(encoding="utf-8").splitlines())
    return sorted(lines, key=lambda line: (line["file"], line["page"] or 0))


def count_lines(output="out.jsonl"):
    return Path(output).read_bytes().count(b"\n") if Path(output).exists() else 0


def start(arguments, **settings):
    return subprocess.Popen([*VISUM, *arguments], stderr=subprocess.PIPE, text=True, **settings)


def wait_for_lines(process, count, output="out.jsonl"):
    deadline = time.monotonic() + PATIENCE
    while count_lines(output) < count:
        assert process.poll() is None or count_lines(output) >= count, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)
