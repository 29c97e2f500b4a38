"""`visum models`: the catalogue, and the models that are on this machine."""

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from visum.checkpoint.catalogue import CATALOGUE, Entry
from visum.cli.terminal import harmless

if TYPE_CHECKING:
    from visum.api.catalogue import Installed

_LEGEND = """\
~ is an estimate. Memory is for one picture, on the CPU{too_large}.
"Tried" says whether visum has run on the model's real weights; the rest have run as tiny copies of their layout.
Give a name as -m NAME, or fetch it first with `visum pull NAME`. Most other sizes and fine-tunes run too."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(arguments: argparse.Namespace) -> None:
    from visum.api.catalogue import installed

    room, found = _memory_gb(), installed()
    if arguments.json:
        print(json.dumps(_as_json(room, found)))
        return
    _print_table([["Name", "Download", "Memory", "Licence", "Tried", "Good for"], *(_row(e, room) for e in CATALOGUE)])
    crowded = not all(_fits(entry, room) for entry in CATALOGUE)
    print(f"\n{_LEGEND.format(too_large=f'; ! is more than the {room:.1f} GB here' if crowded else '')}\n")
    if found:
        rows = ([harmless(m.name), _short_name(m) or "", f"{m.file_bytes / 1e9:.1f} GB", m.family] for m in found)
        _print_table([["On this machine", "Name", "Size", "Family"], *rows])
    else:
        print("No model that visum runs is in the hub's cache or in Ollama's store yet.")


def suggestion(command: str) -> str:
    """For a command that was given no model: the largest that has been tried, and the largest of all, that fit."""
    room, job = _memory_gb(), "locate" if command == "locate" else "answer"
    suited = sorted((entry for entry in CATALOGUE if job in entry.suggested_for), key=lambda entry: entry.memory_gb)
    # Half of the memory stays for long prompts and other programs, unless only the smallest fits.
    fitting = [e for e in suited if _fits(e, room and room / 2)] or [e for e in suited[:1] if _fits(e, room)]
    if not fitting:
        return f"Even {suited[0].name} needs about {suited[0].memory_gb} GB of memory, and there is {room:.1f} GB."
    tried = [entry for entry in fitting if entry.real_weights]
    largest = [] if command == "verify" and tried else fitting[-1:]  # it also runs transformers, in float32
    return f"Try {' or '.join(map(_offer, dict.fromkeys([*tried[-1:], *largest])))}."


def _offer(entry: Entry) -> str:
    untried = "" if entry.real_weights else "; visum has not yet run its real weights"
    return f"-m {entry.name} (a {entry.download_gb} GB download{untried})"


def _memory_gb() -> float | None:
    from visum.backends.memory_limits import memory_limits

    return min((limit.room / 1e9 for limit in memory_limits()), default=None)


def _fits(entry: Entry, room: float | None) -> bool:
    return room is None or entry.memory_gb <= room


def _short_name(model: "Installed") -> str | None:
    return next((entry.name for entry in CATALOGUE if entry.model == model.name), None)


def _row(entry: Entry, room: float | None) -> list[str]:
    download = f"{'~' if entry.estimated else ' '}{entry.download_gb:.1f} GB"
    memory = f"~{entry.memory_gb:.1f} GB{'' if _fits(entry, room) else '!'}"
    return [entry.name, download, memory, entry.licence, "yes" if entry.real_weights else "no", entry.good_for]


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _as_json(room: float | None, found: "Sequence[Installed]") -> dict[str, Any]:
    catalogue = [
        {
            "name": entry.name,
            "model": entry.model,
            "good_for": entry.good_for,
            "download_gb": entry.download_gb,
            "download_estimated": entry.estimated,
            "memory_gb": entry.memory_gb,
            "licence": entry.licence,
            "real_weights": entry.real_weights,
            "fits": _fits(entry, room),
            "installed": entry.name in map(_short_name, found),
        }
        for entry in CATALOGUE
    ]
    here = [{"model": m.name, "name": _short_name(m), "family": m.family, "file_bytes": m.file_bytes} for m in found]
    return {"catalogue": catalogue, "installed": here}
