"""What `fast` and the 8-bit KV cache cost in accuracy, against `exact` on the same files.

    python benchmarks/precision.py -m MODEL [--mmproj FILE]

Each setting encodes the picture itself and is fed `exact`'s answers to quantisation.py's questions. The figures are the
absolute changes in those tokens' log-probabilities, and in those of the last 256 of some 2,000 tokens of the manual.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from quantisation import Passage, answer, logprobs

import visum

TEXT = Path(__file__).parents[1] / "docs" / "api.md"
SETTINGS: dict[str, dict[str, Any]] = {"`fast`": {}, "`fast`, 8-bit KV cache": {"kv_cache": "int8"}}


def chosen(model: visum.Model, passages: list[Passage]) -> Any:
    tokens = [token for ids, _, count in passages for token in ids[-count:]]
    return logprobs(model, passages)[range(len(tokens)), tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--mmproj")
    arguments = parser.parse_args()
    exact = visum.load(arguments.model, arguments.mmproj, backend="cpu", precision="exact")
    passages = answer(exact)
    long: list[Passage] = [(exact.ask(TEXT.read_text("utf-8")[:9000], max_tokens=0).prompt_ids[:2000], [], 256)]
    references = chosen(exact, passages), chosen(exact, long)
    print("| Setting | Answers: mean | Largest | Long text: mean | Largest |\n|---|---|---|---|---|")
    for name, settings in SETTINGS.items():
        model = visum.load(arguments.model, arguments.mmproj, backend="cpu", **settings)
        own = [(ids, rows, count) for (ids, _, count), (_, rows, _) in zip(passages, answer(model), strict=True)]
        shifts = [np.abs(chosen(model, fed) - wanted) for fed, wanted in zip((own, long), references, strict=True)]
        print(f"| {name} | " + " | ".join(f"{shift.mean():.4f} | {shift.max():.3f}" for shift in shifts) + " |")


if __name__ == "__main__":
    main()
