"""Whether time and memory grow faster than the arithmetic does, at ten times the usual size.

    python benchmarks/scaling.py images|prompt|patches -m MODEL [--mmproj FILE]

`patches` needs a model that keeps a picture's size, such as Qwen3-VL. Memory is the whole process's peak.
Arithmetic is also given as its time at the ceilings, since attention grows fastest and has the dearest number format.
"""

import argparse
import json
import sys
from collections import Counter
from typing import Any

import numpy as np

import visum
from visum.api.model import runners
from visum.backends.cpu.executable import CpuExecutable
from visum.bench.processes import own_peak_mb, run_timed
from visum.bench.stages import FILLER, QUESTION
from visum.bench.work import Profile


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    model = visum.load(arguments.model, arguments.mmproj, backend="cpu", cache_mb=0)
    random, times = np.random.default_rng(0), arguments.times
    shapes = {"images": [(88, 1024, 3)] * times, "prompt": [], "patches": [(448, 448 * times, 3)]}[arguments.what]
    pictures = [random.integers(0, 256, shape, np.uint8) for shape in shapes if times]
    profiles = []
    for executable in (runner.executable for runner in runners(model)):
        assert isinstance(executable, CpuExecutable)
        executable.profiler = Profile(executable)
        profiles.append(executable.profiler)
    answer = model.ask(FILLER * times if arguments.what == "prompt" else QUESTION, pictures, max_tokens=1)
    operations = sum((profile.total(0).operations for profile in profiles), Counter())
    return {
        "operations": operations,
        "Gop": operations.total() / 1e9,
        "seconds": sum(answer.timings[f"{stage}_ms"] for stage in ("preprocess", "encode", "prefill")) / 1000,
        "MB": own_peak_mb() or 0,
        "ceilings": {name: executable.engine.measure_ceiling(name) for name in operations},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["images", "prompt", "patches"])
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--mmproj")
    parser.add_argument("--times", type=int, help="measure this one size, and print it as JSON")
    arguments = parser.parse_args()
    if arguments.times is not None:
        print(json.dumps(measure(arguments)))
        return
    idle, usual, large = (json.loads(run_timed([sys.executable, *sys.argv, "--times", n]).output) for n in (0, 1, 10))
    for size in usual, large:
        size["seconds at the ceilings"] = sum(n / large["ceilings"][name] for name, n in size["operations"].items())
    for unit in ("Gop", "seconds at the ceilings", "seconds"):
        print(f"{unit}: {usual[unit]:.2f} to {large[unit]:.2f}, {large[unit] / usual[unit]:.1f} times")
    print(f"MB: {idle['MB']:.0f} with no input, {usual['MB']:.0f} at the usual size, {large['MB']:.0f} at ten times")


if __name__ == "__main__":
    main()
