"""What `model.choose` costs, beside one question about the same picture.

    python benchmarks/choosing.py -m MODEL [--mmproj FILE] [--image-max-tokens N]

Both get the same prompt. The question's answer is cut to two tokens, as a word and its end would be. The calls take
turns, and each figure is a median. "Picture cached" is a second, different question about a picture.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import visum

PICTURE = Path(__file__).parents[1] / "examples" / "receipt.png"
WORDS = ["receipt", "invoice", "letter", "menu", "passport", "ticket", "photograph", "map", "form", "newspaper"]
PHRASES = [
    *("till receipt", "tax invoice", "handwritten letter", "restaurant menu", "driving licence"),
    *("boarding pass", "holiday photograph", "street map", "application form", "newspaper article"),
]


def milliseconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--mmproj")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("--image-max-tokens", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    model = visum.load(arguments.model, arguments.mmproj, threads=arguments.threads)
    budget = arguments.image_max_tokens
    model.ask("Describe it.", PICTURE, max_tokens=2, image_max_tokens=budget)  # packs the weights, and fills the caches

    print("| Ten labels | Picture | Question, ms | Choice, ms | Ratio |\n|---|---|---|---|---|")
    for kind, labels in ("Words", WORDS), ("Phrases", PHRASES):
        for cached in (False, True):
            calls = partial(model.ask, max_tokens=2, ignore_eos=True), partial(model.choose, choices=labels)
            times: tuple[list[float], ...] = [], []
            for repeat in range(arguments.repeats):
                for number, (call, taken) in enumerate(zip(calls, times, strict=True)):
                    # The number keeps the text out of the prefix cache.
                    prompt = f"{2 * repeat + number}. What is this? Answer with one of: {', '.join(labels)}."
                    taken.append(
                        milliseconds(partial(call, prompt, PICTURE, image_max_tokens=budget, cache_prompt=cached))
                    )
            question, choice = map(statistics.median, times)
            state = "cached" if cached else "new"
            print(f"| {kind} | {state} | {question:.0f} | {choice:.0f} | {choice / question:.2f} |", flush=True)


if __name__ == "__main__":
    main()
