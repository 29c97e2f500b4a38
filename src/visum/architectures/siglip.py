"""SigLIP, and two towers that differ from it only in their positions: CLIP and SigLIP 2's NaFlex."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

from visum.architectures.tower import (
    CLIP_MEAN,
    CLIP_STD,
    POSITION_TABLE,
    Tower,
    activation_key,
    channels_first,
    pixel_key,
    stored_table,
)
from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.graph import Node
from visum.layers.rope import GridRope
from visum.ops.program import Activation
from visum.ops.tensor import Floats, Tensor

_LAYER_NAMES = {"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}
_LAYER_NAMES |= {f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")}


def _square_table(reading: Reading) -> tuple[int, int]:
    side = reading.so_far.side // reading.so_far.patch
    return side, side


@dataclass(frozen=True, kw_only=True)
class Siglip(Tower):
    tensor_names = layer_names("encoder.layers", "v.blk", _LAYER_NAMES) | {
        "embeddings.patch_embedding": "v.patch_embd",
        "embeddings.position_embedding": "v.position_embd",
        "embeddings.class_embedding": "v.class_embd",
        "pre_layrnorm": "v.pre_ln",  # transformers' spelling
        "post_layernorm": "v.post_ln",
    }

    side: int = key("image_size", "image_size", 224, gguf_default=REQUIRED)  # in pixels
    table: tuple[int, int] = key(_square_table, stored_table)  # rows and columns of the position table
    features: tuple[int, ...] = key(None, None, lambda read: (read.layers,))  # state k follows the first k blocks
    post_norm: bool = True
    stored_layers: int = field(default=0, repr=False)  # if the files may hold more blocks than are run

    def with_features(self, features: tuple[int, ...]) -> Self:
        """The tower that gives these hidden states, and runs no block after the last of them."""
        return replace(self, features=features, layers=max(features), stored_layers=self.layers)

    @property
    def rope(self) -> GridRope | None:
        return None

    def forward(self, graph: EncoderGraph) -> list[Node]:
        states = [graph.tap(self.embed(graph))]
        for _ in graph.layers(max(self.features), "v.blk"):
            states.append(self.block(graph, states[-1], self.rope))
        return [self.norm(states[k], "v.post_ln") if self.post_norm else states[k] for k in self.features]

    def embed(self, graph: EncoderGraph) -> Node:
        table = graph.weight(POSITION_TABLE, math.prod(self.table), self.width)
        return self.embed_patches(graph) + graph.fixed_positions(self.width, lambda: table.to_float().copy())

    def gguf_entries(self, prefix: str) -> dict[str, Any]:
        return super().gguf_entries(prefix) | {f"{prefix}block_count": max(self.features)}  # no later one is written

    def is_inert(self, tensor_name: str) -> bool:
        """The blocks after the last state that is read, an unused final norm, and the pooling head."""
        if block := re.match(r"v\.blk\.(\d+)\.", tensor_name):
            return int(block[1]) < max(self.layers, self.stored_layers)
        return re.match(r"v\.post_ln\.|(.*vision_(model|tower)|v)\.head\.", tensor_name) is not None


@dataclass(frozen=True, kw_only=True)
class Clip(Siglip):
    """It has a class token, and a norm before the first block."""

    patch: int = key("patch_size", "patch_size", 32, gguf_default=REQUIRED)
    eps: float = key("layer_norm_eps", "attention.layer_norm_epsilon", 1e-5, gguf_default=REQUIRED)
    activation: Activation = activation_key("hidden_act", "vision", "quick_gelu")
    mean: tuple[float, ...] = pixel_key("image_mean", CLIP_MEAN)
    std: tuple[float, ...] = pixel_key("image_std", CLIP_STD)

    def embed(self, graph: EncoderGraph) -> Node:
        """The class token is a blank patch whose position row carries the class vector, as patches have no bias."""
        table = graph.weight(POSITION_TABLE, 1 + math.prod(self.table), self.width)
        class_vector = graph.weight("v.class_embd", self.width)

        def positions() -> Floats:
            rows = table.to_float().copy()
            rows[0] += class_vector.to_float()
            return rows

        graph.first_patch_row = 1
        return self.norm(
            self.embed_patches(graph, bias=False) + graph.fixed_positions(self.width, positions), "v.pre_ln"
        )


@dataclass(frozen=True, kw_only=True)
class NaFlex(Siglip):
    """It takes a picture at its own shape, and resizes the position table to match."""

    side: int = key(lambda r: math.isqrt(r.settings.integer("num_patches", 256)) * r.so_far.patch, "image_size", 256)

    def embed(self, graph: EncoderGraph) -> Node:
        table = self.grid_table(graph, *self.table)
        return self.embed_patches(graph) + graph.resized_positions(table, "bilinear", antialias=True)

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        """The patch matrix goes from (y, x, channel) to (channel, y, x)."""
        if (matrix := tensors.get("v.patch_embd.weight")) and matrix.shape == (self.width, 3 * self.patch**2):
            kernel = matrix.take_columns(channels_first(self.patch))
            tensors["v.patch_embd.weight"] = kernel.reshape(self.width, 3, self.patch, self.patch)
