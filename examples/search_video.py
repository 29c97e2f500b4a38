"""Search a video: ask a yes-or-no question about each stretch, and print the times where the answer is yes.

    python examples/search_video.py garden.mp4 "Is there a cat?"

It needs visum's video extra.
"""

import argparse
import math
import sys
from datetime import timedelta
from pathlib import Path

import visum
from visum.batch import answer_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("video", type=Path)
    parser.add_argument("question")
    parser.add_argument("--seconds", type=int, default=5, help="the length of a stretch")
    parser.add_argument("--threshold", type=float, default=0.5, help="the least probability of yes")
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    arguments = parser.parse_args()
    if not arguments.video.is_file():
        parser.error(f"{arguments.video} is not a file.")
    if arguments.seconds < 1 or not 0 <= arguments.threshold <= 1:
        parser.error("a stretch lasts at least a second, and the threshold is from 0 to 1.")

    prompt, found, failed = f"{arguments.question} Answer yes or no.", [], False
    with visum.load(arguments.model) as model:
        for line in answer_files(
            model, arguments.video, prompt, choices=["yes", "no"], videos="all", segment=arguments.seconds, max_frames=4
        ):
            if "error" in line:
                print(f"not searched: {line['error']}", file=sys.stderr)
                failed = True
            elif "start" not in line:
                parser.error(f"{arguments.video} is not a video.")
            elif (yes := line["probabilities"]["yes"]) >= arguments.threshold:
                found.append((line["start"], line["end"], yes))
    for start, end, yes in sorted(found):  # stretches finish in any order
        print(f"{timedelta(seconds=start)} to {timedelta(seconds=math.ceil(end))}  {yes:.0%}")
    if failed:
        raise SystemExit(1)
    if not found:
        print("Not found.")


if __name__ == "__main__":
    try:
        main()
    except visum.Error as error:
        raise SystemExit(error) from None
