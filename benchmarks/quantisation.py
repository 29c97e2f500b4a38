"""What each quantised type costs in accuracy, in visum's file and in llama-quantize's of the same type.

    python benchmarks/quantisation.py --llama-quantize PATH [-m CHECKPOINT] [--keep FOLDER] [TYPE ...]

The unquantised model answers a few questions, some about a picture, in `exact`. Each file is then fed the same picture
rows and the same answers in one pass, in `fast`. "Shift" is the mean absolute change in the answer tokens'
log-probabilities, "KL" the mean divergence of the whole distributions there, and "error" the root mean square error of
the matrices, relative to them.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import visum
from visum.api.convert import convert
from visum.api.model import runners
from visum.backends.cpu.threads import usable_cpus
from visum.checkpoint.gguf_file import GgufFile
from visum.ops.backend import Precision, complete
from visum.ops.span import Span
from visum.ops.tensor import Floats
from visum.quantising.mixes import MIXES

PICTURE = Path(__file__).parents[1] / "examples" / "receipt.png"
QUESTIONS = {
    "Read all the text.": [PICTURE],
    "Describe the picture in detail.": [PICTURE],
    "Write a story about a lighthouse keeper.": [],
    "Explain at length why the seasons change.": [],
}
ANSWER_TOKENS, IMAGE_TOKENS = 128, 64
SAMPLED_ROWS = slice(None, None, 16)

Passage = tuple[list[int], list[Floats], int]  # a prompt and its answer, the picture's rows, and the answer's length


def answer(model: visum.Model) -> list[Passage]:
    decoder, seen, passages = runners(model)[1], list[Span](), []
    step = decoder.step
    decoder.step = lambda spans: (seen.extend(spans), step(spans))[1]
    for question, pictures in QUESTIONS.items():
        seen.clear()
        result = model.ask(
            question, pictures, max_tokens=ANSWER_TOKENS, image_max_tokens=IMAGE_TOKENS, cache_prompt=False
        )
        fed = [token for span in seen for token in span.ids][: len(result.prompt_ids)]
        rows = [rows for span in seen for rows in span.image_rows]
        passages.append((fed + list(result.output_ids), rows, len(result.output_ids)))
    decoder.step = step
    return passages


def logprobs(model: visum.Model, passages: list[Passage]) -> NDArray[np.float32]:
    """[answer tokens, vocabulary]"""
    decoder = runners(model)[1]
    spans = [Span(decoder.new_state(), ids[:-1], image_rows=rows, wanted=count) for ids, rows, count in passages]
    return np.stack([row.logits - row.log_total for own in complete(decoder.step(spans)) for row in own])


def weight_error(file: GgufFile, original: GgufFile) -> float:
    errors = squares = 0.0
    for name, tensor in original.tensors.items():
        if len(tensor.shape) > 1:
            values = tensor.to_float(SAMPLED_ROWS)
            errors += float(np.square(file.tensors[name].to_float(SAMPLED_ROWS) - values).sum())
            squares += float(np.square(values).sum())
    return (errors / squares) ** 0.5


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    def load(path: Path, precision: Precision = "fast") -> visum.Model:
        return visum.load(path, mmproj, backend="cpu", precision=precision, threads=arguments.threads)

    def by_visum(name: str, tower: bool = False) -> Path:
        path = folder / f"{'mmproj' if tower else 'visum'}-{name}.gguf"
        return path if path.exists() else convert(arguments.model, name, path, tower, threads=arguments.threads)

    def by_llama(name: str) -> Path:
        path, unfinished = folder / f"llama-{name}.gguf", folder / "unfinished"
        if not path.exists():
            command = [arguments.llama_quantize, source, unfinished, name, str(arguments.threads or usable_cpus())]
            subprocess.run(command, check=True, capture_output=True)
            unfinished.replace(path)
        return path

    source, mmproj = by_visum("bf16"), by_visum("bf16", tower=True)
    model = load(source, "exact")
    passages = answer(model)
    tokens = [token for ids, _, count in passages for token in ids[-count:]]
    reference, original = logprobs(model, passages), GgufFile(source)
    print(f"{len(tokens)} tokens. Each cell has visum's figure, then llama-quantize's.\n")
    print("| Type | MB | Shift | KL | Error |\n|---|---|---|---|---|")
    for name in arguments.types:
        ours, theirs = files = GgufFile(by_visum(name)), GgufFile(by_llama(name))
        if other := [key for key, tensor in ours.tensors.items() if tensor.type != theirs.tensors[key].type]:
            print(f"{name}: the files give {other} different types")
        figures = []
        for file in files:
            change = reference - logprobs(load(file.path), passages)
            shift, divergence = np.abs(change[range(len(tokens)), tokens]), (np.exp(reference) * change).sum(axis=1)
            figures.append((shift.mean(), divergence.mean(), weight_error(file, original)))
        cells = " | ".join(f"{first:.4f} / {second:.4f}" for first, second in zip(*figures, strict=True))
        print(f"| {name.upper()} | {ours.path.stat().st_size / 1e6:.0f} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=[name for name in MIXES if "q" in name], type=str.lower)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("--llama-quantize", required=True, metavar="PATH")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave one model's files here, and reuse them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments, arguments.keep or Path(scratch))


if __name__ == "__main__":
    main()
