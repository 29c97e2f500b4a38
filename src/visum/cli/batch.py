"""`visum batch`: an answer for every picture, page and video in some folders, in a file that a later run continues."""

import argparse
import os
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import visum
from visum.cli import flags, jobs
from visum.cli.choices import take_choices
from visum.cli.pictures import MEDIA_MARKER, RAW_MARKER
from visum.cli.terminal import exit_on_interrupt, note
from visum.cli.videos import add_frame_flags, seconds, video_settings
from visum.grounding.query import TASKS

if TYPE_CHECKING:
    from visum.batch.job import Job
    from visum.batch.results import Results
    from visum.batch.resume import Listing
    from visum.batch.sidecars import Sidecars

_OTHER_TABLES = (".tsv", ".xls", ".xlsx", ".ods", ".parquet")
_CAPTIONS_RECORD = ".visum-captions.jsonl"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -m MODEL (-p TEXT | --locate PHRASE) (-o FILE | --sidecar) [options] PATH..."
    parser.epilog = "The same command continues an interrupted job and retries its failures."
    jobs.add_input_flags(parser, "144")
    add = parser.add_argument_group("videos").add_argument
    videos = "whether to take those in folders; all adds Live Photos' clips, and plays GIFs (default: on)"
    add("--videos", type=str.lower, choices=["on", "off", "all"], help=videos)
    add("--segment", type=seconds, metavar="SECONDS", help="a line for each stretch of this length, with its times")
    add_frame_flags(add)
    add = parser.add_argument_group("results").add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="JSON Lines, one for each picture, page or video")
    add("--csv", type=Path, metavar="FILE", help="also export a table, with a column for each field of a schema")
    add("--coco", type=Path, metavar="FILE", help="also export what was located as COCO annotations")
    add("--sidecar", action="store_true", help="write each answer as photo.txt beside its picture; needs no -o")
    add("--sidecar-prefix", metavar="TEXT", help="what each of those begins with, such as a trigger word")
    flags.add_prompt_flags(parser)
    add = parser.add_argument_group("classifying").add_argument
    labels = "give each label's probability as the answer to the prompt; several words, or one with commas"
    add("--choices", nargs="+", action="append", metavar="LABEL", help=labels)
    add = parser.add_argument_group("locating, in place of a prompt").add_argument
    add("--locate", action="append", default=[], metavar="PHRASE", help="what to find; repeatable")
    add("--task", type=str.lower, choices=TASKS, help="as in `visum locate` (default: detect)")
    flags.add_model_flags(parser)
    jobs.add_scale_flags(parser)
    flags.add_generation_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    # The results file is whole at every moment, so Ctrl-C need not wait for a page, a model or Ray.
    with exit_on_interrupt():
        return _execute(arguments)


def _execute(arguments: argparse.Namespace) -> int:
    from visum.batch.results import Results
    from visum.batch.resume import Listing, Remaining
    from visum.batch.tally import Tally
    from visum.batch.video_inputs import InputsWithVideos

    job, load = _job(arguments), jobs.load_settings(arguments)
    arguments.output = arguments.output or _default_output(arguments)
    _check_formats(arguments)
    results = Results(arguments.output)
    exports = [path for path in (arguments.csv, arguments.coco) if path]
    kind = partial(InputsWithVideos, footage=job.footage, locates=job.locates)
    inputs = jobs.find_inputs(arguments, load, [*results.own_files, *exports], kind)

    with results:
        if len({results.check_export(path) for path in exports}) < len(exports):
            raise visum.RequestError("--csv and --coco name the same file. Give each its own.")
        inputs.predates_videos = results.predates_videos
        listing = Listing(inputs)
        for message in inputs.messages():
            note(f"warning: {message}")
        if not listing:
            raise visum.RequestError(
                "the paths hold no picture, PDF or video that is neither hidden nor passed over. Check them."
            )
        sidecars = _sidecars(arguments, job, listing, results)
        remaining, settings = Remaining(listing, results), jobs.identify(arguments.ray, job, load)
        results.check_settings(settings)
        for message in sidecars.foreseen.messages() if sidecars and remaining else ():
            note(f"warning: {message}")
        lines = jobs.start(arguments.ray, load, settings, job, remaining)
        remaining.begin(settings)
        if sidecars:
            for line in results:
                sidecars.write(line)
        with closing(lines), Tally(len(remaining), note) as tally:
            for line in lines:
                results.write(line)
                if sidecars:
                    sidecars.write(line)
                tally.count(line)
        note(f"{arguments.output}: {tally.summary(remaining.done, inputs.passed_over)}")
        for message in sidecars.outcomes.messages() if sidecars else ():
            note(message)
        if exports:
            _export(arguments, job, results)
    return 1 if tally.failed or (sidecars and sidecars.outcomes.failed) else 0


def _job(arguments: argparse.Namespace) -> "Job":
    from visum.batch.footage import Footage
    from visum.batch.job import Job, make_job
    from visum.media.pages import DEFAULT_DPI

    prompt, system = flags.read_prompt(arguments)
    locates = bool(arguments.locate or arguments.task)
    if locates == (prompt is not None):
        if arguments.choices and not locates:
            arguments.refuse("--choices needs the question that the labels answer. Give it with -p.")
        arguments.refuse("give either a prompt (-p or -f) or something to find (--locate or --task).")
    if arguments.coco and not locates:
        arguments.refuse("--coco exports boxes and points, so it needs --locate or --task.")
    if arguments.sidecar and locates:
        arguments.refuse("--sidecar writes captions, so it needs a prompt. Export boxes with --coco.")
    if arguments.sidecar and arguments.segment is not None:
        arguments.refuse("--sidecar writes one caption for each file, and --segment gives several. Leave one out.")
    if arguments.sidecar_prefix is not None and not arguments.sidecar:
        arguments.refuse("--sidecar-prefix needs --sidecar.")
    dpi = DEFAULT_DPI if arguments.dpi is None else arguments.dpi
    options = flags.generation_options(arguments)
    choices = take_choices(arguments)
    footage = Footage(arguments.videos, arguments.segment, **video_settings(arguments))
    if prompt is None:
        return make_job(arguments.locate, arguments.task or "detect", system, dpi, options, choices, footage)

    raw = RAW_MARKER in prompt
    if raw and system is not None:
        raise visum.RequestError(f"-sys needs the chat template, and {RAW_MARKER} skips it. Leave one out.")
    before, *after = prompt.replace(RAW_MARKER, MEDIA_MARKER).split(MEDIA_MARKER)
    if len(after) > 1:
        raise visum.RequestError(f"the prompt has {len(after)} markers, and each answer has one picture. Keep one.")
    parts = (before, None, *after) if after else (None, before)
    return Job(parts, options, system, raw, dpi=dpi, choices=choices, footage=footage)


def _default_output(arguments: argparse.Namespace) -> Path:
    """Captions' record stays with the pictures, where a run from any working folder finds it."""
    if not arguments.sidecar:
        arguments.refuse("name the results file with -o, as in -o results.jsonl. A later run continues from it.")
    first = Path(os.path.expanduser([*arguments.paths, arguments.ray or "."][0]))  # noqa: PTH111 (pathlib's can raise)
    return next(filter(os.path.isdir, (first, *first.parents)), Path()) / _CAPTIONS_RECORD


def _sidecars(arguments: argparse.Namespace, job: "Job", listing: "Listing", results: "Results") -> "Sidecars | None":
    from visum.batch.sidecars import Sidecars

    if not arguments.sidecar:
        return None
    return Sidecars(listing, results.ledger_path, arguments.sidecar_prefix or "", limited="max_tokens" in job.options)


def _check_formats(arguments: argparse.Namespace) -> None:
    """A spreadsheet goes by a file's extension, and cannot open one that holds something else."""
    if arguments.output.suffix.lower() in (".csv", *_OTHER_TABLES):
        raise visum.RequestError(
            f"{arguments.output}: -o holds JSON Lines. For a table, give -o NAME.jsonl and --csv NAME.csv."
        )
    if arguments.csv and arguments.csv.suffix.lower() in _OTHER_TABLES:
        raise visum.RequestError(f"{arguments.csv}: --csv writes comma-separated text. End the name with .csv.")


def _export(arguments: argparse.Namespace, job: "Job", results: "Results") -> None:
    from visum.batch.export import InOrder, export_coco, export_csv

    lines = InOrder(results)
    if arguments.csv:
        with results.exporting(arguments.csv) as file:
            export_csv(file, job, lines)
    if arguments.coco:
        with results.exporting(arguments.coco) as file:
            export_coco(file, lines, arguments.locate)
