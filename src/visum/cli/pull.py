"""`visum pull`: download a model from the hub, or bring the cached copy up to date."""

import argparse
import sys

from visum.cli.terminal import exit_on_interrupt


def configure(parser: argparse.ArgumentParser) -> None:
    names = "a name from `visum models`, USER/REPO[@REVISION], or hf:USER/REPO[:QUANT][@REVISION]"
    parser.add_argument("model", metavar="MODEL", help=names)


def execute(arguments: argparse.Namespace) -> None:
    from visum.api.sources import open_model
    from visum.checkpoint.folder import Checkpoint
    from visum.errors import RequestError

    if arguments.model.startswith("ollama:"):
        raise RequestError(f"visum only reads Ollama's store. Run `ollama pull {arguments.model.partition(':')[2]}`.")
    with exit_on_interrupt():
        source = open_model(arguments.model, progress=sys.stderr.isatty(), refresh=True)
    print(*([source.folder] if isinstance(source, Checkpoint) else [source.text.path, source.mmproj.path]), sep="\n")
