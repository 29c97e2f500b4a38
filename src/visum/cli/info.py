"""`visum info`: what a model's files hold and what will run them."""

import argparse
import json
import sys
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from visum.cli.flags import add_source_flags
from visum.cli.terminal import exit_on_interrupt, harmless

_MARGIN, _WIDTH = 15, 100


def configure(parser: argparse.ArgumentParser) -> None:
    add_source_flags(parser, positional=True)
    parser.add_argument("--precision", choices=["exact", "fast"], default="fast", help="as for visum run")
    parser.add_argument("--backend", choices=["auto", "cpu", "numpy", "torch"], default="auto", help="as for visum run")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(arguments: argparse.Namespace) -> None:
    from visum.api.facts import gather_facts
    from visum.backends import open_backends

    backends = open_backends(arguments.backend, arguments.precision, None, None)
    with exit_on_interrupt():
        progress = sys.stderr.isatty()
        facts = gather_facts(arguments.model, arguments.mmproj, backends, arguments.precision, progress=progress)
    if arguments.json:
        print(json.dumps(facts))
        return
    for title, entries in _sections(facts):
        for number, line in enumerate(entries):
            print(f"{'' if number else title:{_MARGIN}}{harmless(line)}")


def _sections(facts: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    yield "Family", [f"{facts['family']} ({facts['format']})"]
    yield "Files", facts["files"]
    yield (
        "Download",
        [f"{_size(size)} of weights, not yet on this machine"] if (size := facts["download_bytes"]) else [],
    )
    yield "Video", ["yes" if facts["takes_video"] else "only as sampled frames, each a picture"]
    yield "Licence", _wrap(facts["licence"] or "")
    for part in ("tower", "projector", "decoder", "preprocessing"):
        yield part.capitalize(), _pairs(facts[part])
    types = facts["weight_types"].items()
    yield "Weights", [f"{part}: " + ", ".join(f"{t} {_size(n)}" for t, n in sizes.items()) for part, sizes in types]
    widened = "{} runs as {}: {} in the file, {} here".format
    yield (
        "Widened",
        [widened(t, w["to"], _size(w["file_bytes"]), _size(w["bytes"])) for t, w in facts["widened"].items()],
    )
    weights, per_token = facts["memory"]["weight_bytes"], facts["memory"]["cache_bytes_per_token"]
    yield "Memory", [f"{_size(weights)} of weights, and {_size(per_token)} of cache for each token"]
    yield "Back end", _pairs(facts["backend"])
    yield "Assumed", [f"{key} = {_shown(value)}" for key, value in facts["assumed"].items()]
    yield "Corrected", [line for text in facts["corrected"] for line in _wrap(text)]
    yield "Unknown keys", _wrap(" ".join(facts["unknown"]))
    yield "Never in GGUF", [line for text in facts["unrecorded"] for line in _wrap(text)]


def _pairs(values: Mapping[str, Any]) -> list[str]:
    """The options that are in force."""
    used = {name: value for name, value in values.items() if value is not None and value not in ([], ())}
    return _wrap(" ".join(f"{name}={_shown(value)}" for name, value in used.items()))


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join("x".join(map(str, item)) if isinstance(item, tuple) else _shown(item) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value).replace("\n", "\\n")


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH - _MARGIN, break_on_hyphens=False)


def _size(count: int) -> str:
    scale, unit = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / scale:.1f} {unit}"
