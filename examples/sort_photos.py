"""Sort a folder of photos into a folder for each label. It copies them, and overwrites nothing.

    python examples/sort_photos.py photos/ sorted/ cat dog food landscape

A photo goes to sorted/unsure if no label stands out, or the model would rather have answered something else.
"""

import argparse
import filecmp
import itertools
import shutil
import sys
from pathlib import Path

import visum

SURE = 0.6  # the best label's least probability
COVERED = 0.1  # the least probability that the model answers with any of the labels


def copy_into(photo: Path, folder: Path) -> Path:
    """Under its own name or, if another file has that, as photo-2.jpg. A second run copies nothing again."""
    folder.mkdir(parents=True, exist_ok=True)
    names = itertools.chain([photo.name], (f"{photo.stem}-{number}{photo.suffix}" for number in itertools.count(2)))
    while True:
        copy = folder / next(names)
        try:
            copy.touch(exist_ok=False)
        except FileExistsError:
            if copy.is_file() and filecmp.cmp(photo, copy, shallow=False):
                return copy
        else:
            shutil.copy2(photo, copy)
            return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("labels", nargs="+")
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    arguments = parser.parse_args()
    source, target, labels = arguments.photos.resolve(), arguments.target.resolve(), arguments.labels
    if not source.is_dir() or target.is_relative_to(source):
        parser.error("name a folder of photos, and a target outside it.")
    if len(set(labels)) < max(len(labels), 2) or any(Path(label).name != label or label == ".." for label in labels):
        parser.error("give two or more different labels, each of which can be a folder's name.")

    prompt = f"What does the photo show? Answer with one of: {', '.join(labels)}."
    with visum.load(arguments.model) as model:
        for photo in sorted(path for path in source.rglob("*") if path.is_file()):
            if any(part.startswith(".") for part in photo.relative_to(source).parts):  # such as a phone's .thumbnails
                continue
            try:
                choice = model.choose(prompt, photo, choices=labels, image_max_tokens=64)
            except visum.ImageError as error:
                cause, _, _remedy = str(error).rpartition(". ")  # the remedy names flags that this script lacks
                print(f"not copied: {cause or error}", file=sys.stderr)
                continue
            probability = choice.probabilities[choice.best]
            sure = probability >= SURE and choice.coverage >= COVERED
            copy = copy_into(photo, target / (choice.best if sure else "unsure"))
            print(f"{copy.relative_to(target)}: {choice.best}, {probability:.0%}")


if __name__ == "__main__":
    try:
        main()
    except (visum.Error, OSError) as error:
        raise SystemExit(error) from None
