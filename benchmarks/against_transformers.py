"""The time to SmolVLM's first token, beside transformers' float32 forward pass with the same threads.

    python benchmarks/against_transformers.py --image PICTURE

visum is timed as a whole process: start, load, preprocess, encode and prefill. transformers is timed for the forward
pass alone, with the model loaded and the picture already processed. Needs the `verify` extra.
"""

import argparse
import json
import sys

from visum.backends.cpu.threads import usable_cpus
from visum.bench.processes import cpu_name, run_timed
from visum.bench.stages import QUESTION

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def forward_seconds(image: str, threads: int) -> float:
    import time

    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(threads)
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(image).convert("RGB")], return_tensors="pt")
    seconds = []
    with torch.inference_mode():
        for _ in range(2):  # the first pass warms it up
            started = time.perf_counter()
            model(**inputs, logits_to_keep=1)
            seconds.append(time.perf_counter() - started)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--image", required=True)
    parser.add_argument("--threads", type=int, default=usable_cpus())
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--reference-only", action="store_true", help="print transformers' seconds and stop")
    arguments = parser.parse_args()
    if arguments.reference_only:
        print(forward_seconds(arguments.image, arguments.threads))
        return

    common = ["--image", arguments.image, "--threads", arguments.threads]
    visum = [sys.executable, "-m", "visum", "run", "--json", "-m", MODEL, "-p", QUESTION, "-n", 1, *common]
    reference, ours = [], {"fast": [], "exact": []}
    for _ in range(arguments.rounds):
        # In a process of its own, because a child's peak memory starts from its parent's.
        reference.append(float(run_timed([sys.executable, __file__, "--reference-only", *common]).output))
        for precision, runs in ours.items():
            runs.append(run_timed([*visum, "--backend", "cpu", "--precision", precision]))
    print(f"{cpu_name()}, {arguments.threads} threads. transformers' forward pass: {min(reference):.2f} s")
    for precision, runs in ours.items():
        best = min(runs)
        backend, ratio = json.loads(best.output)["backend"]["encode"], min(reference) / best.seconds
        print(f"visum {precision} on {backend}: {best.seconds:.2f} s, {ratio:.2f}x sooner, {best.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
