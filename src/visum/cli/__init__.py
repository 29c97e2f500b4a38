"""The `visum` command. Each subcommand is a module with `configure(parser)` and `execute(arguments)`."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

import visum
from visum.cli.parser import CommandParser
from visum.cli.terminal import INTERRUPTED, note, prepare_stdout

COMMANDS = {
    "run": "answer one prompt",
    "chat": "hold a conversation in the terminal",
    "read": "turn PDFs and scans into Markdown",
    "locate": "find boxes or points in a picture",
    "batch": "answer for every picture, PDF page and video in some folders",
    "serve": "serve the OpenAI, Ollama and Anthropic APIs, and a web page",
    "models": "list models to try, and those that are on this machine",
    "pull": "download a model from the hub, or update the cached copy",
    "convert": "write a checkpoint as GGUF",
    "info": "show what a model's files hold and what will run them",
    "verify": "compare with transformers, stage by stage",
    "bench": "measure speed, beside this machine's ceilings and llama.cpp",
    "completion": "print a completion script for a shell",
}
_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


def build_parser(only: str | None = None) -> argparse.ArgumentParser:
    """With `only`, no other subcommand's module is imported."""
    parser = argparse.ArgumentParser("visum", description=visum.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"visum {visum.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=CommandParser)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if only in (None, name):
            import_module(f"visum.cli.{name}").configure(command)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    try:
        return _execute(sys.argv[1:] if words is None else words)
    except visum.Error as error:
        note(str(error))
    except MemoryError:
        note("out of memory. Use a smaller or quantised model, or fewer or smaller pictures (--image-max-tokens).")
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _drop_unwritten_output()
        return _CLOSED_PIPE
    except OSError as error:
        _drop_unwritten_output()
        note(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
    return 1


def start() -> int:
    """`main` as a process of its own, whose start and exit count in the wait for an answer."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or NumPy's idle threads spin on the kernels' cores
    gc.set_threshold(100_000)  # importing makes many objects and no garbage
    status = main()
    if status == INTERRUPTED:
        from visum.backends.cpu.packed_cache import abandon_writing

        abandon_writing()
    gc.freeze()  # Python's last collections would only walk over them again
    return status


def _execute(words: Sequence[str]) -> int:
    prepare_stdout()
    if words and words[0] == "help":
        words = [*words[1:2], "--help"]
    parser = build_parser(words[0] if words else "")
    if words and words[0].startswith("-") and words[0] not in ("-h", "--help", "--version"):
        parser.exit(2, f"visum: error: a command comes before {words[0]}, as in `visum run {words[0]} ...`.\n")
    arguments = parser.parse_args(words)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        status = import_module(f"visum.cli.{arguments.command}").execute(arguments)
    sys.stdout.flush()
    return int(status or 0)


def _drop_unwritten_output() -> None:
    """Python would try it again at exit, and print a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
