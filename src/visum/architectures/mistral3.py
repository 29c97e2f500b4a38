"""Ministral 3: Mistral, whose queries grow with the position past the context that it first had."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from visum.architectures.decoder import context_key, head_size_key
from visum.architectures.llama import Mistral
from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.settings import REQUIRED
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.graph import Node
from visum.layers.step import Mask, Step


def _temperature(reading: Reading) -> float:
    rope = reading.settings.section("rope_parameters")
    rope.raw("max_position_embeddings")  # a copy
    return rope.number("llama_4_scaling_beta")


@dataclass(frozen=True, kw_only=True)
class Ministral3(Mistral):
    architecture = "mistral3"
    model_types = ("ministral3",)

    head_size: int = head_size_key(128)
    eps: float = key("rms_norm_eps", "attention.layer_norm_rms_epsilon", 1e-5, gguf_default=REQUIRED)
    context: int = context_key(262144)
    window: int | None = key("sliding_window", "attention.sliding_window", None)
    query_growth: float = key(_temperature, "attention.temperature_scale", 0.0)

    def self_attention(self, graph: DecoderGraph, x: Node, scale: float | None = None) -> Node:
        factors = graph.input("query factors", "rows", 1, self._query_factors) if self.query_growth else None
        return self.attention(graph, x, self.rope, Mask(self.window), query_factors=factors)

    def _query_factors(self, step: Step) -> Any:
        laps = step.positions()[:, :1] // (self.rope.yarn.original_context if self.rope.yarn else self.context)
        return (1 + self.query_growth * np.log1p(laps)).astype(np.float32)
