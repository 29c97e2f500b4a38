"""`visum locate`: boxes or points in a picture, or in the pages of a document."""

import argparse
import io
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import visum
from visum.cli import flags
from visum.cli.terminal import note
from visum.grounding.query import TASKS, check_query

if TYPE_CHECKING:
    from visum.api.grounding import Findings
    from visum.media.pages import Document
    from visum.media.pixels import Pixels

_Found: TypeAlias = "dict[int | None, Findings]"  # by page; a plain picture has none

_PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_SKIPS_SHOWN, _SKIP_LENGTH = 5, 80


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("phrases", nargs="*", metavar="PHRASE", help="what to find; quote a phrase of several words")
    parser.add_argument("--image", action="append", required=True, metavar="FILE", help="a picture, PDF or TIFF")
    parser.add_argument("--pages", metavar="RANGES", help="of a PDF or multi-page TIFF, as in 1-3,7,10- (default: all)")
    parser.add_argument("--dpi", type=float, metavar="N", help="the resolution of PDF pages (default: 144)")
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


def execute(arguments: argparse.Namespace) -> int:
    from visum.media.pages import DEFAULT_DPI, Document, check_dpi, parse_pages

    check_query(arguments.task, arguments.phrases)
    image, *others = arguments.image
    if others:
        raise visum.RequestError(f"locate takes one --image, not {1 + len(others)}. Use `visum batch` for several.")
    ranges = None if arguments.pages is None else parse_pages(arguments.pages)
    dpi = DEFAULT_DPI if arguments.dpi is None else arguments.dpi
    check_dpi(dpi)
    with Document(image) as document:
        numbers = list(document.select(ranges))
        coco = _destination("--coco", arguments.coco, [".json"], image)
        found = dict(_search(arguments, document, numbers, dpi))

    if arguments.json:
        print(json.dumps(_as_json(found)))
    elif any(found.values()):
        print(_table(found))
    elif found:
        note("nothing was found.")
    for page, findings in found.items():
        _report_losses(findings, f"page {page}: " if page else "")
    if coco:
        from visum.api.coco import write_coco

        text = io.StringIO()
        pictures = [(f"{image}#page={page}" if page else image, f.size, f) for page, f in found.items()]
        write_coco(text, pictures, map(str.strip, arguments.phrases))
        _write(coco, text.getvalue().encode())
    return int(len(found) < len(numbers))


def _search(
    arguments: argparse.Namespace, document: "Document", numbers: list[int], dpi: float
) -> "Iterator[tuple[int | None, Findings]]":
    """Each page's number, or None for a plain picture. One of several pages that cannot be drawn is passed over."""
    from visum.cli.progress import stage_progress

    options, (image,), model = flags.generation_options(arguments), arguments.image, None
    annotated = _destination("--annotate", arguments.annotate, _PICTURE_FORMATS, image)
    copies = dict.fromkeys(numbers, annotated)
    if annotated and len(numbers) > 1:
        names = {page: str(annotated.with_stem(f"{annotated.stem}-{page}")) for page in numbers}
        copies = {page: _destination("--annotate", name, _PICTURE_FORMATS, image) for page, name in names.items()}
    for number, copy in copies.items():
        try:
            pixels = document.render(number, dpi)
        except visum.ImageError as error:
            if len(numbers) == 1:
                raise
            note(str(error))
            continue
        model = model or flags.load_model(arguments, cache_mb=0)
        with stage_progress() as progress:
            findings = model.locate(pixels, arguments.phrases, task=arguments.task, progress=progress, **options)
        if copy:
            _annotate(copy, pixels, findings)
        yield number if document.paged else None, findings


def _annotate(path: Path, pixels: "Pixels", findings: "Findings") -> None:
    from visum.api.annotation import annotate

    encoded = io.BytesIO()
    annotate(pixels, findings).save(encoded, _PICTURE_FORMATS[path.suffix.lower()], quality=92, subsampling=0)
    _write(path, encoded.getvalue())


def _as_json(found: "_Found") -> dict[str, Any]:
    if None in found:
        return {"objects": [finding.as_json() for finding in found[None]]}
    return {
        "objects": [finding.as_json() | {"page": page} for page, findings in found.items() for finding in findings],
        "pages": [{"page": page, "width": f.size[0], "height": f.size[1]} for page, f in found.items()],
    }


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


def _table(found: "_Found") -> str:
    """Whole pixels. The label comes last, where neither its length nor its script can shift a column."""
    row = "{:<5} {:>6} {:>6} {:>6} {:>6}  {}".format
    lines = [("page", row("shape", "x1", "y1", "x2", "y2", "label"))]
    for page, findings in found.items():
        for finding in findings:
            shape, blanks = ("box", []) if finding.box else ("point", ["", ""])
            place = map(round, finding.box or finding.point or ())
            lines.append((str(page), row(shape, *place, *blanks, _printable(finding.label))))
    return "\n".join((line if None in found else f"{page:>4}  {line}").rstrip() for page, line in lines)


def _report_losses(findings: "Findings", where: str) -> None:
    for part in findings.skipped[:_SKIPS_SHOWN]:
        note(f"{where}skipped a part of the answer that is no whole box or point: {_printable(part[:_SKIP_LENGTH])}")
    if len(findings.skipped) > _SKIPS_SHOWN:
        note(f"{where}skipped {len(findings.skipped) - _SKIPS_SHOWN} more.")
    assert findings.answer
    if findings.answer.finish_reason == "length":
        note(f"{where}the answer was cut off at the length limit, so there may be more to find. Raise -n or -c.")
    elif findings.answer.finish_reason == "loop":
        note(f"{where}the answer was stopped because it repeated itself, so findings may be repeated or missing.")


def _printable(text: str) -> str:
    """A model's text, with terminal controls and line breaks spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
