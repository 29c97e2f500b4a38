"""Rewrites answers/*.json from the PyTorch references. Needs the `verify` extra.

cd tests && python -m tiny.make_answers [NAME...]
"""

import itertools
import json
import random
import string
import sys

import torch

import tiny
from tiny import references

LIMIT = 12  # tokens in an answer
MARGIN = 0.1  # the least lead of a chosen token, so that rounding never decides one

_COMMON = {
    "picture": [(200, 120), "What is in this picture?"],
    "tall": [(45, 301), "Read the text: café 12345, 中文."],
    "two-pictures": ["Compare ", (24, 15), " and ", (90, 91), " in one line."],
    "text-only": ["What is the total of {seed} and 80?"],
    "stops-early": ["{word}"],
}
_LFM2 = _COMMON | {
    "halves": [(432, 400), "Read it."],  # 13.5 and 12.5 tokens a side
    "strip": [(1030, 90), "Read it."],  # under 16 patches high
    "tiled": [(1100, 500), "Read it."],
}
PROMPTS = {
    "smolvlm": _COMMON | {"large": [(701, 530), "Read it."]},
    "lfm2-vl": _LFM2,
    "lfm2.5-vl": _LFM2,
    "llava-1.5": _COMMON | {"large": [(701, 530), "Read it."]},
    "llava-1.6": _COMMON | {"tiled": [(701, 530), "Read it."]},
    "nanollava": _COMMON | {"large": [(701, 530), "Read it."], "text-only": ["Spell {word}"]},
    "granite-vision": _COMMON
    | {"tiled": [(451, 300), "Read it."], "two-pictures": ["See", (24, 15), (45, 301), "{word}"]},
}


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


def answers(name):
    reference = (references.NanoLlava if name == "nanollava" else references.Transformers)(tiny.checkpoint(name))
    path = tiny.ANSWERS / f"{name}.json"
    stored = json.loads(path.read_text(encoding="utf-8")) if path.exists() else []
    seeds = {case["name"]: case["seed"] for case in stored}  # searching on from these keeps a rerun short
    return [with_runs(find_case(reference, *entry, seeds.get(entry[0], 0))) for entry in PROMPTS[name].items()]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or PROMPTS:
        write(name, answers(name))
