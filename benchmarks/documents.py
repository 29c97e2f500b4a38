"""Pages a minute and peak memory of `visum read`, beside Docling's transformers pipeline and llama-mtmd-cli.

All read the same pages with granite-docling, greedily, and are timed with their start-up. Docling and the first visum
run load the checkpoint; llama-mtmd-cli and the second load the same GGUF pair. With --growth, the peak memory of
visum on short and long documents. Linux only.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

import visum
from visum.cli.read import DEFAULT_MODEL
from visum.documents.recipes import DOCLING

VISUM = [sys.executable, "-m", "visum", "read", "--json"]
DOCLING_PIPELINE = """
import sys
from docling.datamodel.accelerator_options import AcceleratorOptions
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmPipelineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline

options = VlmPipelineOptions(accelerator_options=AcceleratorOptions(num_threads=int(sys.argv[1]), device="cpu"))
converter = DocumentConverter(
    format_options={InputFormat.PDF: PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)}
)
for result in converter.convert_all(sys.argv[2:]):
    print(result.document.export_to_markdown())
"""


class Run(NamedTuple):
    seconds: float
    peak_mb: float
    output: str


def peaks_under(process: int) -> Iterator[tuple[int, int]]:
    """The id and the peak resident KiB of a process and of each of its descendants."""
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text()):
            yield process, int(peak[1])
        for listing in Path(f"/proc/{process}/task").glob("*/children"):
            for child in listing.read_text().split():
                yield from peaks_under(int(child))


def run(command: list[str]) -> Run:
    """The peak is the sum over the processes that live at one time, since visum draws PDFs in others."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        while process.poll() is None:
            peak = max(peak, sum(dict(peaks_under(process.pid)).values()))
            time.sleep(0.1)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        text = output.read()
        if process.returncode and not text.endswith("]}\n"):  # visum's status also counts pages that were read badly
            sys.exit(errors.read()[-3000:])
        return Run(seconds, peak / 1024, text)


def read_with_visum(words: list[str]) -> tuple[Run, list[dict[str, object]]]:
    done = run([*VISUM, *words])
    pages = [page for line in done.output.splitlines() for page in json.loads(line)["pages"]]
    return done._replace(output="\n".join(page["markdown"] for page in pages)), pages


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"<[^<>]*>", " ", text))


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    pictures = []
    for pixels in (pixels for pdf in arguments.pdfs for pixels in visum.read_pages(pdf, dpi=DOCLING.dpi)):
        pictures.append(str(folder / f"{len(pictures)}.png"))
        Image.fromarray(pixels).save(pictures[-1])
    threads, pair = ["-t", arguments.threads], ["-m", arguments.gguf, "--mmproj", arguments.mmproj]

    def llama() -> Run:
        asking = [arguments.llama, *pair, *threads, "-p", str(DOCLING.prompt[1]), "--temp", "0", "-c", "8192"]
        runs = [run([*asking, "--image", picture]) for picture in pictures]
        seconds, peaks, outputs = zip(*runs, strict=True)
        return Run(sum(seconds), max(peaks), "\n".join(outputs))

    sides = {
        "visum": lambda: read_with_visum(["-m", DEFAULT_MODEL, *threads, *arguments.pdfs])[0],
        "docling": lambda: run([arguments.docling, "-c", DOCLING_PIPELINE, arguments.threads, *arguments.pdfs]),
        "visum-gguf": lambda: read_with_visum([*pair, *threads, *arguments.pdfs])[0],
        "llama": llama,
    }
    print("| Side | Pages | Seconds | Pages a minute | Peak MB | Words | In common with the first side |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    first: list[str] = []
    for side in arguments.sides:
        seconds, peak, output = sides[side]()
        words = words_of(output)
        first = first or words
        same = SequenceMatcher(None, first, words, autojunk=False).ratio()
        rate = 60 * len(pictures) / seconds
        row = f"{side} | {len(pictures)} | {seconds:.1f} | {rate:.2f} | {peak:.0f} | {len(words)} | {same:.0%}"
        print(f"| {row} |", flush=True)


def growth(arguments: argparse.Namespace, folder: Path) -> None:
    """Each page is a scan of one large line. To be quick, it is one view, and its answer ends after one block."""

    def scan(number: int) -> Image.Image:
        page = Image.new("L", (1224, 1584), "white")
        ImageDraw.Draw(page).text((150, 200), f"Chapter {number}", "black", font_size=90)
        return page

    print("| Pages | Seconds | Peak MB | Attempts |\n|--:|--:|--:|--:|")
    for count in arguments.growth:
        path = folder / f"{count}.pdf"
        scan(1).save(path, resolution=144, save_all=True, append_images=[scan(n) for n in range(2, count + 1)])
        words = ["-m", DEFAULT_MODEL, "-t", arguments.threads, "--image-max-tokens", "64", "-n", "48"]
        done, pages = read_with_visum([*words, "--stop", "\n", str(path)])
        attempts = sum(int(str(page["attempts"])) for page in pages)
        print(f"| {len(pages)} | {done.seconds:.1f} | {done.peak_mb:.0f} | {attempts} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pdfs", nargs="*", help="every page of these is read by each side")
    parser.add_argument("--sides", nargs="+", choices=["visum", "docling", "visum-gguf", "llama"])
    parser.add_argument("--docling", metavar="PYTHON", help="an interpreter that has docling")
    parser.add_argument("--llama", metavar="PROGRAM", help="the path of llama-mtmd-cli")
    parser.add_argument("--gguf", help="granite-docling's text file")
    parser.add_argument("--mmproj")
    parser.add_argument("--growth", nargs="+", type=int, metavar="PAGES", help="as in 10 100")
    parser.add_argument("-t", "--threads", default="2")
    arguments = parser.parse_args()
    pair = arguments.gguf and arguments.mmproj
    ready = {"visum": True, "docling": arguments.docling, "visum-gguf": pair, "llama": pair and arguments.llama}
    arguments.sides = arguments.sides or [side for side in ready if ready[side]]
    if not all(ready[side] for side in arguments.sides):
        parser.error("docling needs --docling, visum-gguf needs --gguf and --mmproj, and llama those and --llama")
    if not (arguments.pdfs or arguments.growth):
        parser.error("name some PDFs, or give --growth")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.pdfs:
            compare(arguments, Path(folder))
        if arguments.growth:
            growth(arguments, Path(folder))


if __name__ == "__main__":
    main()
