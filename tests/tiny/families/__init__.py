"""One module for each family of tiny models. Its `MODELS` gives a `Tiny` for each name, and is found by looking.

These modules are imported by every test, so they import PyTorch only inside their functions.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

MARGIN = 0.1  # the least lead of a chosen token, so that rounding never decides one

# A picture is its width and height. Seeds are tried, for pictures, {seed} and {word}, until an answer suits.
PROMPTS = {
    "picture": [(200, 120), "What is in this picture?"],
    "tall": [(45, 301), "Read the text: café 12345, 中文."],
    "two-pictures": ["Compare ", (24, 15), " and ", (90, 91), " in one line."],
    "text-only": ["What is the total of {seed} and 80?"],
    "stops-early": ["{word}"],
}


def from_transformers(folder, *classes):
    from tiny.references import Transformers

    return Transformers(folder, *classes)


@dataclass(frozen=True)
class Tiny:
    write: Callable  # fills an empty folder with the checkpoint
    prompts: dict  # by the case's name; the shared tests need "picture", "tall" and "text-only"
    reference: Callable = from_transformers  # from the folder, something with `answer(prompt, limit)`
    answers: Callable | None = None  # makes all the stored cases, in place of the search through `reference`
    gguf: bool = True  # False if the family has no GGUF form
    slack: float = 1.0  # multiplies the tolerances of `fast` and of rounded weights; give the reason beside it
    built_in: bool = True  # False keeps it out of the tests of every family


def find() -> dict[str, Tiny]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {name: model for module in modules for name, model in module.MODELS.items()}
