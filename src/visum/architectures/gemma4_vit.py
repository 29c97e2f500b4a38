"""Gemma 4's vision: a tower with the decoder's kind of layers, or in the unified models no tower at all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from visum.architectures.projector import MERGE_KEY, Projector
from visum.architectures.tower import POSITION_TABLE, Tower, activation_key, channels_first, pixel_key
from visum.checkpoint.key_table import Reading, has_tensor, key
from visum.checkpoint.settings import REQUIRED
from visum.checkpoint.tensor_names import layer_names
from visum.errors import ImageError
from visum.layers.blocks import activate, clamp, layer_norm, linear, matmul, rms_norm
from visum.layers.encoder_graph import EncoderGraph, Grid
from visum.layers.graph import Node
from visum.layers.rope import GridRope
from visum.ops.program import Activation
from visum.ops.tensor import Floats, Ints, Tensor

_LINEARS = {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"} | {"self_attn.o_proj": "attn_out"}
_LINEARS |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_LAYER_NAMES = {
    **{f"{name}.linear": gguf for name, gguf in _LINEARS.items()},
    **{f"{name}.{bound}": f"{gguf}.{bound}" for name, gguf in _LINEARS.items() for bound in _BOUNDS},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_EMBEDDER_NAMES = {"patch_ln1": "v.patch_norm.1", "patch_dense": "v.patch_embd", "patch_ln2": "v.patch_norm.2"}
_EMBEDDER_NAMES |= {"pos_embedding": POSITION_TABLE, "pos_norm": "v.patch_norm.3"}


def _axis_positions(graph: EncoderGraph, width: int) -> Node:
    """A row of one table for the patch's column, and of another for its row."""
    stored = graph.weight(POSITION_TABLE, 2, None, width)
    count, table = stored.shape[1], stored.reshape(2 * stored.shape[1], width)

    def positions(grid: Grid) -> Floats:
        if max(grid) > count:
            raise ImageError(f"a picture {max(grid)} patches long is past the model's {count} positions. Crop it.")
        return table.to_float(slice(count, count + grid.rows))[:, None] + table.to_float(slice(grid.columns))

    return graph.per_view("positions", "patches", width, lambda grid: positions(grid).reshape(-1, width))


def _rope_base(reading: Reading) -> float:
    rope = reading.settings.section("rope_parameters")
    rope.require("rope_type", "default", "axial")
    for name, value in (
        ("head_dim", reading.so_far.width // reading.so_far.heads),
        ("num_key_value_heads", reading.so_far.heads),
    ):
        reading.settings.require(name, value)
    return rope.number("rope_theta", 100.0)


@dataclass(frozen=True, kw_only=True)
class Gemma4Vit(Tower):
    tensor_names = layer_names("encoder.layers", "v.blk", _LAYER_NAMES) | {
        "patch_embedder.input_proj": "v.patch_embd",
        "patch_embedder.position_embedding_table": POSITION_TABLE,
        **{name: f"v.{name}" for name in ("std_bias", "std_scale")},
    }
    inert_keys = "image_size|max_position_embeddings|default_output_length|global_head_dim|position_embedding_size"

    layers: int = key("num_hidden_layers", "block_count", 16, gguf_default=REQUIRED)
    eps: float = key("rms_norm_eps", "attention.layer_norm_epsilon", 1e-6)
    activation: Activation = activation_key("hidden_activation", "vision", "gelu_tanh")
    mean: tuple[float, ...] = pixel_key("image_mean", (0.0,) * 3)
    std: tuple[float, ...] = pixel_key("image_std", (1.0,) * 3)
    rope_base: float = key(_rope_base, "visum.vision.rope_base", 100.0)
    clamped: bool = key("use_clipped_linears", has_tensor("v.blk.0.attn_q.input_min"), False)

    def forward(self, graph: EncoderGraph) -> list[Node]:
        kernel = graph.weight("v.patch_embd.weight", self.width, 3, self.patch, self.patch)
        centred = graph.patches() * 2 + graph.constant(Tensor.from_floats(np.array([-1.0])))
        x = graph.tap(matmul(centred, kernel.reshape(self.width, centred.width)) + _axis_positions(graph, self.width))
        for _ in graph.layers(self.layers, "v.blk"):
            x = x + self.norm(self.attention(graph, self.norm(x, "ln1")), "attn_post_norm")
            y = self.norm(x, "ln2")
            hidden = activate(self.linear(y, "ffn_gate"), self.activation)
            hidden = hidden * self.linear(y, "ffn_up", hidden.width)
            x = graph.tap(x + self.norm(self.linear(hidden, "ffn_down", x.width), "ffn_post_norm"))
        return [x]

    def attention(self, graph: EncoderGraph, x: Node) -> Node:
        """Each half of a head is turned as a head of its own. With its middle quarters swapped, that is plain RoPE."""
        size, rope = self.head_size, GridRope(self.head_size, self.rope_base, "halves", "column")
        order = np.arange(self.width, dtype=np.int32).reshape(-1, 2, 2, size // 4).swapaxes(1, 2).ravel()
        q, k = (
            rms_norm(
                self.linear(x, name, self.width, order), None, self.eps, size, weight=weight.take_rows(order[:size])
            )
            for name in ("attn_q", "attn_k")
            for weight in [graph.weight(f"{name}_norm.weight", size)]
        )
        v = rms_norm(self.linear(x, "attn_v", self.width), None, self.eps, size)
        return self.linear(graph.attend(q, k, v, self.heads, rope, scale=1.0), "attn_out", self.width)

    def norm(self, x: Node, name: str) -> Node:
        return rms_norm(x, name, self.eps)

    def linear(self, x: Node, name: str, width: int | None = None, order: Ints | None = None) -> Node:
        weight = x.graph.weight(f"{name}.weight", width, x.width)
        weight = weight if order is None else weight.take_rows(order)
        if not self.clamped:
            return matmul(x, weight)
        bounds = [float(x.graph.weight(f"{name}.{bound}", 1).to_float()[0]) for bound in _BOUNDS]
        return clamp(matmul(clamp(x, *bounds[:2]), weight), *bounds[2:])

    def gguf_entries(self, prefix: str) -> dict[str, Any]:
        return super().gguf_entries(prefix) | {f"{prefix}image_size": 224}  # llama.cpp wants one, and does not use it

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        tensors |= {
            name: tensor.reshape(1) for name, tensor in tensors.items() if name.endswith(_BOUNDS) and not tensor.shape
        }
        if (matrix := tensors.get("v.patch_embd.weight")) and matrix.shape == (self.width, 3 * self.patch**2):
            tensors["v.patch_embd.weight"] = matrix.take_columns(channels_first(self.patch)).reshape(
                self.width, 3, self.patch, self.patch
            )


def _block_side(reading: Reading) -> int:
    matrix = reading.files.tensors.get("v.patch_embd.weight")
    return max(math.isqrt(matrix.shape[-1] // 3), 1) if matrix and matrix.shape else 48


@dataclass(frozen=True, kw_only=True)
class Gemma4Embedder(Tower):
    """A token's whole block of pixels goes through one linear layer, between norms."""

    tensor_names = {
        f"{home}.{name}": gguf for home in ("vision_embedder", "embed_vision") for name, gguf in _EMBEDDER_NAMES.items()
    }
    inert_keys = r"image_size|(model_)?patch_size|pooling_kernel_size|mm_posemb_size|output_proj_dims|num_soft_tokens"
    inert_keys += r"|block_count|attention\.head_count"

    width: int = key("mm_embed_dim", "embedding_length", 3840, gguf_default=REQUIRED)
    layers: int = 0
    heads: int = 1
    patch: int = key(
        _block_side,
        _block_side,
        write=lambda tower: {
            "patch_size": tower.patch // 3,
            "image_size": 224,
            "block_count": 0,
            "attention.head_count": 0,
        },
    )
    eps: float = key("rms_norm_eps", "attention.layer_norm_epsilon", 1e-6)
    mean: tuple[float, ...] = pixel_key("image_mean", (0.0,) * 3)
    std: tuple[float, ...] = pixel_key("image_std", (1.0,) * 3)

    def forward(self, graph: EncoderGraph) -> list[Node]:
        x = linear(layer_norm(graph.patches(), "v.patch_norm.1", 1e-5), "v.patch_embd", self.width, bias=True)
        x = layer_norm(x, "v.patch_norm.2", 1e-5) + _axis_positions(graph, self.width)
        return [layer_norm(x, "v.patch_norm.3", 1e-5)]

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        order = channels_first(self.patch)
        for name, tensor in tensors.items():
            if name.startswith("v.patch_norm.1.") and tensor.shape == order.shape:
                tensors[name] = tensor.take_rows(order)
            elif name == "v.patch_embd.weight" and tensor.shape[1:] == order.shape:
                tensors[name] = tensor.take_columns(order)
            elif name == POSITION_TABLE and len(tensor.shape) == 3:
                tensors[name] = Tensor.from_floats(tensor.to_float().swapaxes(0, 1))


@dataclass(frozen=True, kw_only=True)
class Gemma4Projector(Projector):
    section = "vision"
    tensor_names = {
        f"embed_vision.{home}embedding_projection": "mm.input_projection" for home in ("", "multimodal_embedder.")
    }

    merge: int = key("pooling_kernel_size", MERGE_KEY, 3)
    standardised: bool = key("standardize", has_tensor("v.std_bias"), False)
    eps: float

    def forward(self, graph: EncoderGraph, states: Sequence[Node], width: int) -> Node:
        x = states[0]
        if self.merge > 1:
            x = graph.merge(x, self.merge, mean=True) * x.width**0.5
        if self.standardised:
            bias, scale = (graph.weight(f"v.std_{part}", x.width) for part in ("bias", "scale"))
            x = (x + graph.constant(Tensor.from_floats(-bias.to_float()))) * graph.constant(scale)
        return linear(rms_norm(x, None, self.eps), "mm.input_projection", width)
