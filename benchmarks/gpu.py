"""The torch back end's speed: SmolVLM beside transformers in bfloat16, and one draft step of LocateAnything."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

import visum
from visum.architectures.qwen2 import Qwen2
from visum.backends import open_backends
from visum.backends.torch import find_gpu
from visum.engine.decoder_runner import DecoderRunner
from visum.engine.frames import BLOCK
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.rope import Rope
from visum.layers.weights import Weights
from visum.ops.backend import complete
from visum.ops.span import Span
from visum.ops.tensor import Tensor
from visum.ops.weight_types import F16

PROMPT = "Describe this picture."
FULL_HD_ROWS = 2720  # 69 x 39 image tokens, and the text around them

Speed = tuple[float, float]  # seconds from the pixels to the first token, and tokens per second after it


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    gpu = find_gpu() or ("mps" if torch.backends.mps.is_available() else None)
    parser.add_argument("--device", default=gpu, help="default: the first GPU")
    parser.add_argument("--only", choices=["smolvlm", "draft"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--image", help="default: 640 x 480 pixels of noise")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--layers", type=int, default=36, help="of LocateAnything's decoder")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.device is None:
        print("Skipped: PyTorch finds no CUDA or MPS device.")
        return
    card = torch.cuda.get_device_name(arguments.device) if arguments.device.startswith("cuda") else arguments.device
    print(f"{card}, PyTorch {torch.__version__}; medians of {arguments.repeats} runs after a warm-up")
    if arguments.only != "draft":
        compare_with_transformers(arguments)
    if arguments.only != "smolvlm":
        time_draft_step(arguments.device, arguments.layers, arguments.repeats)


def compare_with_transformers(arguments: argparse.Namespace) -> None:
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    image = Image.open(arguments.image).convert("RGB") if arguments.image else Image.fromarray(noise)
    speeds = []
    for name, prepare in (("visum", with_visum), ("transformers", with_transformers)):
        answer = prepare(arguments.model, arguments.device, image, arguments.tokens)
        runs = [answer() for _ in range(1 + arguments.repeats)][1:]
        first, rate = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: first token after {1000 * first:.1f} ms, then {rate:.1f} tokens/s")
        speeds.append((first, rate))
    (first, rate), (peer_first, peer_rate) = speeds
    print(f"first token {peer_first / first:.2f} times sooner, decoding {rate / peer_rate:.2f} times as fast")


def with_visum(name: str, device: str, image: Image.Image, tokens: int) -> Callable[[], Speed]:
    model = visum.load(name, backend="torch", device=device, cache_mb=0)

    def answer() -> Speed:
        started = time.perf_counter()
        result = model.ask(PROMPT, image, max_tokens=tokens, ignore_eos=True)
        decoding = result.timings["decode_ms"] / 1000
        return time.perf_counter() - started - decoding, (len(result.output_ids) - 1) / decoding

    return answer


class Clock:
    """A streamer for `generate`, which hands it the prompt and then each token, already on the host."""

    def __init__(self) -> None:
        self.moments: list[float] = []

    def put(self, _: object) -> None:
        self.moments.append(time.perf_counter())

    def end(self) -> None:
        del self.moments[0]


def with_transformers(name: str, device: str, image: Image.Image, tokens: int) -> Callable[[], Speed]:
    import transformers

    library: Any = transformers
    processor = library.AutoProcessor.from_pretrained(name)
    model = library.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.bfloat16).to(device)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}

    def answer() -> Speed:
        started, clock = time.perf_counter(), Clock()
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt").to(device, torch.bfloat16)
        model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, streamer=clock)
        return clock.moments[0] - started, (len(clock.moments) - 1) / (clock.moments[-1] - clock.moments[0])

    return answer


def time_draft_step(device: str, layers: int, repeats: int) -> None:
    """In hybrid mode a step reads the last box's tokens and as many more rows, and drafts the next box."""
    decoder = locate_anything_decoder(device, layers)
    state = decoder.new_state()
    while rows := min(FULL_HD_ROWS - state.length, decoder.rows_per_step):
        complete(decoder.step([Span(state, range(rows), wanted=0)]))
    seconds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        complete(decoder.step([Span(state, range(2 * BLOCK), wanted=BLOCK)]))
        seconds.append(time.perf_counter() - started)
        state.rewind(FULL_HD_ROWS)
    median = statistics.median(seconds[1:])
    print(f"draft step ({layers} layers, {FULL_HD_ROWS} rows of context): {1000 * median:.2f} ms")
    print(f"{1 / median:.1f} boxes/s, without encoding, prefill or the reading of frames")


def locate_anything_decoder(device: str, layers: int) -> DecoderRunner:
    """Qwen2.5-3B's shapes, with random weights."""
    sizes: dict[str, Any] = {"width": 2048, "layers": layers, "heads": 16, "kv_heads": 2, "head_size": 128}
    config = Qwen2(eps=1e-6, rope=Rope(128, 1e6), context=32768, tied=True, window=None, **sizes)
    width, hidden = config.width, 11008
    outputs = {"attn_q": width, "attn_k": 256, "attn_v": 256}
    block: dict[str, tuple[int, ...]] = {f"{name}.bias": (size,) for name, size in outputs.items()}
    outputs |= {"attn_output": width, "ffn_gate": hidden, "ffn_up": hidden}
    block |= {f"{name}.weight": (size, width) for name, size in outputs.items()}
    block |= {"ffn_down.weight": (width, hidden), "attn_norm.weight": (width,), "ffn_norm.weight": (width,)}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    shapes |= {"token_embd.weight": (152681, width), "output_norm.weight": (width,)}

    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float16)
    values = np.resize(noise, max(map(math.prod, shapes.values())))
    tensors = {name: Tensor(F16, shape, values[: math.prod(shape)].view(np.uint8)) for name, shape in shapes.items()}
    graph = DecoderGraph(Weights(tensors, "random weights"), width, width)
    graph.finish(config.forward(graph))
    return DecoderRunner(graph, open_backends("torch", "fast", None, device))


if __name__ == "__main__":
    main()
