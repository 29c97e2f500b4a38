"""What speculation gains. Every command that times it also checks that the answer is that of plain decoding.

passes   Decoder passes on PDF pages at fixed costs of a row, replayed from stored answers. It needs no quiet machine
pages    Decoding time on PDF pages, and on the same pages as scans, against `--speculate off`
answers  The same for JSON extraction, and for text with nothing to draft from
shapes   A larger decoder made to write a stored page, with that page's drafts
race     A whole page, start-up included, against llama-mtmd-cli on the same GGUF files
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from documents import VISUM, run
from PIL import Image

import visum
from visum.api.convert import convert
from visum.api.model import runners
from visum.checkpoint.sources import open_model
from visum.cli.read import DEFAULT_MODEL
from visum.documents.drafts import PageDraft
from visum.documents.recipes import DOCLING
from visum.engine.drafting.drafter import Drafter
from visum.engine.drafting.repeats import RepeatDrafter
from visum.engine.drafting.strategy import speculate
from visum.engine.options import DraftSource
from visum.engine.row_cost import RowCost
from visum.engine.sampling import Sampler
from visum.families.base import Family
from visum.families.registry import open_family
from visum.media.pages import Document, parse_pages
from visum.media.words import TextLayer
from visum.ops.backend import Backend

ROOT = Path(__file__).parents[1]
ROW_COSTS = (0.05, 0.1, 0.2)
TEXT = {"type": "string", "maxLength": 40}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


ITEMS = {"type": "array", "items": record(description=TEXT, price=TEXT), "minItems": 3, "maxItems": 4}
QUESTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "JSON extraction": (
        "Give this receipt as JSON.",
        {"schema": record(shop_name=TEXT, date=TEXT, line_items=ITEMS, total_amount=TEXT), "max_tokens": 300},
    ),
    "Nothing to draft from": (
        "Write a story about this shop.",
        {"presence_penalty": 100, "ignore_eos": True, "max_tokens": 200},  # no token comes twice
    ),
}


class Page(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    def pixels(self) -> Any:
        return Document(self.file).render(self.number, DOCLING.dpi)

    def words(self) -> TextLayer:
        return Document(self.file).words(self.number)


def pages_of(arguments: argparse.Namespace) -> Iterator[Page]:
    for file, _, chosen in (name.partition(":") for name in arguments.pdfs):
        yield from (Page(file, n) for n in Document(file).select(parse_pages(chosen) if chosen else None))


@cache
def loaded(model: str, threads: int, cache_mb: int = 1024) -> visum.Model:
    """With its cache, a picture is encoded once for all the answers about it."""
    return visum.load(model, threads=threads, cache_mb=cache_mb, backend="cpu")


@cache
def docling() -> Family:
    return open_family(open_model(DEFAULT_MODEL))


def stored_answer(page: Page, arguments: argparse.Namespace) -> dict[str, list[int]]:
    path = arguments.answers / f"{Path(page.file).stem}-{page.number}.json"
    if not path.exists():
        model = loaded(DEFAULT_MODEL, arguments.threads, 0)
        answer = model.ask([page.pixels(), str(DOCLING.prompt[1])], **DOCLING.options)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"prompt": answer.prompt_ids, "ids": answer.output_ids}))
    return dict(json.loads(path.read_text()))


class ReplayedWriter:
    def __init__(self, answer: list[int]) -> None:
        self.answer, self.room, self.finish_reason = answer, 2**31, ""
        self.ids: list[int] = []
        self.drafted, self.accepted = Counter[str](), Counter[str]()

    def choose(self, prediction: object) -> int:
        return self.answer[len(self.ids)]

    def write(self, token: int, prediction: object) -> bool:
        self.ids.append(token)
        self.finish_reason = "stop" if len(self.ids) == len(self.answer) else ""
        return not self.finish_reason


def replayed_passes(answer: dict[str, list[int]], words: TextLayer, row_cost: float) -> int:
    """The engine's own strategy and drafters, with the stored tokens in the decoder's place."""
    family, writer = docling(), ReplayedWriter(answer["ids"])
    drafters = [
        PageDraft([words]).drafter(family),
        RepeatDrafter(t for t in answer["prompt"] if t != family.placeholder),
    ]
    settings = {"vocabulary": family.tokenizer.size, "replays": False, "draft_rows": Backend.draft_rows}
    decoder: Any = SimpleNamespace(row_cost=RowCost(row_cost, measured=False), **settings)
    strategy = speculate(writer, drafters, decoder)  # type: ignore[arg-type]
    draft, passes, prediction = next(strategy), 1, mock.Mock(log_total=0.0)
    try:
        while True:
            draft, passes = strategy.send([prediction] * draft.wanted), passes + 1
    except StopIteration:
        return passes


def count_passes(arguments: argparse.Namespace) -> None:
    print(f"| Page | Tokens | {' | '.join(f'Passes at {cost}' for cost in ROW_COSTS)} | As a scan, at {ROW_COSTS[1]} |")
    print("|---" + "|--:" * (2 + len(ROW_COSTS)) + "|")
    rows = {}
    for page in pages_of(arguments):
        answer, words = stored_answer(page, arguments), page.words()
        passes = [replayed_passes(answer, words, cost) for cost in ROW_COSTS]
        rows[str(page)] = [len(answer["ids"]), *passes, replayed_passes(answer, TextLayer(), ROW_COSTS[1])]
    rows["All"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    for name, (tokens, *passes) in rows.items():
        print(f"| {name} | {tokens} | {' | '.join(f'{count} ({tokens / count:.1f}x)' for count in passes)} |")


def compare(name: str, model: visum.Model, ask: Callable[..., visum.Answer], rounds: int, **ways: Any) -> None:
    """Each way is some options. They take turns with plain decoding, and each one's best round counts."""
    ways = {"off": {"speculate": False}} | (ways or {"": {}})
    turns = [[ask(**options) for options in ways.values()] for _ in range(rounds)]
    plain, *others = (min(answers, key=lambda a: a.timings["decode_ms"]) for answers in zip(*turns, strict=True))
    for way, answer in zip(list(ways)[1:], others, strict=True):
        if (answer.output_ids, answer.logprobs) != (plain.output_ids, plain.logprobs):
            raise SystemExit(f"{name}: speculation changed the answer")
        off, on = (each.timings["decode_ms"] / 1000 for each in (plain, answer))
        cells = len(answer.output_ids), answer.forward_passes, f"{off:.2f}, {on:.2f}", f"{off / on:.2f}x"
        cost = runners(model)[1].row_cost.share
        print(f"| {name} {way}".strip(), *cells, f"{cost:.2f} |", sep=" | ", flush=True)


def heading() -> None:
    print("| Answer | Tokens | Passes | Seconds of decoding (off, on) | Faster | Cost of a row |")
    print("|---|--:|--:|--:|--:|--:|")


def time_pages(arguments: argparse.Namespace) -> None:
    model = loaded(arguments.model or DEFAULT_MODEL, arguments.threads)
    heading()
    for page in pages_of(arguments):
        prompt, options = [page.pixels(), DOCLING.prompt[1]], DOCLING.options | {"max_tokens": arguments.tokens}
        ways = {"": {"draft": PageDraft([page.words()])}}
        if arguments.scans:
            ways["as a scan"] = {"draft": PageDraft([TextLayer()])}
        compare(str(page), model, partial(model.ask, prompt, **options), arguments.rounds, **ways)


def time_answers(arguments: argparse.Namespace) -> None:
    model = loaded(arguments.model or "HuggingFaceTB/SmolVLM-256M-Instruct", arguments.threads)
    heading()
    for name, (question, options) in QUESTIONS.items():
        ask = partial(model.ask, question, ROOT / "examples/receipt.png", image_max_tokens=400, **options)
        compare(name, model, ask, arguments.rounds)


@dataclass
class InDoclingTokens(DraftSource):
    words: TextLayer

    def drafter(self, family: Family) -> Drafter:
        return PageDraft([self.words]).drafter(docling())


def time_shapes(arguments: argparse.Namespace) -> None:
    """The weights may be random. The drafts, their acceptance, the passes and the rewinds are all real."""
    model = loaded(arguments.model, arguments.threads)
    model._family.end_tokens = frozenset()
    heading()
    for page in pages_of(arguments):
        ids = stored_answer(page, arguments)["ids"][: arguments.tokens]
        if max(ids) >= runners(model)[1].vocabulary:
            raise SystemExit("this model's vocabulary is smaller than granite-docling's")
        ask = partial(model.ask, "7" * arguments.depth, max_tokens=len(ids), draft=InDoclingTokens(page.words()))
        with mock.patch.object(Sampler, "choose", lambda sampler, row, output, allowed, ids=ids: ids[len(output)]):
            compare(str(page), model, ask, arguments.rounds)


def race(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        text, mmproj = (str(convert(DEFAULT_MODEL, arguments.outtype, folder, mmproj)) for mmproj in (False, True))
        shared = ["-m", text, "--mmproj", mmproj, "-t", str(arguments.threads)]
        llama = [str(arguments.llama / "llama-mtmd-cli"), *shared, "-p", str(DOCLING.prompt[1]), "--temp", "0"]
        print("| Page | Tokens | Passes | Seconds (visum, peer) | Sooner | Characters (visum, peer) |")
        print("|---|--:|--:|--:|--:|--:|")
        # The files are new, so only the first row includes packing the weights.
        for page in list(pages_of(arguments)) * arguments.rounds:
            Image.fromarray(page.pixels()).save(picture := f"{folder}/page.png")
            ours = run([*VISUM, *shared, "--pages", str(page.number), page.file])
            theirs = run([*llama, "-c", "8192", "--image", picture])
            (read,) = json.loads(ours.output)["pages"]
            seconds, sooner = f"{ours.seconds:.1f}, {theirs.seconds:.1f}", f"{theirs.seconds / ours.seconds:.2f}x"
            lengths = f"{len(read['text'])}, {len(theirs.output.strip())} |"
            print(f"| {page}", len(read["output_ids"]), read["forward_passes"], seconds, sooner, lengths, sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = {
        "passes": count_passes,
        "pages": time_pages,
        "answers": time_answers,
        "shapes": time_shapes,
        "race": race,
    }
    add = parser.add_argument
    add("command", choices=commands)
    add("pdfs", nargs="*", metavar="PDF[:PAGES]", default=[str(ROOT / "benchmarks/pages/prose.pdf")])
    add("-m", "--model", help="for shapes, a GGUF file with its mmproj beside it")
    add("-t", "--threads", type=int, default=2)
    add("-n", "--tokens", type=int, help="for pages and shapes: the most in an answer")
    add("--rounds", type=int, default=1)
    add("--scans", action="store_true", help="for pages: also without the text layer")
    add("--answers", type=Path, default=ROOT / "build/answers", help="where granite-docling's answers are stored")
    add("--depth", type=int, default=900, help="for shapes: the prompt's length, in digits")
    add("--llama", type=Path, metavar="DIR", help="for race: the folder of llama-mtmd-cli")
    add("--outtype", default="q8_0", help="for race: the type of the GGUF files")
    arguments = parser.parse_intermixed_args()
    if (arguments.command == "shapes" and not arguments.model) or (arguments.command == "race" and not arguments.llama):
        parser.error("shapes needs -m, and race needs --llama")
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
