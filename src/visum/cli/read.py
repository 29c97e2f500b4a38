"""`visum read`: PDFs and scans as Markdown."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import visum
from visum.checkpoint.catalogue import long_name
from visum.cli import flags, jobs
from visum.cli.terminal import exit_on_interrupt, harmless, note

if TYPE_CHECKING:
    from visum.batch.document_files import DocumentFiles
    from visum.batch.reading import Finished
    from visum.batch.resume import Listing
    from visum.batch.tally import Tally
    from visum.documents.forms import Form, ReadPage
    from visum.documents.inputs import Item

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
_FORM_NAMES = {"md": "markdown", "txt": "text"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-m MODEL] [-o OUT] [options] PATH..."
    parser.epilog = f"The default model is {DEFAULT_MODEL}. The same command continues an interrupted job."
    jobs.add_input_flags(parser, "the recipe's")
    group = parser.add_argument_group("results")
    place = "a folder for each document's file and figures, or the file of one document (default: standard output)"
    group.add_argument("-o", "--output", metavar="PATH", help=place)
    form = group.add_mutually_exclusive_group()
    choices = ["markdown", "html", "text", "json"]
    form.add_argument("--to", type=_form_name, choices=choices, help="default: markdown, or what -o FILE is named for")
    form.add_argument("--json", dest="to", action="store_const", const="json", help="one object for each document")
    group.add_argument("--review", type=Path, metavar="FILE", help="also write a web page with each page's boxes")
    flags.add_model_flags(parser, default=DEFAULT_MODEL)
    parser.set_defaults(model=None)  # argparse would pass a default through -hf's converter
    parser.add_argument("--recipe", metavar="NAME", help="how a fine-tune reads a page (default: by what the model is)")
    layout = "the DocTags model that finds the blocks for a recipe that reads regions (default: granite-docling)"
    parser.add_argument("--layout", metavar="MODEL", help=layout)
    jobs.add_scale_flags(parser)
    flags.add_generation_flags(parser)


def _form_name(typed: str) -> str:
    return _FORM_NAMES.get(typed.lower(), typed.lower())


def execute(arguments: argparse.Namespace) -> int:
    # The journal is whole at every moment, so Ctrl-C need not wait for a page, a model or Ray.
    with exit_on_interrupt():
        return _execute(arguments)


def _execute(arguments: argparse.Namespace) -> int:
    from visum.api.reading import Reading
    from visum.batch.document_files import DocumentFiles, check_review, form_of, write_review
    from visum.batch.reading import Finished, ReadJob, cache_folder, open_journal
    from visum.batch.resume import Listing, Remaining
    from visum.batch.tally import Tally
    from visum.documents.forms import FORMS
    from visum.documents.inputs import Inputs

    load = jobs.load_settings(arguments) | {"model": DEFAULT_MODEL if arguments.model is None else arguments.model}
    inputs = jobs.find_inputs(arguments, load, [], partial(Inputs, figures=False))
    output = None if arguments.output in (None, "-") else Path(arguments.output).expanduser()
    form = FORMS[arguments.to or (output and form_of(output)) or "markdown"]
    if arguments.review:
        check_review(arguments.review, output)
    # The default model's recipe is named so that a missing extra is found before the download.
    recipe = arguments.recipe or ("granite-docling" if long_name(load["model"]) == DEFAULT_MODEL else None)
    options = flags.generation_options(arguments)
    layout = arguments.layout and (
        os.path.realpath(arguments.layout) if os.path.lexists(arguments.layout) else arguments.layout
    )
    shared = {name: load[name] for name in ("threads", "precision", "backend", "device", "parallel")}
    job = ReadJob(Reading(recipe, arguments.dpi, options, layout, shared | {"progress": os.isatty(2)}))
    if not (listing := Listing(inputs)):
        raise visum.RequestError("the paths hold no picture or PDF that is not hidden. Check them.")
    unopened = 0
    for error in filter(None, (item.error for item in listing)):
        note(error)
        unopened += 1
    if unopened == len(listing):
        return 1
    files = output and DocumentFiles(output, form, (items[0] for items in _documents(listing) if items[0].page))

    if layout:
        plain = load | {"model": layout} | dict.fromkeys(("mmproj", "lora", "quantize"))
        job.layout_fingerprint = jobs.identify(arguments.ray, job, plain)["model"]
    settings = jobs.identify(arguments.ray, job, load)
    if files:
        journal = open_journal(files.state, [settings, output and form_of(output) and output.stem], note, keep=True)
    else:
        names = [os.path.realpath(name) for name in (*arguments.paths, *arguments.files_from)]
        journal = open_journal(cache_folder(), [settings, names, arguments.pages], note, keep=False)
    with journal as results:
        remaining = Remaining(listing, results)
        if remaining.done:
            note(f"{remaining.done:,} of {len(listing) - unopened:,} pages were read before.")
        lines = jobs.start(arguments.ray, load, settings, job, remaining)
        remaining.begin(settings)
        with closing(lines), Tally(len(remaining), note, unit="pages", errors_shown=0) as tally:
            writer = _Writer(form, finished := Finished(results, lines, tally.count), tally)
            writer.write_files(listing, files) if files else writer.print_all(listing)
            finished.drain()
        if arguments.review:
            write_review(arguments.review, listing, finished.line)
    if writer.bad_pages:
        note(f"{writer.bad_pages:,} of {len(listing) - unopened:,} pages were not read well, and are marked.")
    return 1 if writer.bad_pages or unopened else 0


def _documents(listing: "Listing") -> "Iterator[list[Item]]":
    return (list(items) for _, items in groupby(listing, lambda item: item.path))


class _Writer:
    """Takes the pages in order, and names each bad one."""

    def __init__(self, form: "Form", finished: "Finished", tally: "Tally") -> None:
        self._form, self._finished, self._tally = form, finished, tally
        self._unended = ""
        self.bad_pages = 0

    def write_files(self, listing: "Listing", files: "DocumentFiles") -> None:
        for items in _documents(listing):
            if items[0].page and sum(1 for _ in self._pages(items)):
                files.write(items, self._finished.line)

    def print_all(self, listing: "Listing") -> None:
        from visum.documents.forms import FORMS

        first = next(iter(listing))
        several = any(item.path != first.path for item in listing)
        self._print(self._form.start(first.file))
        for items in _documents(listing):
            file, error = items[0].file, items[0].error
            if error:
                if self._form is FORMS["json"]:
                    self._print(json.dumps({"file": file, "pages": [], "error": error}) + "\n")
                continue
            if several:
                heading = self._form.heading(file)
                self._print(heading.lstrip() if items[0].path == first.path else heading)
            for text in self._form.pages(file, self._pages(items)):
                self._print(text)
        self._print(self._form.end)

    def _pages(self, items: "list[Item]") -> "Iterator[ReadPage]":
        from visum.batch.reading import page_of
        from visum.documents.forms import ReadPage

        for item in items:
            page = page_of(item, line := self._finished.line(item))
            if page.problem:
                self.bad_pages += 1
                note(f"{item.file}, page {page.number}: {page.problem}")
            yield ReadPage(page, line, {})

    def _print(self, text: str) -> None:
        if not sys.stdout.isatty():
            print(text.encode(errors="backslashreplace").decode(), end="", flush=True)
            return
        # The bar would be drawn over a line that is not ended.
        self._unended += harmless(text).encode(errors="backslashreplace").decode()
        if self._unended.endswith("\n"):
            with self._tally.hidden():
                print(self._unended, end="", flush=True)
            self._unended = ""
