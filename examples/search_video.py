"""Search a video: ask a yes-or-no question about each stretch, and print the times where the answer is yes.

    python examples/search_video.py garden.mp4 "Is there a cat?"

It needs visum's video extra.
"""

import argparse
import math
from datetime import timedelta

import visum
from visum.media.video import duration


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("video")
    parser.add_argument("question")
    parser.add_argument("--seconds", type=int, default=5, help="the length of a stretch")
    parser.add_argument("--threshold", type=float, default=0.5, help="the least probability of yes")
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    arguments = parser.parse_args()
    if arguments.seconds < 1:
        parser.error("a stretch lasts at least a second.")

    length, found = math.ceil(duration(arguments.video)), False
    with visum.load(arguments.model) as model:
        for start in range(0, length, arguments.seconds):
            end = min(start + arguments.seconds, length)
            stretch = visum.Video(arguments.video, max_frames=4, start=start, end=end)
            choice = model.choose(f"{arguments.question} Answer yes or no.", videos=[stretch], choices=["yes", "no"])
            if (yes := choice.probabilities["yes"]) >= arguments.threshold:
                print(f"{timedelta(seconds=start)} to {timedelta(seconds=end)}  {yes:.0%}", flush=True)
                found = True
    if not found:
        print("Not found.")


if __name__ == "__main__":
    try:
        main()
    except visum.Error as error:
        raise SystemExit(error) from None
