"""Granite: Llama with four multipliers."""

from dataclasses import dataclass

from visum.architectures.llama import Llama
from visum.checkpoint.key_table import key
from visum.checkpoint.settings import REQUIRED
from visum.errors import ModelError
from visum.layers.blocks import gated_mlp
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.graph import Node


@dataclass(frozen=True, kw_only=True)
class Granite(Llama):
    architecture = "granite"
    model_types = ("granite",)

    embedding_scale: float = key("embedding_multiplier", "embedding_scale", 1.0, gguf_default=REQUIRED)
    attention_scale: float = key("attention_multiplier", "attention.scale", 1.0, gguf_default=REQUIRED)
    residual_scale: float = key("residual_multiplier", "residual_scale", 1.0, gguf_default=REQUIRED)
    logit_divisor: float = key("logits_scaling", "logit_scale", 1.0, gguf_default=REQUIRED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logit_divisor <= 0:
            raise ModelError("the decoder's logit scale must be positive. Convert the model again.")

    def forward(self, graph: DecoderGraph) -> Node:
        x = graph.embed() * self.embedding_scale
        for _ in graph.layers(self.layers):
            x = x + self.self_attention(graph, self.norm(x, "attn_norm"), self.attention_scale) * self.residual_scale
            x = x + gated_mlp(self.norm(x, "ffn_norm"), "silu", bias=self.mlp_bias) * self.residual_scale
        return self.logits(graph, self.norm(x, "output_norm")) / self.logit_divisor
