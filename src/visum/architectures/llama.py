"""Llama, and Mistral, which GGUF files call by the same name."""

import re
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from visum.architectures.decoder import Decoder, context_key, kv_heads_key
from visum.architectures.rope_keys import rope_key
from visum.checkpoint.key_table import AllowedValues, Reading, has_tensor, key
from visum.layers.blocks import gated_mlp
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.graph import Node
from visum.layers.rope import Rope
from visum.layers.step import Mask
from visum.ops.tensor import Tensor

_WINDOW_KEY = "attention.sliding_window"


def _gguf_window(reading: Reading) -> int | None:
    return reading.settings.integer(_WINDOW_KEY) if reading.settings.raw(_WINDOW_KEY) else None


def _mistral_window(reading: Reading) -> int | None:
    """Here a null is not the default: it means no window."""
    settings = reading.settings
    return None if settings.values.get("sliding_window", 1) is None else settings.integer("sliding_window", 4096)


@dataclass(frozen=True, kw_only=True)
class Llama(Decoder):
    architecture = "llama"
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    only: ClassVar[AllowedValues] = {"hidden_act": ("silu",)}
    inert_keys = rf"{Decoder.inert_keys}|sliding_window|is_llama_config"

    rope: Rope = rope_key(1e4, "adjacent")
    qkv_bias: bool = key("attention_bias", has_tensor("blk.0.attn_q.bias"), False)
    output_bias: bool = key("attention_bias", has_tensor("blk.0.attn_output.bias"), False)
    mlp_bias: bool = key("mlp_bias", has_tensor("blk.0.ffn_up.bias"), False)
    window: int | None = key(None, _gguf_window, None, write=lambda llama: {_WINDOW_KEY: llama.window})

    def forward(self, graph: DecoderGraph) -> Node:
        x = graph.embed()
        for _ in graph.layers(self.layers):
            x = x + self.self_attention(graph, self.norm(x, "attn_norm"))
            x = x + gated_mlp(self.norm(x, "ffn_norm"), "silu", bias=self.mlp_bias)
        return self.logits(graph, self.norm(x, "output_norm"))

    def self_attention(self, graph: DecoderGraph, x: Node, scale: float | None = None) -> Node:
        mask = Mask(self.window)
        return self.attention(
            graph, x, self.rope, mask, scale=scale, qkv_bias=self.qkv_bias, output_bias=self.output_bias
        )

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        for name in filter(re.compile(r"blk\.\d+\.attn_[qk]\.\w+").fullmatch, tensors):
            if self.rope.pairing == "adjacent":
                tensors[name] = interleave_halves(tensors[name], self.head_size)


@dataclass(frozen=True, kw_only=True)
class Mistral(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("mistral",)

    kv_heads: int = kv_heads_key(8)
    context: int = context_key(131072)
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    window: int | None = key(_mistral_window, _gguf_window, write=lambda mistral: {_WINDOW_KEY: mistral.window})


def interleave_halves(tensor: Tensor, head_size: int) -> Tensor:
    """Each head's rows i and i + head_size / 2 become neighbours. A tensor that cannot be is refused by its shape."""
    if not tensor.shape or tensor.shape[0] % head_size or head_size % 2:
        return tensor
    return tensor.take_rows(
        np.arange(tensor.shape[0], dtype=np.int32).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()
    )
