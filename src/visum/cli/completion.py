"""`visum completion`: a shell's completion script, made from the parsers."""

import argparse

from visum.checkpoint.catalogue import CATALOGUE
from visum.cli import build_parser

_PATHS = {"FILE", "FOLDER", "DIR", "PATH", "IMAGE"}  # as the help calls their values
_MODELS = {"MODEL", "CHECKPOINT"}
_NAMES = " ".join(entry.name for entry in CATALOGUE)
# With "files" in the function's name, shtab has bash treat what it gives as paths.
_MODEL_FUNCTIONS = {
    "bash": f'_visum_names_and_files() {{ compgen -W "{_NAMES}" -f -- "$1"; }}',
    "zsh": f"_visum_names_and_files() {{ _alternative 'names:model:({_NAMES})' 'files:file:_files'; }}",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Add this line to ~/.bashrc, or its like to ~/.zshrc: eval "$(visum completion bash)"'
    parser.add_argument("shell", choices=["bash", "zsh"], help="the shell that will read the script")


def execute(arguments: argparse.Namespace) -> None:
    import shtab

    parser = build_parser()
    _complete_paths(parser, shtab.FILE)
    print(shtab.complete(parser, arguments.shell, preamble=_MODEL_FUNCTIONS[arguments.shell]))


def _complete_paths(parser: argparse.ArgumentParser, completer: object) -> None:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                _complete_paths(command, completer)
        elif action.nargs != 0 and (action.metavar or action.dest.upper()) in _PATHS:
            vars(action)["complete"] = completer
        elif action.nargs != 0 and (action.metavar or action.dest.upper()) in _MODELS:
            vars(action)["complete"] = dict.fromkeys(_MODEL_FUNCTIONS, "_visum_names_and_files")
