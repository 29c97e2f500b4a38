"""`visum convert`: a checkpoint to GGUF."""

import argparse
import sys

from visum.cli.terminal import exit_on_interrupt


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint folder or a hub name")
    parser.add_argument(
        "--outtype",
        type=str.lower,
        choices=["f32", "f16", "bf16", "q8_0"],
        default="f16",
        help="how matrices are stored (default: f16); llama-quantize makes other types",
    )
    parser.add_argument("--outfile", metavar="FILE", help="a file or a folder (default: [mmproj-]NAME-TYPE.gguf here)")
    parser.add_argument(
        "--mmproj", action="store_true", help="write the vision tower and projector, not the text model"
    )


def execute(arguments: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.progress import Progress

    from visum.api.convert import convert

    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task("Writing")

    def show(done: int, total: int) -> None:
        bar.start()  # not before now: a download has a bar of its own
        bar.update(task, completed=done, total=total)

    progress = show if sys.stderr.isatty() else None
    try:
        path = convert(
            arguments.model, arguments.outtype, arguments.outfile, arguments.mmproj, progress, exit_on_interrupt
        )
    finally:
        if bar.live.is_started:
            bar.stop()
    print(path)
