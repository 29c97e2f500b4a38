"""Time and peak memory of `visum batch` as the files grow in number. Use a tiny model, so that the job shows."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

VISUM = [sys.executable, "-c", "import sys, visum.cli; sys.exit(visum.cli.main())"]


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and peak resident MB."""
    started = time.perf_counter()
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("visum batch failed")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--files", type=int, nargs="+", default=[1000, 3000, 10_000])
    arguments = parser.parse_args()
    print("| Files | Seconds | ms a file | Peak MB | Seconds to find all done |\n|--:|--:|--:|--:|--:|")
    for count in arguments.files:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(count):
                Image.new("RGB", (32, 32), (number % 256, number // 256 % 256, 0)).save(Path(folder, f"{number}.png"))
            command = [*VISUM, "batch", "-m", arguments.model, "-p", "Describe.", "-n", "2", "-t", "1"]
            command += ["-o", f"{folder}/out.jsonl", folder]
            (seconds, peak), (again, _) = measure(command), measure(command)
            print(
                f"| {count:,} | {seconds:.1f} | {1000 * seconds / count:.2f} | {peak:.1f} | {again:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
