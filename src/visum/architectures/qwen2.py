"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V."""

from dataclasses import dataclass
from typing import ClassVar

from visum.architectures.decoder import context_key, kv_heads_key
from visum.architectures.llama import Llama
from visum.architectures.rope_keys import rope_key
from visum.checkpoint.key_table import Reading, key
from visum.layers.rope import Rope


def no_window(reading: Reading) -> None:
    """Qwen's files name a window that no layer uses."""
    reading.settings.require("layer_types", ["full_attention"] * min(reading.so_far.layers, len(reading.files.tensors)))


@dataclass(frozen=True, kw_only=True)
class Qwen2(Llama):
    architecture = "qwen2"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)
    inert_keys = f"{Llama.inert_keys}|attention_bias"  # the reference never reads it

    kv_heads: int = kv_heads_key(32)
    context: int = context_key(32768)
    rope: Rope = rope_key(1e4)
    qkv_bias: bool = True
    output_bias: bool = False
    mlp_bias: bool = False
    window: int | None = key(no_window, None, None)
