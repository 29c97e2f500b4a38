"""Gemma 3: four norms a layer, five sliding-window layers to each global one, and bidirectional pictures."""

import re
from dataclasses import dataclass
from typing import Any

from visum.architectures.decoder import (
    TENSOR_NAMES,
    Decoder,
    add_one,
    context_key,
    head_size_key,
    kv_heads_key,
    tied_key,
)
from visum.architectures.rope_keys import rope_key
from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.errors import ModelError
from visum.layers.blocks import gated_mlp
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.graph import Node
from visum.layers.rope import Rope
from visum.layers.step import Mask
from visum.ops.tensor import Tensor

NORM_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_NORM = re.compile(r"(blk\.\d+\.\w+|output)_norm\.weight")


def _period(reading: Reading) -> int:
    """Every so many layers, the last is global. Re-saved checkpoints list each layer's kind."""
    text = reading.settings
    if (kinds := text.raw("layer_types")) is None:
        return text.integer("sliding_window_pattern", 6)
    period = kinds.index("full_attention") + 1 if isinstance(kinds, list) and "full_attention" in kinds else 1 << 16
    count = min(reading.so_far.layers, len(reading.files.tensors))
    if kinds != ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(count)]:
        raise ModelError(f"{text.origin}: layer_types must have full attention at equal intervals. Use another model.")
    return period


def local_rope_base(reading: Reading) -> float:
    own = reading.settings.section("rope_parameters").section("sliding_attention")
    own.require("rope_type", "default")
    return own.number("rope_theta") if "rope_theta" in own else reading.settings.number("rope_local_base_freq", 1e4)


def _usual_scalar(read: Any) -> int:
    """llama.cpp's files do not record it. Only the 27b, with its 62 layers, departs from the head size."""
    return int(read.width // read.heads if read.layers == 62 else read.head_size)


@dataclass(frozen=True, kw_only=True)
class Gemma3Text(Decoder):
    architecture = "gemma3"
    model_types = ("gemma3_text",)
    tensor_names = TENSOR_NAMES | layer_names("layers", "blk", NORM_NAMES)
    only = {"hidden_activation": ("gelu_pytorch_tanh",)}
    inert_keys = rf"{Decoder.inert_keys}|sliding_window_pattern|rope_local_base_freq"

    width: int = key("hidden_size", "embedding_length", 2304, gguf_default=REQUIRED)
    layers: int = key("num_hidden_layers", "block_count", 26, gguf_default=REQUIRED)
    heads: int = key("num_attention_heads", "attention.head_count", 8, gguf_default=REQUIRED)
    kv_heads: int = kv_heads_key(4)
    head_size: int = head_size_key(256)
    context: int = context_key(131072)
    rope: Rope = rope_key(1e6, layer_type="full_attention")
    tied: bool = tied_key(True)
    local_base: float = key(local_rope_base, "rope.freq_base_swa", 1e4)
    window: int = key("sliding_window", "attention.sliding_window", 4096, gguf_default=REQUIRED)
    period: int = key(_period, "attention.sliding_window_pattern", 6)
    query_scalar: int = key("query_pre_attn_scalar", "visum.query_scalar", 256, gguf_default=_usual_scalar)

    def forward(self, graph: DecoderGraph) -> Node:
        local = Rope(self.head_size, self.local_base), Mask(self.window, whole_pictures=True)
        distant = self.rope, Mask(whole_pictures=True)
        x, norm, scale = graph.embed(token_scale=self.width**0.5), self.norm, self.query_scalar**-0.5
        for layer in graph.layers(self.layers):
            rope, mask = local if (layer + 1) % self.period else distant
            mixed = self.attention(graph, norm(x, "attn_norm"), rope, mask, scale=scale, head_norms=True)
            x = x + norm(mixed, "post_attention_norm")
            x = x + norm(gated_mlp(norm(x, "ffn_norm"), "gelu_tanh"), "post_ffw_norm")
        return self.logits(graph, norm(x, "output_norm"))

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        tensors |= {name: add_one(tensor) for name, tensor in tensors.items() if _NORM.fullmatch(name)}
