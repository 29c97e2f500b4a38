"""The tower of Qwen3-VL and Qwen3.5, and its mergers: one for the last state, and one for each DeepStack state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from visum.architectures.projector import MergerProjector
from visum.architectures.tower import Tower, stored_table
from visum.checkpoint.key_table import Reading, key
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.layers.blocks import layer_norm
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.graph import Node, concat
from visum.layers.rope import GridRope
from visum.ops.tensor import Tensor

LAYER_NAMES = {"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"}
LAYER_NAMES |= {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
KERNEL = "v.patch_embd.weight"


def split_frames(tensors: dict[str, Tensor]) -> None:
    """A patch spans two frames, and GGUF has a kernel for each."""
    if (kernel := tensors.get(KERNEL)) and len(kernel.shape) == 5 and kernel.shape[2] == 2:
        frames, shape = kernel.stored().reshape(*kernel.shape[:3], -1), kernel.shape[:2] + kernel.shape[3:]
        tensors[KERNEL], tensors[f"{KERNEL}.1"] = (Tensor(kernel.type, shape, frames[:, :, i].ravel()) for i in (0, 1))


def _gguf_deepstack(reading: Reading) -> tuple[int, ...]:
    flags = reading.settings.raw("is_deepstack_layers", [])
    return tuple(layer for layer, flag in enumerate(flags if isinstance(flags, list) else ()) if flag)


def _deepstack_flags(tower: "Qwen3Vit") -> dict[str, Any]:
    return {"is_deepstack_layers": [layer in tower.deepstack for layer in range(tower.layers)]}


@dataclass(frozen=True, kw_only=True)
class Qwen3Vit(Tower):
    tensor_names = layer_names("blocks", "v.blk", LAYER_NAMES)
    tensor_names |= {"patch_embed.proj": "v.patch_embd", "pos_embed": "v.position_embd"}
    only = {"temporal_patch_size": (2,)}
    inert_keys = "image_size|out_hidden_size"

    width: int = key("hidden_size", "embedding_length", 1152, gguf_default=REQUIRED)
    layers: int = key("depth", "block_count", 27, gguf_default=REQUIRED)
    heads: int = key("num_heads", "attention.head_count", 16, gguf_default=REQUIRED)
    table: tuple[int, int] = key(
        lambda reading: (math.isqrt(reading.settings.integer("num_position_embeddings", 2304)),) * 2,
        stored_table,
        write=lambda tower: {"image_size": tower.table[0] * tower.patch},
    )
    deepstack: tuple[int, ...] = key("deepstack_visual_indexes", _gguf_deepstack, (8, 16, 24), write=_deepstack_flags)

    def forward(self, graph: EncoderGraph) -> list[Node]:
        positions = graph.resized_positions(self.grid_table(graph, *self.table), "bilinear", align_corners=True)
        x = graph.tap(self.embed_patches(graph) + positions + self.embed_patches(graph, bias=False, frame=1))
        rope, stacked = GridRope(self.head_size, 1e4, "halves", "row"), []
        for layer in graph.layers(self.layers, "v.blk"):
            x = self.block(graph, x, rope)
            stacked += [x] if layer in self.deepstack else []
        return [x, *stacked]

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        split_frames(tensors)


@dataclass(frozen=True, kw_only=True)
class Qwen3Merger(MergerProjector):
    tensor_names = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    tensor_names |= layer_names(
        "deepstack_merger_list", "stack", {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
    )

    norm: str = "v.post_ln"
    eps: float = 1e-6
    layers: tuple[str, str] = ("mm.0", "mm.2")
    deepstack: tuple[int, ...] = ()  # the tower's layers, by which GGUF numbers their mergers

    def forward(self, graph: EncoderGraph, states: Sequence[Node], width: int) -> Node:
        rows = [super().forward(graph, states, width)]
        for layer, state in zip(sorted(set(self.deepstack)), states[1:], strict=False):
            with graph.scope(f"v.deepstack.{layer}."):  # these join the patches first, and then norm them
                rows.append(
                    self.project(layer_norm(graph.merge(state, self.merge), "norm", self.eps), "fc1", "fc2", width)
                )
        return concat(*rows)

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        for index, layer in enumerate(sorted(set(self.deepstack))):
            for name in [name for name in tensors if name.startswith(f"stack.{index}.")]:
                tensors[f"v.deepstack.{layer}.{name.split('.', 2)[2]}"] = tensors.pop(name)
