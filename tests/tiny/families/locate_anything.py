"""LocateAnything."""

import shutil
from pathlib import Path

import tiny
from tiny.families import MARGIN, Tiny

_FIND = "Locate all the instances that matches the following description: "
# The stored decoder was fitted to these prompts with other pictures, so most answers here are broken boxes.
_PROMPTS = {
    "picture": [(451, 300), _FIND + "cat</c>dog."],
    "two-labels": [(600, 400), _FIND + "cup</c>spoon."],
    "line": [(1024, 88), "Please locate the text referred as total."],
    "ocr": [(640, 480), "Detect all the text in box format."],
    "speck": [(24, 15), "Locate a single instance that matches the following description: dog."],
    "tall": [(130, 700), "Point to: the button."],
    "two-pictures": [(24, 15), (451, 300), "Point to: the cat in the second image."],
}


def write(folder):
    """Stored, because random weights never write a box: its decoder was fitted to a few made-up answers."""
    shutil.copytree(Path(__file__).parents[1] / "locate-anything", folder, dirs_exist_ok=True)


def answers():
    """The text-only answer was made by NVIDIA's own code. It is kept, and the reference must reproduce it."""
    from tiny.locate_reference import LocateAnything

    reference = LocateAnything(tiny.checkpoint("locate-anything"))
    kept = next(case for case in tiny.stored("locate-anything") if case["name"] == "text-only")
    kept["prompt_ids"] = tiny.case("locate-anything", "text-only").prompt_ids
    again = reference.answer(kept["prompt"]) | reference.parallel_answers(kept["prompt"])
    assert all(again[key] == kept[key] for key in ("output_ids", "fast_ids", "hybrid_ids", "forward_passes"))
    found = []
    for name, outline in _PROMPTS.items():
        for seed in range(100):
            parts = [part if isinstance(part, str) else [*part, seed] for part in outline]
            prompt = tiny.prompt_of(parts)
            answer = reference.answer(prompt)
            if answer["min_margin"] >= MARGIN and len(answer["output_ids"]) > 4:
                found.append({"name": name, "prompt": parts} | answer | reference.parallel_answers(prompt))
                break
        else:
            raise SystemExit(f"no seed suits the case {name}")
    return [*found, kept]


MODELS = {"locate-anything": Tiny(write, _PROMPTS, answers=answers)}
