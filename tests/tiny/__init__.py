"""Tiny models with the real families' layouts, and their reference's answers (see families/ and make_answers.py).

Checkpoints and GGUF pairs are written once per process and shared: copy one before changing it.
"""

import atexit
import hashlib
import json
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tiny import families

MODELS = families.find()
NAMES = tuple(name for name, model in MODELS.items() if model.built_in)
GGUF_NAMES = tuple(name for name in NAMES if MODELS[name].gguf)
ANSWERS = Path(__file__).parent / "answers"


@dataclass(frozen=True)
class Case:
    """A greedy float32 run. Ask with `max_tokens=len(output_ids)`."""

    name: str
    prompt: list  # texts and pictures
    prompt_ids: list[int]
    image_tokens: int
    output_ids: list[int]
    logprobs: list[float]
    extra: dict


@cache
def _scratch() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="visum-tiny-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@cache
def checkpoint(name: str) -> Path:
    folder = _scratch() / name
    folder.mkdir(exist_ok=True)
    MODELS[name].write(folder)
    return folder


@cache
def gguf_pair(name: str, outtype: str = "f32") -> tuple[Path, Path]:
    """The text file and the mmproj file, alone in their folder."""
    from visum.api.convert import convert

    folder = Path(tempfile.mkdtemp(prefix=f"{name}-{outtype}-", dir=_scratch()))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the licence notice
        return tuple(convert(checkpoint(name), outtype, folder, mmproj=mmproj) for mmproj in (False, True))


def picture(width: int, height: int, seed: int = 0) -> np.ndarray:
    """[height, width, 3]: coloured boxes under noise, so that both position and resampling show in an answer."""
    random = np.random.RandomState(seed)
    pixels = np.empty((height, width, 3), np.uint8)
    pixels[:] = random.randint(0, 192, 3)
    for _ in range(12):
        top, left = random.randint(height), random.randint(width)
        bottom, right = top + 1 + random.randint(height) // 2, left + 1 + random.randint(width) // 2
        pixels[top:bottom, left:right] = random.randint(0, 192, 3)
    return pixels + random.randint(0, 64, pixels.shape, np.uint8)


def noise(width: int, height: int) -> np.ndarray:
    """Much of it is black or white, so that a sharp filter overshoots."""
    return np.random.RandomState(width + height).randint(-128, 384, (height, width, 3)).clip(0, 255).astype(np.uint8)


def digest(pixels: np.ndarray) -> str:
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:12]


def stored(name: str) -> list[dict]:
    return json.loads((ANSWERS / f"{name}.json").read_text(encoding="utf-8"))


def prompt_of(parts: list) -> list:
    """In the stored answers a picture is its width, height and seed, or a `file` in this folder."""
    files = [Path(__file__).parent / part["file"] if isinstance(part, dict) else part for part in parts]
    return [picture(*part) if isinstance(part, list) else part for part in files]


def cases(name: str) -> list[Case]:
    found = []
    for entry in stored(name):
        fields = {key: entry.pop(key) for key in ("name", "image_tokens", "output_ids", "logprobs")}
        prompt_ids = [token for run in entry.pop("prompt_ids") for token in _expand(run)]
        found.append(Case(**fields, prompt=prompt_of(entry.pop("prompt")), prompt_ids=prompt_ids, extra=entry))
    return found


def case(name: str, case_name: str) -> Case:
    return next(found for found in cases(name) if found.name == case_name)


def _expand(run: int | list[int]) -> list[int]:
    return [run] if isinstance(run, int) else [run[0]] * run[1]
