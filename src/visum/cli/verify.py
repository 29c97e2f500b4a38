"""`visum verify`: the same picture and prompt through visum and its reference, stage by stage."""

import argparse
import json
import math
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import visum
from visum.cli import flags
from visum.cli.pictures import MEDIA_MARKER, RAW_MARKER, add_picture_flags, file_names, read_files
from visum.cli.terminal import exit_on_interrupt, harmless, note

if TYPE_CHECKING:
    from visum.media.pixels import Pixels
    from visum.verify.report import PictureReport, Report
    from visum.verify.trace import Question

DEFAULT_PROMPT = "Describe this image."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -m MODEL --image FILE [--against CHECKPOINT] [options]"
    parser.epilog = (
        f'Each picture is checked on its own. The default prompt is "{DEFAULT_PROMPT}" '
        "The exit status is 1 if a stage differs."
    )
    parser.add_argument("--against", metavar="CHECKPOINT", help="the folder or hub name that a GGUF pair came from")
    parser.add_argument("--sweep", action="store_true", help="add the sizes where rounding and tiling change")
    parser.add_argument("--json", action="store_true", help="print one object instead of the table")
    flags.add_prompt_flags(parser)
    add_picture_flags(parser)
    flags.add_model_flags(parser, precision="exact", as_stored=True)
    parser.set_defaults(refuse=parser.error)


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.image:
        arguments.refuse("there is no picture. Give one with --image.")
    with exit_on_interrupt():
        from visum.verify.run import verify

        questions = _questions(arguments)
        report = verify(
            questions=questions,
            against=arguments.against,
            sweep=arguments.sweep,
            progress=sys.stderr.isatty(),
            announce=note if sys.stderr.isatty() else lambda step: None,
            **flags.load_settings(arguments),
        )
    print(json.dumps(report.as_json()) if arguments.json else harmless("\n".join(_lines(report, len(questions)))))
    return 0 if report.first is None else 1


def _questions(arguments: argparse.Namespace) -> "list[Question]":
    from visum.verify.trace import Question

    prompt, system = flags.read_prompt(arguments)
    prompt = DEFAULT_PROMPT if prompt is None else prompt
    *before, after = re.split(f"{MEDIA_MARKER}|{RAW_MARKER}", prompt)
    if len(before) > 1:
        raise visum.RequestError(f"the prompt places {len(before)} pictures, and verify takes one at a time. Keep one.")
    names = list(file_names(arguments.image))
    return [
        Question(
            name if len(pages) == 1 else f"{name}, picture {number}",
            cast("Pixels", pixels),  # it has no --video
            "".join(before),
            after,
            system,
            raw=RAW_MARKER in prompt,
        )
        for name, pages in zip(names, read_files(names, arguments), strict=True)
        for number, pixels in enumerate(pages, 1)
    ]


def _lines(report: "Report", given: int) -> Iterator[str]:
    """The `given` pictures get a table each. Those of the sweep get a line each."""
    yield f"visum:     {report.precision} on {', '.join(dict.fromkeys(report.backend.values()))}, from {report.model}"
    yield f"reference: {report.reference}"
    yield from (f"note:      {text}." for text in report.notes)
    for picture in report.pictures[:given]:
        yield from ("", "{} ({}x{})".format(picture.name, *picture.size), *_table(picture))
    if swept := report.pictures[given:]:
        yield ""
        for picture in swept:
            verdict = f"DIFFERS at {picture.first.name}: {picture.cause}" if picture.first else "ok"
            yield f"{picture.name:<22}{verdict}"
    yield ""
    if first := report.first:
        yield f"First difference: {first[1].name}, for {first[0].name}."
        yield f"Likely cause: {first[0].cause}."
    else:
        yield "Every stage that could be compared matches." if report.left_out else "Every stage matches."


def _table(picture: "PictureReport") -> Iterator[str]:
    row = "{:<21}{:>9}{:>11}  {:<9}{}".format
    yield row("stage", "error", "tolerance", "result", "compared")
    for stage in picture.stages:
        error = _number(stage.error) if math.isfinite(stage.error) else "-"
        yield row(stage.name, error, _number(stage.tolerance), "ok" if stage.matches else "DIFFERS", stage.detail)


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"
