"""The `visum` command. Each subcommand is a module with `configure(parser)` and `execute(arguments)`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import visum

COMMANDS = {
    "run": "answer one prompt",
    "chat": "hold a conversation in the terminal",
    "locate": "find boxes or points in a picture",
    "batch": "answer for every picture and PDF page in some folders",
    "serve": "start an OpenAI-compatible server with a web page",
    "convert": "write a checkpoint as GGUF",
    "info": "show what a model's files hold and what will run them",
    "verify": "compare with transformers, stage by stage",
    "bench": "measure speed, beside this machine's ceilings and llama.cpp",
}


def build_parser(only: str | None = None) -> argparse.ArgumentParser:
    """With `only`, no other subcommand's module is imported."""
    parser = argparse.ArgumentParser("visum", description=visum.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"visum {visum.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if only in (None, name):
            import_module(f"visum.cli.{name}").configure(command)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    try:
        arguments = build_parser(words[0] if words else "").parse_args(words)
        return int(import_module(f"visum.cli.{arguments.command}").execute(arguments) or 0)
    except visum.Error as error:
        print(f"visum: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
