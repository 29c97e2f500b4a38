"""`visum completion`: a shell's completion script, made from the parsers."""

import argparse

from visum.cli import build_parser

_PATHS = {"FILE", "FOLDER", "DIR", "PATH", "MODEL", "CHECKPOINT", "IMAGE"}  # as the help calls their values


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Add this line to ~/.bashrc, or its like to ~/.zshrc: eval "$(visum completion bash)"'
    parser.add_argument("shell", choices=["bash", "zsh"], help="the shell that will read the script")


def execute(arguments: argparse.Namespace) -> None:
    import shtab

    parser = build_parser()
    _complete_paths(parser, shtab.FILE)
    print(shtab.complete(parser, arguments.shell))


def _complete_paths(parser: argparse.ArgumentParser, completer: object) -> None:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                _complete_paths(command, completer)
        elif action.nargs != 0 and (action.metavar or action.dest.upper()) in _PATHS:
            vars(action)["complete"] = completer
