"""The tiny models that take video, and what they are asked. make_video_answers.py stores the reference's answers."""

import hashlib
import json
import math
import random
import tempfile
from fractions import Fraction
from functools import cache
from pathlib import Path

import tiny
from tiny.variants import copy, edit_json

NAMES = ("smolvlm2", "qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3-vl-moe", "qwen3.5", "qwen3.5-moe")
SAMPLERS = ("smolvlm2", "qwen2.5-vl", "qwen3-vl")
ANSWERS = tiny.ANSWERS / "videos.json"

# A clip is its count, rate, width and height, and a picture its width and height.
PROMPTS = {
    "odd": [(35, "10", 100, 70), "What moves?"],
    "short": ["Look: ", (3, "30000/1001", 20, 45), " and say."],
    "long": [(131, "3", 64, 40), "When?"],
    "two": [(9, "4", 70, 60), " then ", (21, "7/2", 50, 90), "Compare."],
    "with-pictures": [(90, 60), "and", (12, "5", 64, 64), (40, 70), "Which?"],
}


@cache
def checkpoint(name):
    if name != "smolvlm2":
        return tiny.checkpoint(name)
    folder = copy("smolvlm", Path(tempfile.mkdtemp(dir=tiny.checkpoint("smolvlm").parent)))
    with edit_json(folder / "config.json") as config:
        config["model_type"], config["vision_config"]["model_type"] = "smolvlm", "smolvlm_vision"
    with edit_json(folder / "processor_config.json") as processor:
        processor["processor_class"] = "SmolVLMProcessor"
    with edit_json(folder / "preprocessor_config.json") as pictures:
        pictures["image_processor_type"] = "SmolVLMImageProcessor"
        pictures["video_sampling"] = {"fps": 1, "max_frames": 24, "video_size": {"longest_edge": 64}}
    return folder


def random_clips(count):
    """Each one's frame count, rate, size, fps and most frames."""
    draw = random.Random(0)
    rates = [*map(Fraction, (1, 5, 10, 12, 15, 24, 25, 30, 60, 240)), Fraction(30000, 1001), Fraction(24000, 1001)]
    sizes = [(1920, 1080), (1080, 1920), (1280, 720), (640, 480), (3840, 2160)]
    for _ in range(count):
        odd_size = tuple(round(math.exp(draw.uniform(2.5, 7))) for _ in range(2))
        rate = draw.choice([*rates, Fraction(draw.randint(500, 6000), 101)])
        frames = draw.choice([round(math.exp(draw.uniform(0.7, 12))), round(rate * draw.randint(2, 200))])
        fps, most = draw.choice([2, 2, 1, 0.5, 3.7]), draw.choice([768, 64, 64, 9, 1500])
        yield frames, rate, draw.choice([draw.choice(sizes), odd_size]), fps, most


def digest(frames, size, text, times):
    return hashlib.sha256(json.dumps([frames, size, text, times]).encode()).hexdigest()[:8]


@cache
def stored():
    return json.loads(ANSWERS.read_text(encoding="utf-8"))
