"""Pictures per minute of `visum batch`, beside a loop that starts llama-mtmd-cli for each picture.

Both read the same GGUF files, decode greedily, write the same number of tokens and are timed with their start-up.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

VISUM = [sys.executable, "-c", "import sys, visum.cli; sys.exit(visum.cli.main())"]


def seconds_for(commands: list[list[str]]) -> float:
    started = time.perf_counter()
    for command in commands:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode:
            sys.exit(done.stderr.decode(errors="replace"))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True, help="a GGUF file")
    parser.add_argument("--mmproj", required=True)
    parser.add_argument("--peer", required=True, help="the path of llama-mtmd-cli")
    parser.add_argument("--image", required=True, help="turned by a further degree for each copy")
    parser.add_argument("--pictures", type=int, default=8)
    parser.add_argument("--peer-pictures", type=int, default=2, help="a loop's rate does not depend on its length")
    parser.add_argument("-n", "--tokens", default="64")
    parser.add_argument("-t", "--threads", default="2")
    arguments = parser.parse_args()
    shared = ["-m", arguments.model, "--mmproj", arguments.mmproj, "-p", "Describe this image."]
    shared += ["-n", arguments.tokens, "--ignore-eos", "--temp", "0", "-t", arguments.threads]
    with tempfile.TemporaryDirectory() as folder, Image.open(arguments.image) as image:
        pictures = [str(Path(folder, f"{number}.png")) for number in range(arguments.pictures)]
        for number, picture in enumerate(pictures):
            image.convert("RGB").rotate(number).save(picture)
        loop = [[arguments.peer, *shared, "--image", picture] for picture in pictures[: arguments.peer_pictures]]
        runs = {
            "visum batch": (len(pictures), [[*VISUM, "batch", *shared, "-o", f"{folder}/out.jsonl", *pictures]]),
            "llama-mtmd-cli loop": (len(loop), loop),
        }
        for name, (count, commands) in runs.items():
            seconds = seconds_for(commands)
            print(f"{name}: {count} pictures in {seconds:.1f} s, {60 * count / seconds:.1f} a minute", flush=True)


if __name__ == "__main__":
    main()
