"""`visum bench`: speed by stage, beside the machine's ceilings and llama.cpp."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from visum.cli.flags import add_model_flags, load_model, load_settings
from visum.cli.terminal import note
from visum.errors import RequestError


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--image", type=Path, metavar="FILE", help="a picture, or a PDF's first page (default: 640x480 noise)"
    )
    parser.add_argument("--image-max-tokens", type=int, metavar="N", help="the most tokens that the picture may take")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="the best of N counts (default: 3)")
    parser.add_argument("--llama", type=Path, metavar="DIR", help="race the llama-mtmd-cli and llama-bench in DIR")
    parser.add_argument("--profile", action="store_true", help="also show each kind of op")
    parser.add_argument("--json", action="store_true", help="print everything as one JSON object")


def execute(arguments: argparse.Namespace) -> None:
    import numpy as np

    from visum.backends.cpu.threads import usable_cpus
    from visum.bench import peer, processes, stages
    from visum.engine.options import check_number
    from visum.media.pages import Document

    rounds = check_number("--rounds", arguments.rounds, int, 1, 1000)
    if arguments.image_max_tokens is not None:
        check_number("--image-max-tokens", arguments.image_max_tokens, int, 1, math.inf)
    if arguments.image:
        with Document(arguments.image) as document:
            if arguments.llama:
                peer.check_picture(arguments.image, document.format)
            picture = document.render(1)
    else:
        picture = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    threads = load_settings(arguments)["threads"] or usable_cpus()
    # The race goes first: a child's peak memory starts from its parent's.
    race = {"race": _race(arguments, threads, rounds)} if arguments.llama else {}
    model = load_model(arguments, cache_mb=0)
    _progress("timing each stage")
    report = {"model": model.name, "cpu": processes.cpu_name(), "threads": threads, "backend": model.backend}
    report |= {"precision": arguments.precision} | stages.measure(model, picture, rounds, arguments.image_max_tokens)
    report |= {"peak_mb": processes.own_peak_mb(), "unused_matrix_units": processes.unused_matrix_units()} | race
    stages.add_ceilings(report, model)
    if arguments.profile and "ceilings" not in report:
        note("only the native kernels have a profile. For one, give --backend cpu.")
    if arguments.json:
        print(json.dumps(report))
    else:
        _show(report, arguments.profile)


def _race(arguments: argparse.Namespace, threads: int, rounds: int) -> dict[str, Any]:
    from visum.api.sources import open_model
    from visum.bench import peer
    from visum.checkpoint.sources import GgufPair

    def announced() -> Iterator[int]:
        for number in range(1, rounds + 1):
            _progress(f"racing llama.cpp, round {number} of {rounds}")
            yield number

    if not arguments.image:
        raise RequestError("a race needs a picture file for both sides. Give --image.")
    if arguments.image_max_tokens is not None:
        raise RequestError("a race reads the picture at full size on both sides. Leave out --image-max-tokens.")
    if arguments.lora or arguments.quantize:
        raise RequestError("a race runs the files as they are. Give --lora or --outtype to visum convert instead.")
    programs, settings = peer.find_programs(arguments.llama), load_settings(arguments)
    pair = open_model(settings["model"], settings["mmproj"])
    if not isinstance(pair, GgufPair):
        raise RequestError("llama.cpp reads only GGUF. Write a pair with visum convert, and give that as -m.")
    own = [f"--{name}={settings[name]}" for name in ("precision", "backend", "device") if settings[name]]
    context, template = settings["context"], settings["chat_template"]
    return peer.race(programs, pair, arguments.image, threads, context, template, announced(), own)


def _progress(message: str) -> None:
    """Plain lines: an animated bar would take time from what is measured."""
    if sys.stderr.isatty():
        note(message)


def _show(report: dict[str, Any], with_ops: bool) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    from visum.bench.projection import CORES
    from visum.bench.stages import DECODED_TOKENS

    def new_table(label: str, *numbers: str) -> Table:
        return Table(label, *(Column(heading, justify="right") for heading in numbers), box=None)

    def cells(entry: dict[str, Any]) -> list[str]:
        rated = [f"{entry['rate']:.0f} {entry['unit']}", f"{entry['share_of_ceiling']:.0%}"] if "rate" in entry else []
        return [f"{entry['ms']:.1f}", *rated]

    console = Console(markup=False, highlight=False)
    backends = ", ".join(dict.fromkeys(report["backend"].values()))
    threads = f"{report['threads']} thread{'s' if report['threads'] > 1 else ''}"
    console.print(f"{report['model']}: {backends}, {report['precision']}, {threads} of {report['cpu']}", soft_wrap=True)
    table = new_table("Stage", "ms", *(["Rate", "Of the ceiling"] if "ceilings" in report else []))
    for stage, entry in report["stages"].items():
        table.add_row(stage, *cells(entry))
        for name, op in entry.get("ops", {}).items() if with_ops else ():
            table.add_row(f"  {name}", *cells(op), style="dim")
    console.print(table)
    console.print(f"Prompt: {report['prompt_tokens']} tokens, {report['image_tokens']} of them the picture's")
    console.print(
        f"Decode: {DECODED_TOKENS} tokens at {report['tokens_per_second']:.1f} a second; "
        f"a 12-row pass costs {report['window_pass_in_steps']:.2f} single steps"
    )
    if report["peak_mb"]:
        console.print(f"Peak memory: {report['peak_mb']:.0f} MB")
    if ceilings := report.get("ceilings"):
        rates = (f"{name} {rate:.0f} {'GB/s' if name == 'memory' else 'Gop/s'}" for name, rate in ceilings.items())
        console.print(f"Ceilings: {', '.join(rates)}")
        if units := report["unused_matrix_units"]:
            console.print(f"This CPU also has {' and '.join(units)}, which these and visum leave out.")
    if projection := report.get("projection"):
        console.print("\nA projection, not a measurement: the most that more cores could gain over one.")
        table = new_table("Stage", "Tasks", "Barriers", "Serial", *(f"{cores} cores" for cores in CORES))
        for stage, entry in projection.items():
            counts = f"{entry['tasks']:,}", f"{entry['barriers']:,}", f"{entry['serial_share']:.1%}"
            table.add_row(stage, *counts, *(f"{gain:.1f}x" for gain in entry["speed_up"].values()))
        console.print(table)
    if race := report.get("race"):
        console.print("\nThe race, in new processes. A ratio above 1 means that visum is ahead.")
        table = new_table("", "First token, s", "Tokens/s", "Peak MB")
        for name, side in (("visum", race["visum"]), ("llama.cpp", race["llama_cpp"])):
            table.add_row(
                name, f"{side['first_token_s']:.2f}", f"{side['tokens_per_second']:.1f}", f"{side['peak_mb']:.0f}"
            )
        table.add_row("ratio", f"{race['first_token_ratio']:.2f}x", f"{race['decode_ratio']:.2f}x")
        console.print(table)
