"""What `visum batch` and `visum read` share: their inputs, and running on this machine or on Ray."""

import argparse
import os
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import visum
from visum.cli import flags

if TYPE_CHECKING:
    from visum.architectures.recording import Recording
    from visum.batch.job import Line, PageJob
    from visum.batch.resume import Remaining
    from visum.documents.inputs import Inputs
    from visum.families.base import Family

Found = TypeVar("Found", bound="Inputs")


def add_input_flags(parser: argparse.ArgumentParser, default_dpi: str) -> None:
    add = parser.add_argument_group("inputs").add_argument
    add("paths", nargs="*", metavar="PATH", help="a picture, a PDF, a folder or a quoted pattern such as '**/*.jpg'")
    add("--files-from", type=Path, action="append", default=[], metavar="FILE", help="one path a line; - is stdin")
    add("--pages", metavar="RANGES", help="of each PDF or multi-page TIFF, as in 1-3,7,10- (default: all)")
    add("--dpi", type=float, metavar="N", help=f"the resolution of PDF pages (default: {default_dpi})")
    parser.set_defaults(refuse=parser.error)


def add_scale_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("scale").add_argument
    add("-np", "--parallel", type=int, default=8, metavar="N", help="answers that a model writes at once (default: 8)")
    add("--ray", nargs="?", const="local", metavar="ADDRESS", help="run on this Ray cluster, or on a new local one")


def load_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `visum.load`."""
    from visum.engine.options import check_number

    parallel = check_number("--parallel", arguments.parallel, int, 1, 1024)
    return flags.load_settings(arguments) | {"parallel": parallel, "cache_mb": 0}


def find_inputs(
    arguments: argparse.Namespace, load: dict[str, Any], outputs: Iterable[Path], kind: Callable[..., Found]
) -> Found:
    """It also checks the cluster, since only here is it known whether the word after --ray names one."""
    if arguments.ray not in (None, "local", "auto") and (":" not in arguments.ray or os.path.lexists(arguments.ray)):
        arguments.paths.append(arguments.ray)  # `--ray scans/` names no address
        arguments.ray = "local"
    if not (arguments.paths or arguments.files_from):
        arguments.refuse("there is no input. Name files or folders, or a list of them with --files-from.")
    inputs = kind(arguments.pages, exclude=[*outputs, *arguments.files_from])
    for path in arguments.paths:
        inputs.add(path)
    for listing in arguments.files_from:
        inputs.add_list(listing)
    if arguments.ray:
        from visum.batch.cluster import check_cluster

        check_cluster(arguments.ray, load)
    return inputs


def identify(address: str | None, job: "PageJob", load: dict[str, Any]) -> dict[str, Any]:
    """All that decides the job's answers. It may download the model, and does not load it."""
    from visum.adapters.sources import open_adapters
    from visum.api.loading import check_fit
    from visum.api.memory import MemoryCheck
    from visum.api.sources import open_model
    from visum.backends import open_backends
    from visum.batch.identity import job_settings

    adapters = open_adapters(load.get("lora"), os.isatty(2))

    def check(family: "Family", recording: "Recording") -> None:
        memory = None
        if address in (None, "local"):  # a cluster's nodes have memory of their own
            backends = open_backends(
                load["backend"], load["precision"], load["threads"], load["device"], load.get("kv_cache")
            )
            memory = MemoryCheck(load["model"], backends)
        check_fit(memory, adapters, load.get("quantize"), family, recording)

    source = open_model(load["model"], load["mmproj"], progress=os.isatty(2), check_fit=check)
    return job_settings(job, source, load)


def start(
    address: str | None, load: dict[str, Any], settings: dict[str, Any], job: "PageJob", items: "Remaining"
) -> "Generator[Line, None, None]":
    """The lines of the remaining items. With none, no model is loaded."""
    if not items:
        return (line for line in list["Line"]())
    if address:
        from visum.batch.cluster import answer_on_ray

        return answer_on_ray(address, load, settings, job, items)
    from visum.batch.runner import answer_items

    model = visum.load(**load)
    job.check(model)
    return answer_items(model, job, items, load["parallel"])
