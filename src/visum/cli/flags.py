"""The flags that several commands share."""

import argparse
from typing import Any

import visum


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """Which model: `arguments.model` and `arguments.mmproj`."""
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-mm", "--mmproj")


def add_model_flags(parser: argparse.ArgumentParser, *, precision: str = "fast") -> None:
    """Which model, and how it runs."""
    add_source_flags(parser)
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-c", "--ctx-size", dest="context", type=int)
    parser.add_argument("--precision", choices=["exact", "fast"], default=precision)
    parser.add_argument("--backend", choices=["auto", "cpu", "numpy", "torch"], default="auto")
    parser.add_argument("--device")
    parser.add_argument("--chat-template")


def add_generation_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", dest="max_tokens", type=int)
    parser.add_argument("--temp", dest="temperature", type=float)
    parser.add_argument("--ignore-eos", action="store_true")
    parser.add_argument("--image-max-tokens", type=int)
    parser.add_argument("--decode", choices=["slow", "fast", "hybrid", "verified"])


def load_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `visum.load`."""
    names = "model", "mmproj", "threads", "context", "precision", "backend", "device", "chat_template"
    return {name: getattr(arguments, name) for name in names}


def load_model(arguments: argparse.Namespace, **settings: Any) -> "visum.Model":
    return visum.load(**load_settings(arguments) | settings)


def generation_options(arguments: argparse.Namespace) -> "visum.Options":
    """The options that the user set, checked."""
    from visum.engine.options import Options, check_options

    return check_options({name: getattr(arguments, name, None) for name in Options.__annotations__})
