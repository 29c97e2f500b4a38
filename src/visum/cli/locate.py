"""`visum locate`: boxes or points in a picture."""

import argparse
import io
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import visum
from visum.cli import flags
from visum.cli.terminal import note
from visum.grounding.query import TASKS, check_query

if TYPE_CHECKING:
    from visum.api.grounding import Findings

_PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_SKIPS_SHOWN, _SKIP_LENGTH = 5, 80


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("phrases", nargs="*", metavar="PHRASE", help="what to find; quote a phrase of several words")
    parser.add_argument("--image", action="append", required=True, metavar="FILE", help="the picture")
    parser.add_argument(
        "--task",
        type=str.lower,
        choices=TASKS,
        default="detect",
        help="detect (the default): every instance of each phrase; one or all: what one phrase describes; "
        "text: given text; ocr: all text, with no phrase; gui: part of a screen; point: a point, not a box",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    parser.add_argument("--coco", metavar="FILE", help="also write the findings as COCO annotations (.json)")
    parser.add_argument("--annotate", metavar="FILE", help="also draw them on a copy of the picture (.png or .jpg)")
    flags.add_model_flags(parser)
    flags.add_generation_flags(parser)


def execute(arguments: argparse.Namespace) -> None:
    from visum.cli.progress import stage_progress
    from visum.media.images import read_image

    check_query(arguments.task, arguments.phrases)
    image, *others = arguments.image
    if others:
        raise visum.RequestError(f"locate takes one --image, not {1 + len(others)}. Use `visum batch` for several.")
    options = flags.generation_options(arguments)
    pixels = read_image(image)
    coco = _destination("--coco", arguments.coco, [".json"], image)
    annotated = _destination("--annotate", arguments.annotate, _PICTURE_FORMATS, image)

    model = flags.load_model(arguments, cache_mb=0)
    with stage_progress() as progress:
        findings = model.locate(pixels, arguments.phrases, task=arguments.task, progress=progress, **options)

    if arguments.json:
        print(json.dumps({"objects": [finding.as_json() for finding in findings]}))
    elif findings:
        print(_table(findings))
    else:
        note("nothing was found.")
    _report_losses(findings)
    if coco:
        from visum.api.coco import write_coco

        text = io.StringIO()
        write_coco(text, [(image, findings.size, findings)], map(str.strip, arguments.phrases))
        _write(coco, text.getvalue().encode())
    if annotated:
        from visum.api.annotation import annotate

        encoded = io.BytesIO()
        annotate(pixels, findings).save(encoded, _PICTURE_FORMATS[annotated.suffix.lower()], quality=92, subsampling=0)
        _write(annotated, encoded.getvalue())


def _destination(flag: str, name: str | None, suffixes: Collection[str], image: str) -> Path | None:
    if name is None:
        return None
    path = Path(name).expanduser()
    try:
        if path.exists() and path.samefile(image):
            cause = "is the input picture"
        elif path.is_dir():
            cause = "is a folder"
        elif path.suffix.lower() not in suffixes:
            cause = f"does not end in {' or '.join(suffixes)}"
        elif not path.parent.is_dir():
            cause = "is in a folder that does not exist"
        elif not os.access(path if path.exists() else path.parent, os.W_OK):
            cause = "cannot be written (permission denied)"
        else:
            return path
    except OSError as error:
        cause = f"cannot be written ({error.strerror})"
    raise visum.RequestError(f"{flag} {name} {cause}. Name another file.")


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise visum.RequestError(f"{path} cannot be written ({error.strerror}). Name another file.") from None


def _table(findings: "Findings") -> str:
    """Whole pixels. The label comes last, where neither its length nor its script can shift a column."""
    row = "{:<5} {:>6} {:>6} {:>6} {:>6}  {}".format
    lines = [row("shape", "x1", "y1", "x2", "y2", "label")]
    for finding in findings:
        shape, blanks = ("box", []) if finding.box else ("point", ["", ""])
        lines.append(row(shape, *map(round, finding.box or finding.point or ()), *blanks, _printable(finding.label)))
    return "\n".join(line.rstrip() for line in lines)


def _report_losses(findings: "Findings") -> None:
    for part in findings.skipped[:_SKIPS_SHOWN]:
        note(f"skipped a part of the answer that is no whole box or point: {_printable(part[:_SKIP_LENGTH])}")
    if len(findings.skipped) > _SKIPS_SHOWN:
        note(f"skipped {len(findings.skipped) - _SKIPS_SHOWN} more.")
    assert findings.answer
    if findings.answer.finish_reason == "length":
        note("the answer was cut off at the length limit, so there may be more to find. Raise -n or -c.")
    elif findings.answer.finish_reason == "loop":
        note("the answer was stopped because it repeated itself, so findings may be repeated or missing.")


def _printable(text: str) -> str:
    """A model's text, with terminal controls and line breaks spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
