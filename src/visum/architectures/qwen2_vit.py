"""The towers of Qwen2-VL, and of Qwen2.5-VL, most of whose layers attend within windows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from visum.architectures.qwen3_vit import LAYER_NAMES, split_frames
from visum.architectures.tower import CLIP_MEAN, CLIP_STD, GatedTower, Tower, activation_key, pixel_key, split_qkv
from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.layers.encoder_graph import EncoderGraph, Grid
from visum.layers.graph import Node, gather
from visum.layers.rope import GridRope
from visum.ops.program import Activation
from visum.ops.tensor import Ints, Tensor

_FFN_NAMES = {"mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}
_FFN_NAMES |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
_FULL_LAYERS = "visum.vision.full_attention_layers"


@dataclass(frozen=True, kw_only=True)
class Qwen2Vit(Tower):
    tensor_names = layer_names("blocks", "v.blk", LAYER_NAMES | _FFN_NAMES) | {"patch_embed.proj": "v.patch_embd"}
    only = {"temporal_patch_size": (2,), "in_chans": (3,)}
    inert_keys = "image_size|(out_)?hidden_size|mlp_ratio|spatial_patch_size|tokens_per_second"

    width: int = key("embed_dim", "embedding_length", 1280, gguf_default=REQUIRED)
    layers: int = key("depth", "block_count", 32, gguf_default=REQUIRED)
    heads: int = key("num_heads", "attention.head_count", 16, gguf_default=REQUIRED)
    patch: int = key("patch_size", "patch_size", 14, gguf_default=REQUIRED)
    activation: Activation = activation_key("hidden_act", "vision", "quick_gelu")
    mean: tuple[float, ...] = pixel_key("image_mean", CLIP_MEAN)
    std: tuple[float, ...] = pixel_key("image_std", CLIP_STD)

    @property
    def rope(self) -> GridRope:
        return GridRope(self.head_size, 1e4, "halves", "row")

    def forward(self, graph: EncoderGraph) -> list[Node]:
        x = graph.tap(self.embed(graph))
        for _ in graph.layers(self.layers, "v.blk"):
            x = self.block(graph, x, self.rope)
        return [x]

    def embed(self, graph: EncoderGraph, *, bias: bool = False) -> Node:
        return self.embed_patches(graph, bias=bias) + self.embed_patches(graph, bias=False, frame=1)

    def gguf_entries(self, prefix: str) -> dict[str, Any]:
        return super().gguf_entries(prefix) | {f"{prefix}image_size": 560}  # llama.cpp wants one, and does not use it

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        split_frames(tensors)
        split_qkv(tensors)


def _gguf_full_layers(reading: Reading) -> tuple[int, ...]:
    period = reading.settings.integer("n_wa_pattern", 8)
    usual = tuple(range(period - 1, min(reading.so_far.layers, len(reading.files.tensors)), period))
    root = reading.files.root("vision")
    return root.integers(_FULL_LAYERS) if _FULL_LAYERS in root else usual


def _full_layer_keys(tower: "Qwen25Vit") -> dict[str, Any]:
    return {"n_wa_pattern": min(tower.full_layers, default=tower.layers) + 1, _FULL_LAYERS: tower.full_layers}


@dataclass(frozen=True, kw_only=True)
class Qwen25Vit(Qwen2Vit, GatedTower):
    width: int = key("hidden_size", "embedding_length", 1280, gguf_default=REQUIRED)
    activation: Activation = activation_key("hidden_act", "vision", "silu")
    window: int = key("window_size", "window_size", 112)  # in pixels
    full_layers: tuple[int, ...] = key(
        "fullatt_block_indexes", _gguf_full_layers, (7, 15, 23, 31), write=_full_layer_keys
    )

    def forward(self, graph: EncoderGraph) -> list[Node]:
        """The rows are sorted by window, so that each window is a segment, and at the end sorted back."""
        x = graph.tap(gather(self.embed(graph), graph.indexes("by window", "patches", 1, self._order)))
        windows = graph.per_view("windows", "windows", 1, lambda grid: np.bincount(self._windows(grid)), integer=True)
        for layer in graph.layers(self.layers, "v.blk"):
            segments = None if layer in self.full_layers else windows
            x = self.block(graph, x, self.rope, segments=segments, cells=lambda grid: grid.cells[self._order(grid)])
        return [
            gather(
                x, graph.indexes("by row", "patches", 1, lambda grid: np.argsort(self._order(grid)).astype(np.int32))
            )
        ]

    def _windows(self, grid: Grid) -> Ints:
        """Each patch's. A window holds whole 2x2 blocks, and those at the right and bottom edges are smaller."""
        side = max(self.window // (2 * self.patch), 1) * 2
        row, column = (grid.cells // side).T
        windows: Ints = row * -(-grid.columns // side) + column
        return windows

    def _order(self, grid: Grid) -> Ints:
        return np.argsort(self._windows(grid), kind="stable").astype(np.int32)
