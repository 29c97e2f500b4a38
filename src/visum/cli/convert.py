"""`visum convert`: a checkpoint to GGUF."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from visum.cli.flags import adapter_scales, add_adapter_flags
from visum.cli.terminal import exit_on_interrupt
from visum.quantising.mixes import ALIASES, MIXES


def _threads(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 1024):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 1024, not {text!r}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint folder, a hub name, or a name from `visum models`")
    parser.add_argument(
        "--outtype",
        type=str.lower,
        choices=[*MIXES, *ALIASES],
        metavar="TYPE",
        default="f16",
        help=f"how matrices are stored: {', '.join(MIXES)} (default: f16)",
    )
    parser.add_argument(
        "-t", "--threads", type=_threads, metavar="N", help="default: the CPUs that the process may use"
    )
    add_adapter_flags(parser.add_argument)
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
        with ExitStack() as writing:

            @contextmanager
            def opening() -> Iterator[None]:
                with exit_on_interrupt():
                    yield
                writing.enter_context(_unwind_on_termination())

            wanted = arguments.model, arguments.outtype, arguments.outfile, arguments.mmproj
            path = convert(*wanted, progress, opening, lora=adapter_scales(arguments), threads=arguments.threads)
    finally:
        if bar.live.is_started:
            bar.stop()
    print(path)


@contextmanager
def _unwind_on_termination() -> Iterator[None]:
    """`kill` or a closed terminal raises SystemExit, so that the unfinished file is removed. `nohup` still holds."""
    fatal = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")
        and signal.getsignal(number) is signal.SIG_DFL
        and threading.current_thread() is threading.main_thread()
    ]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
