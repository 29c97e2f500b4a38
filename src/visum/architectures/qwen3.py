"""Qwen3, with norms on Q and K heads; and Qwen3-VL's decoder, which adds M-RoPE and DeepStack."""

from dataclasses import dataclass
from typing import ClassVar

from visum.architectures.decoder import Decoder, context_key, head_size_key, kv_heads_key
from visum.architectures.qwen2 import no_window
from visum.architectures.rope_keys import rope_key
from visum.checkpoint.key_table import AllowedValues, key
from visum.layers.blocks import gated_mlp
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.graph import Node
from visum.layers.rope import Rope


@dataclass(frozen=True, kw_only=True)
class Qwen3(Decoder):
    architecture = "qwen3"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    only: ClassVar[AllowedValues] = {"hidden_act": ("silu",)}
    inert_keys = rf"{Decoder.inert_keys}|sliding_window"

    kv_heads: int = kv_heads_key(32)
    head_size: int = head_size_key(128)
    context: int = context_key(32768)
    window: None = key(no_window, None, None, repr=False)
    deepstack: int = 0  # after each of this many first layers, a further part of each image row is added

    @property
    def image_width(self) -> int:
        return (1 + self.deepstack) * self.width

    def forward(self, graph: DecoderGraph) -> Node:
        x, stacked = graph.embed(), graph.image_rows.chunk(1 + self.deepstack)[1:]
        for layer in graph.layers(self.layers):
            x = x + self.attention(graph, self.norm(x, "attn_norm"), self.rope, head_norms=True)
            x = x + self.feed_forward(self.norm(x, "ffn_norm"))
            if layer < self.deepstack:
                x = x + graph.spread_image_rows(stacked[layer])
        return self.logits(graph, self.norm(x, "output_norm"))

    def feed_forward(self, x: Node) -> Node:
        return gated_mlp(x, "silu")


@dataclass(frozen=True, kw_only=True)
class Qwen3VlText(Qwen3):
    architecture = "qwen3vl"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl_text", "qwen3_vl")

    context: int = context_key(128000)
    rope: Rope = rope_key(5e5, sections=(24, 20, 20), interleaved=True)
    deepstack: int = key(
        lambda reading: len(reading.files.section("vision").integers("deepstack_visual_indexes", (8, 16, 24))),
        lambda reading: reading.settings.integer("n_deepstack_layers", 0, minimum=0),
        write=lambda text: {"n_deepstack_layers": text.deepstack},
    )
