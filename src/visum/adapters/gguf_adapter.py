"""A LoRA adapter as llama.cpp's convert_lora_to_gguf.py writes it."""

from pathlib import Path

from visum.adapters.changes import Adapter, low_rank, stacked_low_rank
from visum.checkpoint.gguf_file import GgufFile
from visum.errors import ModelError


def read_gguf_adapter(path: Path, strength: float) -> Adapter:
    file = GgufFile(path)
    keys = file.metadata
    if keys.raw("general.type") != "adapter" or keys.raw("adapter.type") != "lora":
        raise ModelError(f"{path}: this GGUF file is not a LoRA adapter. Give a model with -m, and its adapter here.")
    if "adapter.alora.invocation_tokens" in keys:
        raise ModelError(f"{path}: activated LoRA is unsupported. Use a plain LoRA adapter.")
    alpha = keys.number("adapter.lora.alpha", 0)
    adapter = Adapter(path, [path], strength, file.architecture)
    for name, tensor in file.tensors.items():
        target, _, part = name.rpartition(".")
        if part not in ("lora_a", "lora_b"):
            adapter.replacements[name] = tensor  # norms, which llama.cpp leaves out
        elif not {f"{target}.lora_a", f"{target}.lora_b"} <= file.tensors.keys():
            raise ModelError(f"{path}: {target} lacks one of its two matrices. Convert the adapter again.")
        elif part == "lora_b":
            up, down = tensor, file.tensors[f"{target}.lora_a"]
            scale = strength * (alpha / up.shape[-1] if alpha else 1)
            if target.endswith("token_embd.weight") and len(up.shape) == 2:  # [width, rank] and [tokens, rank]
                up, down = down, up.transposed()
            product = stacked_low_rank if len(up.shape) == 3 else low_rank
            adapter.deltas[target] = product(up, down, scale, f"{path}: {target}")
    return adapter
