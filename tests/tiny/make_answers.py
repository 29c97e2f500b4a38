"""Rewrites answers/*.json from the PyTorch references. Needs the `verify` extra.

cd tests && python -m tiny.make_answers [NAME...]
"""

import itertools
import json
import random
import string
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import InterpolationMode, functional

import tiny
from tiny import references
from tiny.families import MARGIN

LIMIT = 12  # tokens in an answer


def find_case(reference, name, outline, first_seed):
    """The first seed whose answer is varied, has no near tie, and ends early only in the case that is meant to."""
    for seed in range(first_seed, first_seed + 5000):
        word = "".join(random.Random(seed).choices(string.ascii_letters, k=8))
        parts = [part.format(seed=seed, word=word) if isinstance(part, str) else [*part, seed] for part in outline]
        answer = reference.answer(tiny.prompt_of(parts), LIMIT)
        ids = answer["output_ids"]
        suits = 2 < len(ids) < LIMIT if name == "stops-early" else len(ids) == LIMIT and len(set(ids)) > LIMIT / 2
        if suits and answer["min_margin"] >= MARGIN:
            return {"name": name, "seed": seed, "prompt": parts} | answer
    raise SystemExit(f"no seed suits the case {name}")


def write(name, entries):
    lines = ",\n".join(json.dumps(entry, ensure_ascii=False, separators=(",", ":")) for entry in entries)
    (tiny.ANSWERS / f"{name}.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")


def with_runs(case):
    runs = [(token, len(list(run))) for token, run in itertools.groupby(case["prompt_ids"])]
    return case | {"prompt_ids": [token if count == 1 else [token, count] for token, count in runs]}


def resampling():
    """Digests of what torchvision makes of 8-bit pictures."""
    random_sizes = np.random.RandomState(0).randint(1, 150, (12, 4)).tolist()
    fixed = [
        [1, 1, 1, 1],
        [1, 1, 37, 5],
        [37, 5, 1, 1],
        [1, 63, 17, 2],
        [65, 1, 3, 9],
        [33, 17, 33, 40],
        [33, 17, 7, 17],
    ]
    for sizes in [*fixed, [1601, 7, 64, 64], [5, 900, 31, 33], [640, 480, 577, 417], *random_sizes]:
        pixels = torch.from_numpy(tiny.noise(*sizes[:2])).permute(2, 0, 1)
        entry = {"from": sizes[:2], "to": sizes[2:]}
        for name in ("bilinear", "bicubic", "lanczos"):
            resized = functional.resize(pixels, sizes[:1:-1], InterpolationMode(name), antialias=True)
            entry[name] = tiny.digest(resized.permute(1, 2, 0).numpy())
        yield entry


def smolvlm_views():
    """The grid and a digest of the views that transformers cuts, also where the long side is no multiple of a tile."""
    processor = references.Transformers(tiny.checkpoint("smolvlm")).processor.image_processor
    generator = np.random.RandomState(0)
    for long_side, split in [(256, True)] * 60 + [(200, True)] * 30 + [(129, True), (50, True), (256, False)] * 10:
        size = np.exp(generator.uniform(1.5, 6, 2)).astype(int).tolist()
        if long_side == 129:
            size[1] = size[0] + generator.randint(-1, 2)
        out = processor(
            Image.fromarray(tiny.noise(*size)),
            size={"longest_edge": long_side},
            do_image_splitting=split,
            do_rescale=False,
            do_normalize=False,
            return_row_col_info=True,
            return_tensors="pt",
        )
        views = tiny.digest(out["pixel_values"][0].permute(0, 2, 3, 1).byte().numpy())
        grid = [int(out[key][0][0]) for key in ("rows", "cols")]
        yield {"size": size, "long_side": long_side, "split": split, "grid": grid, "views": views}


def real_smolvlm():
    """The published weights. The picture is one view, and its question has many fair answers, so that errors show."""
    reference = references.Transformers("HuggingFaceTB/SmolVLM-256M-Instruct")
    reference.processor.image_processor.size = {"longest_edge": 512}
    prompts = {"picture": [{"file": "../../examples/receipt.png"}, "Describe this image."]}
    prompts["text-only"] = ["Name three rivers in Europe."]
    for name, parts in prompts.items():
        pictured = [np.array(Image.open(p).convert("RGB")) if isinstance(p, Path) else p for p in tiny.prompt_of(parts)]
        yield with_runs({"name": name, "prompt": parts} | reference.answer(pictured, 20))


OTHERS = {"smolvlm-256m": real_smolvlm, "resampling": resampling, "smolvlm-views": smolvlm_views}


def answers(name):
    if name in OTHERS:
        return list(OTHERS[name]())
    model = tiny.MODELS[name]
    if model.answers:
        return [with_runs(case) for case in model.answers()]
    reference = model.reference(tiny.checkpoint(name))
    stored = tiny.stored(name) if (tiny.ANSWERS / f"{name}.json").exists() else []
    seeds = {case["name"]: case["seed"] for case in stored}  # searching on from these keeps a rerun short
    return [with_runs(find_case(reference, *entry, seeds.get(entry[0], 0))) for entry in model.prompts.items()]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or [*tiny.MODELS, *OTHERS]:
        write(name, answers(name))
