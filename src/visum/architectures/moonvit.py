"""MoonViT: the picture at its own size, with a resized position table and rotary positions too."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from visum.architectures.tower import Tower, stored_table
from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.graph import Node
from visum.layers.rope import GridRope
from visum.ops.tensor import Tensor

_LAYER_NAMES = {"norm0": "ln1", "norm1": "ln2", "wqkv": "attn_qkv", "wo": "attn_out"}
_LAYER_NAMES |= {"mlp.fc0": "ffn_up", "mlp.fc1": "ffn_down"}


def _table(reading: Reading) -> tuple[int, int]:
    return reading.settings.integer("init_pos_emb_height", 64), reading.settings.integer("init_pos_emb_width", 64)


def _table_keys(tower: "MoonVit") -> dict[str, Any]:
    rows, columns = tower.table
    return {"vision.pos_emb_height": rows, "vision.pos_emb_width": columns, "image_size": rows * tower.patch}


@dataclass(frozen=True, kw_only=True)
class MoonVit(Tower):
    tensor_names = layer_names("encoder.blocks", "v.blk", _LAYER_NAMES) | {
        "patch_embed.proj": "v.patch_embd",
        "patch_embed.pos_emb": "v.position_embd",
        "encoder.final_layernorm": "v.post_ln",
    }
    only = {"model_type": ("moonvit",), "merge_kernel_size": ([2, 2],), "hidden_act": ("gelu_pytorch_tanh",)}

    width: int = key("hidden_size", "embedding_length", 1152, gguf_default=REQUIRED)
    layers: int = key("num_hidden_layers", "block_count", 27, gguf_default=REQUIRED)
    heads: int = key("num_attention_heads", "attention.head_count", 16, gguf_default=REQUIRED)
    patch: int = key("patch_size", "patch_size", 14, gguf_default=REQUIRED)
    eps: float = key("layer_norm_eps", "attention.layer_norm_epsilon", 1e-5, gguf_default=REQUIRED)
    table: tuple[int, int] = key(_table, stored_table, write=_table_keys)

    @property
    def rope(self) -> GridRope:
        return GridRope(self.head_size, 1e4, "adjacent", "column")

    def forward(self, graph: EncoderGraph) -> list[Node]:
        positions = graph.resized_positions(self.grid_table(graph, *self.table), "bicubic")
        x, rope = graph.tap(self.embed_patches(graph) + positions), self.rope
        for _ in graph.layers(self.layers, "v.blk"):
            x = self.block(graph, x, rope)
        return [self.norm(x, "v.post_ln")]

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        """A checkpoint's Q and K heads alternate column pairs with row pairs. GGUF's have the column pairs first."""
        for name, tensor in tensors.items():
            if ".attn_qkv." in name and tensor.shape[:1] == (3 * self.width,) and not self.head_size % 4:
                rows = np.arange(3 * self.width, dtype=np.int32)
                rotated = rows[: 2 * self.width]
                rotated[:] = rotated.reshape(2 * self.heads, -1, 2, 2).swapaxes(1, 2).flatten()
                tensors[name] = tensor.take_rows(rows)
