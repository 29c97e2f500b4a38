"""The words after --choices: labels, and perhaps the paths that follow them."""

import argparse
import os
import re
from pathlib import Path

from visum.errors import RequestError

_REMEDY = "Give the labels as one word with commas, as in --choices cat,dog,'sea lion'."


def take_choices(arguments: argparse.Namespace) -> list[str] | None:
    """The labels. Paths that argparse took for labels go back to `arguments.paths`, and a doubtful word is refused."""
    if arguments.choices is None:
        return None
    labels = []
    for words in arguments.choices:
        while len(words) > 1 and _is_path(words):
            arguments.paths.insert(0, words.pop())
        if len(words) > 1 and _exists(words[-1]):
            # A folder with a plain name, which may as well be one that pictures are sorted into.
            has_input = arguments.paths or arguments.files_from or _exists(arguments.ray or "")
            if has_input or _exists(words[-2]) or words is not arguments.choices[-1]:
                arguments.refuse(f"{words[-1]!r} after --choices may be a label or a folder. {_REMEDY}")
            arguments.paths.append(words.pop())
        if len(words) == 1 or any(word.endswith(",") for word in words):
            words = " ".join(words).removesuffix(",").split(",")
        elif listed := next((word for word in words if re.search(r",\S", word)), None):
            arguments.refuse(f"--choices has the list {listed!r} and other words, which name no file. {_REMEDY}")
        labels += [word.strip() for word in words]
    if len(labels) > 1 and re.fullmatch(r"[\[({][^\])}]*", labels[0]) and labels[-1].endswith(tuple("])}")):
        arguments.refuse(f"the brackets of --choices would be part of the labels, as in {labels[0]!r}. {_REMEDY}")
    if len(labels) == 1:
        raise RequestError(f"there are too few choices: {labels[0]!r} is one label. {_REMEDY}")
    return labels


def _is_path(words: list[str]) -> bool:
    """Whether the last word can be nothing else."""
    word = words[-1]
    if word.endswith(("/", os.sep)) or re.search(r"\*.*[./]", word):
        return True
    follows_a_list = re.search(r",\s*\S", words[0]) and not words[0].endswith(",")
    plain_folder = Path(word).name == word and os.path.isdir(word)  # noqa: PTH112 (Path's can raise)
    return _exists(word) and bool(follows_a_list or not plain_folder)


def _exists(word: str) -> bool:
    return os.path.lexists(os.path.expanduser(word))  # noqa: PTH111 (pathlib's can raise)
